"""The bound chains of one provider: one for each size and kind of call that it served lately."""

import logging
import operator
from collections.abc import Callable, Hashable, Sequence
from ctypes import c_void_p
from functools import partial

import torch
import triton
from triton.compiler import CompiledKernel

from metashuffle_kernels.binding import driver, stand_ins
from metashuffle_kernels.binding.arguments import follows_convention
from metashuffle_kernels.binding.chain import BoundChain, Loaded
from metashuffle_kernels.binding.graphs import Graphs
from metashuffle_kernels.problem import Batch, Call, forms
from metashuffle_kernels.recent import remember
from metashuffle_kernels.stages import launch
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.stages.operands import dense
from metashuffle_kernels.tuning import bucket

_log = logging.getLogger("metashuffle_kernels")


class Launcher:
    def __init__(
        self, device: torch.device, chained: bool, launches: Callable[[Call], list[Launch]]
    ) -> None:
        self._device, self._chained, self._launches = device, chained, launches
        self._starts: dict[Hashable, Callable[[Call], None]] = {}
        self._loaded: dict[Hashable, Loaded] = {}
        self._context: c_void_p | None = None

    def admit(self, launches: Sequence[Launch]) -> None:
        """Start binding, given launches that Triton has just run on the current device."""
        if self._bindable(launches):
            self._context = driver.current_context()

    def run(self, call: Call) -> None:
        self.bind(call)(call)

    def bind(self, call: Call) -> Callable[[Call], None]:
        """What serves the calls whose tensors have the forms of this one's."""
        if self._context is None:
            return self._through_triton
        if (start := self._starts.get(key := forms(call.batch))) is None:
            if not all(map(operator.is_, _read_in_place(call.batch), call.batch)):
                return self._through_copies
            remember(self._starts, key, start := self._bind_anew(call, self._context))
        return start

    def _start(self, chain: BoundChain, call: Call) -> None:
        hooks = triton.knobs.runtime.launch_enter_hook
        if getattr(hooks, "calls", hooks):  # a profiler's, which only Triton's launcher calls
            return self._through_triton(call)
        if (workspace := call.workspace) is None:
            workspace = torch.empty(chain.scratch_bytes, dtype=torch.uint8, device=self._device)
        elif workspace.nbytes < chain.scratch_bytes:  # forced choices can outgrow workspace_bytes()
            raise ValueError(f"these launches need a workspace of {chain.scratch_bytes} bytes")
        stream = triton.runtime.driver.active.get_current_stream(self._device.index)
        return chain.start(stand_ins.addresses(call, workspace), stream)

    def _through_triton(self, call: Call) -> None:
        with torch.cuda.device_of(call.out):  # it launches on the current device
            launch.run(self._launches(call), self._chained)

    def _through_copies(self, call: Call) -> None:
        self.run(call._replace(batch=_read_in_place(call.batch)))

    def _bind_anew(self, call: Call, context: c_void_p) -> Callable[[Call], None]:
        batch, launches = call.batch, self._launches(stand_ins.stand_in_call(call))
        # Triton specialises on nothing else: not on T or M, and inputs reach it in one layout.
        # With K = 1, a mask adds a launch.
        variant = (bucket(len(batch.x)), batch.kind, batch.padding_mask is None)
        if (loaded := self._loaded.get(variant)) is None:
            with torch.cuda.device_of(call.out):
                if not (kernels := self._bindable(launches)):
                    return self._through_triton
            loaded = Loaded(kernels, context, Graphs(context, self._chained))
            self._loaded[variant] = loaded
        return partial(self._start, BoundChain(launches, loaded))

    def _bindable(self, launches: Sequence[Launch]) -> list[CompiledKernel]:
        """The launches' kernels, or none unless all take their parameters as we give them."""
        kernels = [launch.loaded(each, self._chained) for each in launches]
        if all(map(follows_convention, launches, kernels)):
            return kernels
        _log.warning(
            "MetaShuffle: this Triton or driver cannot confirm how kernels take their parameters, "
            "so eager calls go through Triton's slower launcher. Use a driver for CUDA 12.4 or "
            "later, and turn off any instrumentation of Triton's"
        )
        return []


def _read_in_place(batch: Batch) -> Batch:
    """The batch, with another tensor wherever a stage would make one."""
    if batch.counts is not None:  # its scales are read in any strides
        return batch._replace(x=dense(batch.x), counts=batch.counts.contiguous())
    mask = batch.padding_mask  # which is read at any address
    matrices = Batch._make(t if t is None or t is mask else dense(t) for t in batch)
    return matrices._replace(padding_mask=mask if mask is None else mask.contiguous())
