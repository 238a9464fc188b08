"""The main suite: the routed experts, from router logits to combined output, beside the peers."""

from collections.abc import Callable
from functools import partial

import psutil
import torch

from metashuffle_kernels import support
from metashuffle_kernels.tuning.target import target_of
from metashuffle_plugin.bench import machine, operands, reference, timing
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.peers import PEERS, ours
from metashuffle_plugin.bench.precisions import A8
from metashuffle_plugin.bench.results import BASELINES, OURS, Cell, Outcome, Rate
from metashuffle_plugin.input_error import InputError

_ROUTINGS = 8
# Padding reads all weights in every call and slicing waits for the host, so two will do for them.
_BASELINE_ROUTINGS = 2

_STORED_DTYPES = {16: torch.bfloat16, 8: torch.float8_e4m3fn, 4: torch.uint8}

# The limits on the worst row's relative error.
BF16_TOLERANCE = 0.012
FP8_TOLERANCE = 0.09
A8_TOLERANCE = 0.11  # INT4 and NVFP4 weights are rounded to FP8 too.

METHOD = (
    f"A call goes from router logits to the combined output. A rotation has {_ROUTINGS} routings, "
    "so that weights come from memory and not from the cache. Every row is checked against "
    "float32 on the dequantised weights. The floor is the time to read the active experts, 4-bit "
    "ones with their scales and zero points, and move the input and output, or to do the "
    "arithmetic as a dense GEMM, whichever is longer, at rates measured in the same run. Padding "
    f"and slicing rotate {_BASELINE_ROUTINGS} routings, use a BF16 copy of quantised weights, and "
    "do not count as peers; slicing waits for the GPU, so it is timed eagerly. Under expert "
    "parallelism a rank routes every token and computes the routes to its own experts; nothing is "
    "sent. vLLM runs with VLLM_USE_DEEP_GEMM_E8M0=0, so that it keeps the weights as they are."
)


def runnable(cases: list[Case], device: torch.device) -> tuple[list[Case], list[str]]:
    """The cases that this device has kernels for, and a note on each of the others."""
    if target_of(device).architecture:
        return cases, []
    why = "FP8 activations on 4-bit weights need a Hopper GPU"
    if all(case.stored.a8 for case in cases):
        raise InputError(f"{why}; drop the {A8}")
    notes = [f"{case.label} is left out: {why}." for case in cases if case.stored.a8]
    return [case for case in cases if not case.stored.a8], notes


def check(case: Case, tokens: int, device: torch.device) -> None:
    """Refuse a case that no provider serves, or that would take over half of the free memory."""
    if refusal := support.refusal(
        experts=case.experts,
        top_k=case.top_k,
        hidden=case.hidden,
        width=case.width,
        dtype=torch.bfloat16,
        weight_dtype=_STORED_DTYPES[case.stored.bits],
        device=device,
        format=case.stored.format,
        activation=reference.activation(case),
        biased=case.biased,
    ):
        raise InputError(f"cannot run {case.label}: {refusal}")
    needed = case.local * case.expert_bytes
    if device.type == "cuda":
        free = torch.cuda.mem_get_info()[0]
    else:
        # Here a process that asks for too much is killed, so the float32 reference counts too.
        matrices = case.hidden * (case.up_rows + case.width)
        row = 2 * case.hidden + case.experts + case.up_rows * case.top_k // case.experts
        needed += 4 * (matrices + _ROUTINGS * tokens * row)
        free = psutil.virtual_memory().available
    if needed > free / 2:
        raise InputError(
            f"{case.label} takes {needed / 2**30:,.0f} GiB, over half of the {free / 2**30:.0f} "
            "GiB that are free; raise --tp, or pick a smaller shape or fewer tokens"
        )


def _work(case: Case, x: torch.Tensor, logits: torch.Tensor) -> tuple[int, int]:
    """The FLOPs and the bytes that this rank needs for a call, in the mean over the routings."""
    ids = logits.topk(case.top_k).indices
    here = ids < case.local
    active = sum(len(each[each < case.local].unique()) for each in ids)
    read = active * case.expert_bytes + int(here.any(-1).sum()) * x[0].nbytes
    return case.flops(int(here.sum())) // len(ids), read // len(ids) + x.nbytes


class LayerBench:
    """One case's weights, on which its cells are measured. `faults` are by peer."""

    def __init__(
        self,
        case: Case,
        peers: list[str],
        faults: dict[str, str],
        device: torch.device,
        force: str = "",
    ) -> None:
        self._case, self._peers, self._faults, self._force = case, peers, faults, force
        self._source = operands.Source(device)
        self._weights = self._source.weights(case)

    def provider(self) -> str:
        """The provider that serves our layer, once that has been measured."""
        return ours(self._case, self._weights, force=self._force).provider

    def measure(self, tokens: int, skew: float, rates: dict[Rate, float]) -> Cell:
        case, source, stored = self._case, self._source, self._case.stored
        x = source.normal(tokens, case.hidden).bfloat16()
        logits = source.logits(_ROUTINGS, tokens, case.experts, case.top_k, skew)
        if case.ep > 1:  # Or with few tokens there might be nothing but zeros to check.
            logits[0] = logits[0].roll(-int(logits[0, 0].argmax()), dims=1)
        # Copies, since compiled kernels expect aligned tensors and a slice may not be.
        routings = [routing.clone() for routing in logits]
        expected = reference.layer_output(case, self._weights, x, logits)
        entrants = {
            name: partial(self._calls, name, x, routings)
            for name in self._peers
            if name not in self._faults
        }
        outcomes = timing.compare(
            entrants,
            lambda index, output: reference.row_error(output, expected[index]),
            A8_TOLERANCE if stored.a8 else FP8_TOLERANCE if stored.in_fp8 else BF16_TOLERANCE,
            source.device,
            eager=[name for name in entrants if PEERS[name].eager],
        )
        outcomes |= {name: Outcome("failed", fault) for name, fault in self._faults.items()}

        flops, moved = _work(case, x, logits)
        floor = machine.floor_us(rates, flops, moved, stored.in_fp8)
        in_order = {name: outcomes[name] for name in self._peers}
        return Cell(case.label, tokens, in_order, flops, moved, floor)

    def _calls(
        self, name: str, x: torch.Tensor, routings: list[torch.Tensor]
    ) -> list[Callable[[], torch.Tensor]]:
        if refusal := PEERS[name].refusal(self._case):
            raise timing.Skip(refusal)
        build = partial(ours, force=self._force) if name == OURS else PEERS[name].build
        layer = build(self._case, self._weights)
        count = _BASELINE_ROUTINGS if name in BASELINES else _ROUTINGS
        return [partial(layer, x, logits) for logits in routings[:count]]
