"""One layer and its batches as every rank sees them, and observers of what a call does."""

import traceback
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from cases import (
    DEVICE,
    assert_rows_close,
    dtype_of,
    randn,
    random_weights,
    reference_moe,
    worst_row,
)
from tolerances import TOLERANCE
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from world import groups

import metashuffle_kernels as ms

ROUTINGS = ("even", "skewed", "all-to-one")
TOP_4 = ms.Routing(4, renormalize=True)


@dataclass(frozen=True)
class Model:
    precision: str = "bf16"
    routing: ms.Routing = TOP_4
    tp: int = 1
    placement: str = "default"
    shared: bool = True
    provider: str | None = None
    experts: int = 16
    hidden: int = 128
    width: int = 512
    max_tokens: int = 22
    corrected: bool = False

    @property
    def bias(self):
        return torch.linspace(-0.2, 0.2, self.experts, device=DEVICE) if self.corrected else None

    @property
    def hosts(self):
        return dist.get_world_size() // self.tp

    @property
    def host(self):
        return dist.get_rank() // self.tp

    def whole(self):
        """The routed experts and the shared one, the same on all ranks."""
        routed, shared = _weights(self.experts, self.hidden, self.width, self.precision)
        return routed, shared if self.shared else None

    def own_experts(self):
        ids = torch.arange(self.experts, device=DEVICE)
        if self.placement == "default":
            return ids.chunk(self.hosts)[self.host]
        if self.placement == "uneven":  # round robin, and the first host takes what is left
            return ids[(ids % self.hosts).where(ids < self.hosts + 3, 0) == self.host]
        assert self.placement == "whole experts"
        return ids[dist.get_rank() :: dist.get_world_size()]

    def layer(self, mode, **overrides):
        (routed, shared), own = self.whole(), self.own_experts()
        group, tp_group = groups(self.tp)
        slices = 1 if self.placement == "whole experts" else self.tp
        expert_map = torch.full((self.experts,), -1, dtype=torch.int32, device=DEVICE)
        expert_map[own] = torch.arange(len(own), dtype=torch.int32, device=DEVICE)
        arguments = {
            "weights": _cut(routed, own, slices, dist.get_rank() % slices),
            "routing": self.routing,
            "group": group,
            "tp_group": tp_group,
            "mode": mode,
            "max_tokens": self.max_tokens,
            "expert_map": None if self.placement == "default" else expert_map,
            "correction_bias": self.bias,
            "shared_expert": shared,
            "dtype": dtype_of(self.precision),
            "provider": self.provider,
        }
        return ms.ExpertParallelLayer(**arguments | overrides)

    def batch(self, tokens, routing="even", host=None):
        """The x and logits of a host, by default this one."""
        torch.manual_seed(100 * (self.host if host is None else host) + ROUTINGS.index(routing))
        x = randn(tokens, self.hidden, dtype=dtype_of(self.precision))
        logits = randn(tokens, self.experts)
        if routing == "skewed":
            logits += torch.linspace(4, -4, self.experts, device=DEVICE)
        if routing == "all-to-one":
            logits[:, -self.routing.top_k :] += 10
        return x, logits

    def check(self, got, x, logits):
        """Against float32, and against the whole layer on one rank."""
        assert (got.shape, got.dtype) == (x.shape, x.dtype)
        if len(x) == 0:
            return
        routed, shared = self.whole()
        want = reference_moe(x, logits, routed, self.routing, bias=self.bias)
        if shared is not None:
            want += reference_moe(x, logits[:, :1], shared, ms.Routing(1))
        assert_rows_close(got, want, self.precision)

        options = {"shared_expert": shared, "max_tokens": self.max_tokens}
        options["correction_bias"] = self.bias
        one_rank = ms.MoELayer(
            routed, self.routing, dtype=x.dtype, router_dtype=logits.dtype, **options
        )
        # Where both quantise the same groups of values, FP8 leaves only the rounding to 16 bits.
        same_groups = one_rank.provider == "torch" and self.provider is None and self.tp == 1
        precision = self.precision.split("-")[0]
        worst = TOLERANCE["bf16" if precision == "fp8" and same_groups else precision].worst
        assert worst_row(got, one_rank(x, logits).float()) < 2 * worst  # each side has its error


@cache
def _weights(experts, hidden, width, precision):
    torch.manual_seed(0)
    routed = random_weights(experts, hidden, width, precision)
    return routed, random_weights(1, hidden, 128, precision)


def _cut(weights, experts, slices, index):
    """Some experts, and one slice of their width. Scales that run along the width are cut too."""

    def cut(w13, w2):
        w13, w2 = w13[experts], w2[experts]
        if w13.dim() == 3:
            w13 = torch.cat([half.chunk(slices, 1)[index] for half in w13.chunk(2, 1)], 1)
            w2 = w2.chunk(slices, 2)[index].contiguous() if w2.shape[2] > 1 else w2
        return w13, w2

    as_bytes = weights.w2.itemsize == 1
    matrices = (w.view(torch.uint8) if as_bytes else w for w in (weights.w13, weights.w2))
    w13, w2 = (w.view(weights.w2.dtype) for w in cut(*matrices))
    scales = cut(weights.w13_scale, weights.w2_scale) if as_bytes else (None, None)
    return replace(weights, w13=w13, w2=w2, w13_scale=scales[0], w2_scale=scales[1])


class Transfer(NamedTuple):
    target: int  # a global rank
    kind: str  # "counts", "rows" or "results"
    size: int  # in bytes


def _inside_a_kernel():
    """Triton's interpreter uses torch too, for what a GPU would do on its own."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "triton.runtime.interpreter" in modules


class Observer(TorchDispatchMode):
    """Records each operator with its shapes, and the bytes that collectives send to other ranks."""

    def __init__(self):
        super().__init__()
        self.operators, self.transfers = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [t for t in (*args, result) if isinstance(t, torch.Tensor)]
        if not _inside_a_kernel():
            self.operators.append((str(operator), [tuple(t.shape) for t in tensors]))
        if operator.namespace == "c10d":
            source, group = args[1], dist.ProcessGroup.unbox(args[2])
            if operator is torch.ops.c10d.alltoall_base_.default:
                pieces = source.split(args[4])
            else:
                assert "allgather" in str(operator) or "all_gather" in str(operator), operator
                pieces = [source] * group.size()
            kind = {torch.int64: "counts", torch.int32: "rows"}.get(source.dtype, "results")
            for target, piece in zip(dist.get_process_group_ranks(group), pieces, strict=True):
                if target != dist.get_rank():
                    self.transfers.append(Transfer(target, kind, piece.nbytes))
        return result


class Reads(TorchFunctionMode):
    """Records the calls that need a tensor's values on the host, which on a GPU is a sync."""

    _READS = (
        "item tolist numpy cpu __bool__ __int__ __float__ __index__ "
        "nonzero argwhere unique masked_select bincount repeat_interleave equal"
    )

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self._READS.split() and not _inside_a_kernel():
            self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))
