"""Eager calls as CUDA graphs: to update a kernel's node takes the host half as long as a launch."""

import logging
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from metashuffle_kernels.binding import driver

_log = logging.getLogger("metashuffle_kernels")


class _Graph(NamedTuple):
    executable: c_void_p
    nodes: list[c_void_p]


class Graphs:
    """Those of one list of kernels, for all sizes of call in a bucket.

    A graph never runs twice at once, so each stream has its own. Like the kernels, they last as
    long as the process.
    """

    def __init__(self, context: c_void_p, chained: bool) -> None:
        self._context, self._chained, self._lock = context, chained, threading.Lock()
        self._by_stream: dict[int, _Graph | None] = {}

    def start(self, kernels: Sequence[object], stream: int) -> bool:
        """False if the stream needs them one by one.

        `kernels` are references to `driver.KernelNode`s, and the context must be current.
        """
        cuda, handle, capturing = driver.library(), c_void_p(stream), c_int()
        driver.check(cuda.cuStreamIsCapturing(handle, byref(capturing)), "cuStreamIsCapturing")
        if capturing:
            return False
        with self._lock:
            if stream not in self._by_stream:
                self._by_stream[stream] = self._first_for(kernels, handle)
            if (graph := self._by_stream[stream]) is None:
                return False
            # Launches that are still queued keep the parameters that they had.
            update = cuda.cuGraphExecKernelNodeSetParams_v2
            for node, kernel in zip(graph.nodes, kernels, strict=True):
                if status := update(graph.executable, node, kernel):
                    driver.check(status, "cuGraphExecKernelNodeSetParams")
            driver.check(cuda.cuGraphLaunch(graph.executable, handle), "cuGraphLaunch")
        return True

    def _first_for(self, kernels: Sequence[object], stream: c_void_p) -> _Graph | None:
        driver.call("cuStreamGetCtx", stream, byref(owner := c_void_p()))
        if owner.value != self._context.value:  # a green one, whose share of SMs a graph ignores
            return None
        graph = c_void_p()
        try:
            driver.call("cuGraphCreate", byref(graph), 0)
            return self._build(graph, kernels)
        except RuntimeError as error:  # such as for memory, of which launches need none
            if graph:
                driver.call("cuGraphDestroy", graph)
            _warn_once(str(error))
            return None

    def _build(self, graph: c_void_p, kernels: Sequence[object]) -> _Graph:
        nodes, edge = [c_void_p() for _ in kernels], driver.edge(self._chained)
        for node, kernel in zip(nodes, kernels, strict=True):
            driver.call("cuGraphAddKernelNode_v2", byref(node), graph, None, c_size_t(0), kernel)
        for pair in pairwise(nodes):
            driver.call("cuGraphAddDependencies_v2", graph, *map(byref, pair), edge, c_size_t(1))
        executable = c_void_p()
        with driver.beside_captures():
            driver.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        return _Graph(executable, nodes)


@cache
def _warn_once(error: str) -> None:
    _log.warning("MetaShuffle: %s, so some eager calls take the host longer", error)
