"""The four measurements that Meta published for MetaShuffling on an H100."""

from collections.abc import Callable
from functools import partial

import torch

import metashuffle_kernels as ms
from metashuffle_kernels.providers import fbgemm_wheel
from metashuffle_kernels.reference import moe
from metashuffle_plugin.bench import machine, operands, peers, reference, timing
from metashuffle_plugin.bench.cases import PRESETS, Case
from metashuffle_plugin.bench.layer_suite import BF16_TOLERANCE
from metashuffle_plugin.bench.results import OURS, Cell, Rate

Indices = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_H100 = "H100 80GB HBM3"
_H100_READ_TBPS = 3.16  # as `machine.measure_rates` measured it on one
_COPIES = 4
_SHUFFLE_COPIES = 32
_GROUPS = 16

METHOD = (
    f"A rotation has {_COPIES} sets of operands ({_SHUFFLE_COPIES} for index shuffling), and the "
    "cache is emptied before each replay. The target is Meta's H100 time; on another card, one "
    f"that is bound by bandwidth is scaled by {_H100_READ_TBPS:.2f} TB/s, which an H100 read in "
    "the same test, over the bandwidth measured here. Meta's figures imply the GEMMs' shape."
)


class MetaBench:
    def __init__(self, device: torch.device, rates: dict[Rate, float]) -> None:
        self._source, self._rates = operands.Source(device), rates
        on_h100 = _H100 in machine.card(device)
        self._bandwidth_scale = 1.0 if on_h100 else _H100_READ_TBPS / rates["read_tbps"]
        gpu = device.type == "cuda"
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size if gpu else 0
        # Reads four times the cache's size.
        evict = torch.zeros(cache_bytes, dtype=torch.float32, device=device).sum
        self._compare = partial(timing.compare, device=device, before=evict)

    def steps(self) -> dict[str, Callable[[], Cell]]:
        """Each cell's measurement, by a name to show while it runs."""
        scale = self._bandwidth_scale
        steps: dict[str, Callable[[], Cell]] = {
            "prefill GEMM": partial(self.gemm, 1024, 5120, 2048, "286 µs", 286.0),
            "decode GEMM": partial(self.gemm, 8, 5120, 2048, "59 µs", 59 * scale),
            "Scout's layer": partial(self.layer, PRESETS["scout-tp8-bf16"], "197 µs", 197 * scale),
        }
        for experts in (16, 128):
            for tokens in (128, 2048, 4096, 8192):
                name = f"index shuffling, E={experts} T={tokens}"
                steps[name] = partial(self.shuffle, experts, tokens)
        return steps

    def gemm(self, rows: int, inner: int, columns: int, published: str, target: float) -> Cell:
        """The per-channel FP8 grouped GEMM, with `rows` in each group."""
        source, total = self._source, _GROUPS * rows
        sizes = torch.full((_GROUPS,), rows, dtype=torch.int32, device=source.device)
        sets = [
            (
                source.fp8(total, inner),
                source.fp8(_GROUPS * columns, inner),
                sizes,
                source.scales(total),
                source.scales(_GROUPS * columns),
            )
            for _ in range(_COPIES)
        ]

        def error(index: int, output: torch.Tensor) -> float:
            x, w, _, x_scale, w_scale = sets[index]
            left = (x.float() * x_scale[:, None]).view(_GROUPS, rows, inner)
            right = (w.float() * w_scale[:, None]).view(_GROUPS, columns, inner)
            return reference.row_error(output, (left @ right.mT).flatten(0, 1))

        calls = [partial(ms.ops.grouped_gemm_fp8_rowwise, *arguments) for arguments in sets]
        # Fast accumulation keeps fewer bits than float32, but nothing is quantised on the way.
        outcomes = self._compare({OURS: lambda: calls}, error, 2 * BF16_TOLERANCE)
        flops = 2 * total * inner * columns
        moved = (total + _GROUPS * columns) * inner + 2 * total * columns
        floor = machine.floor_us(self._rates, flops, moved, fp8=True)
        name = f"FP8 grouped GEMM, {_GROUPS} × {rows} rows"
        return Cell(name, total, outcomes, flops, moved, floor, published, target)

    def layer(self, case: Case, published: str, target: float, tokens: int = 64) -> Cell:
        """The router, the shared expert and the routed ones, of which none is idle."""
        source, routing = self._source, reference.routing(case)
        dense = Case("shared", case.precision, 1, 1, case.hidden, case.width)
        router = (source.normal(case.experts, case.hidden) / case.hidden**0.5).bfloat16()
        # Each token leans far towards one row of the router, in turn.
        leaning = 10 * router[torch.arange(tokens, device=source.device) % case.experts]
        x = (source.normal(tokens, case.hidden) + leaning).bfloat16()
        sets = [(source.weights(case), source.weights(dense)) for _ in range(_COPIES)]

        def forward(routed: ms.ExpertWeights, shared: ms.ExpertWeights) -> torch.Tensor:
            return ms.moe(x, x @ router.T, routed, routing, shared_expert=shared)

        def error(index: int, output: torch.Tensor) -> float:
            routed, shared = sets[index]
            logits = (x.float() @ router.float().T).unsqueeze(0)
            expected = reference.layer_output(case, routed, x, logits)[0]
            expected += moe(x, x[:, :1], shared, ms.Routing(1))
            return reference.row_error(output, expected)

        calls = [partial(forward, *weights) for weights in sets]
        outcomes = self._compare({OURS: lambda: calls}, error, BF16_TOLERANCE)
        flops = case.flops(tokens * case.top_k) + dense.flops(tokens)
        moved = (case.experts + 1) * case.expert_bytes + router.nbytes + 2 * x.nbytes
        floor = machine.floor_us(self._rates, flops, moved, fp8=False)
        name = f"Whole layer, {case.label}"
        return Cell(name, tokens, outcomes, flops, moved, floor, published, target)

    def shuffle(self, experts: int, tokens: int) -> Cell:
        device = self._source.device
        sets = [s.sigmoid() for s in self._source.logits(_SHUFFLE_COPIES, tokens, experts, 1, 0.0)]
        all_ids = torch.arange(experts, device=device)

        def in_torch(scores: torch.Tensor) -> Indices:
            ids, order = scores.topk(1).indices.flatten().sort()
            return (ids.unsqueeze(1) == all_ids).sum(0), ids, order

        def error(index: int, output: Indices) -> float:
            """1 unless the result is right. Within an expert, tokens may come in any order."""
            counts, ids, order = (tensor.long() for tensor in output)
            choices = sets[index].argmax(1)
            right = (
                torch.equal(counts[:experts], choices.bincount(minlength=experts))
                and torch.equal(order.sort().values, torch.arange(tokens, device=device))
                and torch.equal(ids, choices.sort().values)
                and torch.equal(ids, choices[order])
            )
            return float(not right)

        def calls(function: Callable[[torch.Tensor], Indices]) -> list[timing.Call]:
            return [partial(function, scores) for scores in sets]

        def fbgemm_calls() -> list[timing.Call]:
            if absence := peers.PEERS["fbgemm"].absence(device):
                raise timing.Skip(absence)
            return calls(fbgemm_wheel.kernels().index_shuffling)

        builders = {
            OURS: lambda: calls(ms.ops.index_shuffling),
            "pytorch": lambda: calls(in_torch),
            "fbgemm": fbgemm_calls,
        }
        outcomes = self._compare(builders, error, 0.0)
        return Cell(f"Index shuffling, E={experts}", tokens, outcomes, published="5 to 13× PyTorch")
