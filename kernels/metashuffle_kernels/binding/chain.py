"""Launches in the driver's own form, to start on any tensors like those they were made for."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_uint64, c_void_p
from typing import NamedTuple

import torch
from triton.compiler import CompiledKernel

from metashuffle_kernels.binding import driver
from metashuffle_kernels.binding.arguments import Parameter, parameters_of
from metashuffle_kernels.binding.graphs import Graphs
from metashuffle_kernels.binding.stand_ins import SCRATCH, Place, place_of
from metashuffle_kernels.stages.launch import Launch


class Loaded(NamedTuple):
    """What the chains share that differ only in their sizes."""

    kernels: Sequence[CompiledKernel]
    context: c_void_p
    graphs: Graphs


class BoundChain:
    """`launches` are on stand-ins."""

    def __init__(self, launches: Sequence[Launch], loaded: Loaded) -> None:
        kernels, self._context, self._graphs = loaded
        lists = [parameters_of(*pair) for pair in zip(launches, kernels, strict=True)]
        values = [parameter.value for parameters in lists for parameter in parameters]
        # Each view and each integer has a word, however many kernels take it. Views come first.
        views = {id(value): value for value in values if isinstance(value, torch.Tensor)}
        numbers = {id(value): value for value in values if isinstance(value, int)}
        self._places = [place_of(view) for view in views.values()]
        self._words = (c_uint64 * len(views | numbers))(*[0] * len(views), *numbers.values())
        self._fill = struct.Struct(f"{len(views)}Q").pack_into
        ends = zip(self._places, views.values(), strict=True)
        self.scratch_bytes = max(
            at.offset + view.nbytes for at, view in ends if at.tensor == SCRATCH
        )

        first = ctypes.addressof(self._words)
        index = {key: n for n, key in enumerate(views | numbers)}
        self._maps: list[tuple[driver.TensorMap, Place]] = []

        def store(parameter: Parameter) -> int:
            """Where the driver will find it."""
            word = index[id(parameter.value)]
            if parameter.layout is None:
                return first + 8 * word
            self._maps.append(
                (tensor_map := driver.TensorMap(parameter.layout), self._places[word])
            )
            return ctypes.addressof(tensor_map.words)

        self._steps, self._nodes = [], []
        for launch, kernel, parameters in zip(launches, kernels, lists, strict=True):
            config = driver.launch_config(launch.grid, kernel.metadata)
            pointers = (c_void_p * len(parameters))(*map(store, parameters))
            self._steps.append((config, (byref(config), c_void_p(kernel.function), pointers, None)))
            self._nodes.append(byref(driver.kernel_node(kernel.function, config, pointers)))
        self._popped, self._lock = byref(c_void_p()), threading.Lock()

    def start(self, addresses: Sequence[int], stream: int) -> None:
        """The driver has copied the parameters when this returns, also into a graph."""
        cuda = driver.library()
        with self._lock:
            driver.check(cuda.cuCtxPushCurrent_v2(self._context), "cuCtxPushCurrent")
            try:
                self._fill(self._words, 0, *[addresses[n] + offset for n, offset in self._places])
                for tensor_map, (n, offset) in self._maps:
                    tensor_map.point_at(addresses[n] + offset)
                if self._graphs.start(self._nodes, stream):
                    return
                for config, arguments in self._steps:
                    config.stream = stream
                    if status := cuda.cuLaunchKernelEx(*arguments):
                        driver.check(status, "cuLaunchKernelEx")
            finally:
                cuda.cuCtxPopCurrent_v2(self._popped)
