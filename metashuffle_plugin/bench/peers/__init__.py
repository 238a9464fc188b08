"""The layers that can be timed. Each takes `x` [T, D] and logits [T, E], and gives [T, D]."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch

import metashuffle_kernels as ms
from metashuffle_plugin.bench.cases import BenchError, Case
from metashuffle_plugin.bench.peers import fbgemm, pytorch, vllm
from metashuffle_plugin.bench.peers.base import Builder, Layer
from metashuffle_plugin.bench.results import OURS


def routing(case: Case) -> ms.Routing:
    if case.llama4:
        return ms.Routing(1, scoring="sigmoid", weight_on_input=True)
    return ms.Routing(case.top_k, renormalize=True)


def _ours(case: Case, weights: ms.ExpertWeights) -> Layer:
    return ms.MoELayer(weights, routing(case), dtype=torch.bfloat16)


@dataclass(frozen=True)
class Peer:
    """One implementation of the layer.

    Attributes:
        build: makes the layer for a case.
        refusal: why the layer does not apply to a case, or None.
        extra: the GPU library that it needs, by the name of our extra that installs it.
        compiles: its kernels are built on first use.
        eager: it waits for the GPU, and so cannot be captured in a graph.
    """

    build: Builder
    refusal: Callable[[Case], str | None] = lambda _: None
    extra: str | None = None
    compiles: bool = False
    eager: bool = False

    def absence(self, device: torch.device) -> str | None:
        """Why it cannot run on this machine, or None."""
        if self.extra is None:
            return None
        if find_spec(_MODULES[self.extra]) is None:
            return f"it is not installed (pip install 'metashuffle[{self.extra}]')"
        return None if device.type == "cuda" else "it needs a GPU"


_MODULES = {"vllm": "vllm", "fbgemm": "fbgemm_gpu"}

PEERS = {
    OURS: Peer(_ours, compiles=True),
    "vllm-triton": Peer(vllm.triton, extra="vllm", compiles=True),
    "vllm-tma": Peer(vllm.triton_tma, vllm.tma_refusal, extra="vllm", compiles=True),
    "vllm-cutlass": Peer(vllm.cutlass, vllm.cutlass_refusal, extra="vllm"),
    "fbgemm": Peer(fbgemm.layer, fbgemm.refusal, extra="fbgemm", compiles=True),
    "grouped-mm": Peer(pytorch.grouped_mm, pytorch.grouped_mm_refusal),
    "padding": Peer(pytorch.padding),
    "slicing": Peer(pytorch.slicing, eager=True),
}


def choose(requested: list[str] | None, device: torch.device) -> tuple[list[str], list[str]]:
    """The names to run, ours first, and a note on each absent one. Those requested must run."""
    for name in requested or ():
        if name not in PEERS:
            raise BenchError(f"unknown peer {name!r}; use {', '.join(PEERS)}")
        if absence := PEERS[name].absence(device):
            raise BenchError(f"cannot run {name}: {absence}; or drop it from --peers")
    wanted = [name for name in PEERS if requested is None or name in (OURS, *requested)]
    absent = {name: absence for name in wanted if (absence := PEERS[name].absence(device))}
    notes = [f"{name} is absent: {absence}." for name, absence in absent.items()]
    return [name for name in wanted if name not in absent], notes
