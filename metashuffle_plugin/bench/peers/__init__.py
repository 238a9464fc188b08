"""The layers that can be timed. Each takes `x` [T, D] and logits [T, E], and gives [T, D]."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

import metashuffle_kernels as ms
from metashuffle_kernels.layer import BoundLayer
from metashuffle_kernels.problem import Parameters, Spec
from metashuffle_kernels.providers import fbgemm_wheel
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.peers import fbgemm, pytorch, vllm
from metashuffle_plugin.bench.peers.pytorch import Layer
from metashuffle_plugin.bench.reference import activation, expert_map, routing
from metashuffle_plugin.bench.results import INVARIANT, OURS
from metashuffle_plugin.input_error import InputError


def ours(
    case: Case, weights: ms.ExpertWeights, batch_invariant: bool = False, force: str = ""
) -> BoundLayer:
    spec = Spec(routing(case), torch.bfloat16, activation(case), batch_invariant=batch_invariant)
    spec = replace(spec, fp8_activations=case.stored.a8)
    spec = replace(spec, force=force, provider="triton") if force else spec
    parameters = Parameters(weights, expert_map=expert_map(case, weights.w2.device))
    return BoundLayer(spec, parameters, spec.dtype)


@dataclass(frozen=True)
class Peer:
    """One implementation of the layer.

    Attributes:
        build: makes the layer for a case.
        refusal: why the layer does not apply to a case, or None.
        missing: if it needs a GPU library, why that cannot be used, or None.
        tried: it gets a trial run, since its kernels are built or loaded on first use.
        eager: it waits for the GPU, and so cannot be captured in a graph.
    """

    build: Callable[[Case, ms.ExpertWeights], Layer]
    refusal: Callable[[Case], str | None] = lambda _: None
    missing: Callable[[], str | None] | None = None
    tried: bool = False
    eager: bool = False

    def absence(self, device: torch.device) -> str | None:
        """Why it cannot run on this machine, or None."""
        if self.missing is None:
            return None
        return self.missing() if device.type == "cuda" else "it needs a GPU"


PEERS = {
    OURS: Peer(ours, tried=True),
    INVARIANT: Peer(partial(ours, batch_invariant=True), tried=True),
    **{
        name: Peer(backend.build, backend.refusal, backend.missing, tried=True)
        for name, backend in vllm.BACKENDS.items()
    },
    "fbgemm": Peer(fbgemm.layer, fbgemm.refusal, fbgemm_wheel.refusal, tried=True),
    "grouped-mm": Peer(pytorch.grouped_mm, pytorch.grouped_mm_refusal),
    "padding": Peer(pytorch.padding),
    "slicing": Peer(pytorch.slicing, eager=True),
}


def vllms_kernels(case: Case) -> str:
    """The one peer to show beside a model's layer."""
    if case.stored.bits > 4:
        return "vllm-triton"
    if case.biased and case.precision == "mxfp4":
        return "vllm-openai"
    return "vllm-humming-grouped" if case.ep > 1 else "vllm-humming"


def choose(
    requested: list[str] | None, invariant: bool, device: torch.device
) -> tuple[list[str], list[str]]:
    """The names to run, ours first, and a note on each absent one. Those requested must run."""
    for name in requested or ():
        if name not in PEERS:
            raise InputError(f"unknown peer {name!r}; use {', '.join(PEERS)}")
        if absence := PEERS[name].absence(device):
            raise InputError(f"cannot run {name}: {absence}; or drop it from --peers")
    chosen = PEERS.keys() - {INVARIANT} if requested is None else {OURS, *requested}
    wanted = [name for name in PEERS if name in chosen or (invariant and name == INVARIANT)]
    absent = {name: absence for name in wanted if (absence := PEERS[name].absence(device))}
    notes = [f"{name} is absent: {absence}." for name, absence in absent.items()]
    return [name for name in wanted if name not in absent], notes
