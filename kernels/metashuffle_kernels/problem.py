"""A layer in records: its options, its tensors, its static description, and one call."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from metashuffle_kernels.adapters import Adapters, check_adapters
from metashuffle_kernels.checks import (
    check_choice,
    check_dense_rows,
    check_int,
    check_tensor,
    check_type,
)
from metashuffle_kernels.formats.base import Format
from metashuffle_kernels.limits import FLOAT_DTYPES, FP8, MAX_EXPERTS, MAX_TOKENS, SCALE_BLOCK_SIZES
from metashuffle_kernels.options import Activation, Routing
from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.weights import ExpertWeights, format_of, tensors_of

_FIELDS = tuple(ExpertWeights.__dataclass_fields__)


@dataclass(frozen=True)
class Spec:
    """The options of a layer, which `MoELayer` describes, but for the last two."""

    routing: Routing
    dtype: torch.dtype
    activation: Activation = field(default_factory=Activation)  # torch 2.11 traces no other
    precise: bool = False
    batch_invariant: bool = False
    max_tokens: int = MAX_TOKENS
    provider: str | None = None
    fp8_activations: bool = False
    partial: bool = False  # the output is one term of a sum, and comes in `wide_dtype`
    force: str = ""  # overrides of the launch choices; see tuning.choose

    def __post_init__(self) -> None:
        check_type("routing", self.routing, Routing)
        check_choice("the activations' dtype", self.dtype, FLOAT_DTYPES)
        check_type("activation", self.activation, Activation)
        check_type("precise", self.precise, bool)
        check_type("batch_invariant", self.batch_invariant, bool)
        check_type("fp8_activations", self.fp8_activations, bool)
        check_int("max_tokens", self.max_tokens, 1, MAX_TOKENS)

    @property
    def wide_dtype(self) -> torch.dtype:
        """One that holds any value on the way to a result that fits `dtype`."""
        return torch.float32 if self.dtype == torch.float16 else self.dtype

    @property
    def out_dtype(self) -> torch.dtype:
        return self.wide_dtype if self.partial else self.dtype


class Parameters(NamedTuple):
    """The tensors that a layer reads in place on every call."""

    weights: ExpertWeights
    shared_expert: ExpertWeights | None = None
    expert_map: torch.Tensor | None = None  # [global E] int32
    correction_bias: torch.Tensor | None = None  # [global E]
    adapters: Adapters | None = None

    def contents(self) -> list[object]:
        """The fields, with the weights and the adapters replaced by their own."""
        held = [each for each in self if isinstance(each, ExpertWeights)]
        others = [self.expert_map, self.correction_bias, *(self.adapters or ())]
        return [getattr(weights, name) for weights in held for name in _FIELDS] + others

    def form(self) -> Hashable:
        """All that kernels are compiled for: everything but the tensors' addresses and values."""
        return tuple([field if field is None else _form_of(field) for field in self])


def _form_of(field: object) -> Hashable:
    if isinstance(field, ExpertWeights):
        return forms(tensors_of(field)), repr((field.block_shape, field.gated, field.format))
    return forms(field if isinstance(field, Adapters) else (field,))


def forms(values: Iterable[object]) -> Hashable:
    """Of tensors, all but their addresses and values. Of anything else but None, its repr."""
    return tuple(
        [
            None
            if t is None
            else (t.dtype, t.shape, t.stride(), t.device, t.data_ptr() & 15)
            if isinstance(t, torch.Tensor)
            else repr(t)
            for t in values
        ]
    )


@dataclass(frozen=True)
class Problem:
    """Everything about the routed experts that stays from call to call. It holds no tensor."""

    spec: Spec
    format: Format
    device: torch.device
    experts: int  # on this rank
    global_experts: int  # that the router chooses from
    hidden: int
    width: int
    static_input: bool = False
    static_intermediate: bool = False
    biased: bool = False  # the experts' projections have biases
    adapter_slots: int = 0
    adapter_rank: int = 0

    def __post_init__(self) -> None:
        check_int("the number of experts", self.global_experts, 1, MAX_EXPERTS)
        self.format.operand_dtype(self.spec.dtype)
        if self.spec.fp8_activations and (self.format.expand is None or self.spec.precise):
            raise ValueError("fp8_activations goes with MXFP4, NVFP4 or INT4, and without precise")

    @cached_property
    def operand_dtype(self) -> torch.dtype:
        """Of what the tensor cores multiply."""
        return self.format.operand_dtype(self.spec.dtype)

    @property
    def quantizes(self) -> bool:
        """Whether the input has to be quantised for them."""
        return self.operand_dtype != self.spec.dtype

    @property
    def top_k(self) -> int:
        return self.spec.routing.top_k


def describe(spec: Spec, parameters: Parameters) -> Problem:
    """Check the parameters, the shared expert apart, and describe the layer."""
    weights, _, expert_map, bias, adapters = parameters
    format, device, activation = format_of(weights), weights.w2.device, spec.activation
    if weights.gated != activation.gated:
        raise ValueError(
            f"activation {activation.name!r} needs weights with gated={activation.gated}, "
            f"got gated={weights.gated}"
        )
    experts = global_experts = len(weights.w2)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, ("E",), (torch.int32,), device)
        check_dense_rows("expert_map", expert_map)
        global_experts = len(expert_map)
    if bias is not None:
        check_tensor("correction_bias", bias, (global_experts,), FLOAT_DTYPES, device)
        check_dense_rows("correction_bias", bias)
    hidden, width = weights.w2.shape[1], weights.w2.shape[2] * format.PACKING
    if adapters is not None:
        check_adapters(adapters, (experts, hidden, width), weights.gated, spec.dtype, device)
    return Problem(
        *(spec, format, device, experts, global_experts, hidden, width),
        static_input=weights.input_scale is not None,
        static_intermediate=weights.intermediate_scale is not None,
        biased=weights.w13_bias is not None or weights.w2_bias is not None,
        adapter_slots=0 if adapters is None else len(adapters.up_a),
        adapter_rank=0 if adapters is None else adapters.up_a.shape[2],
    )


class Kind(NamedTuple):
    """What kernels are compiled for, besides the problem."""

    router: torch.dtype | None  # of the logits, or of the ids; None in the batched layout
    weights: torch.dtype | None  # of the weights that come with ids
    x_group: int = 0  # the columns of an FP8 input under one scale; 0 for all
    x_scaled: bool = False
    adapted: bool = False


class Batch(NamedTuple):
    """The inputs of one call, by token. It has either `logits`, or `ids` and `weights`.

    In the batched layout it has `counts` instead, and T stands for the two axes E and M.
    """

    x: torch.Tensor  # [T, D]
    logits: torch.Tensor | None = None  # [T, global E]
    ids: torch.Tensor | None = None  # [T, K], global
    weights: torch.Tensor | None = None  # [T, K]
    x_scale: torch.Tensor | None = None  # [T, groups] float32, if x is FP8
    padding_mask: torch.Tensor | None = None  # [T] bool
    counts: torch.Tensor | None = None  # [E] int32
    adapter_ids: torch.Tensor | None = None  # [T] int32

    @property
    def router_dtype(self) -> torch.dtype | None:
        router = self.ids if self.logits is None else self.logits
        return None if router is None else router.dtype

    @property
    def kind(self) -> Kind:
        weights = None if self.weights is None else self.weights.dtype
        scaled, adapted = self.x_scale is not None, self.adapter_ids is not None
        return Kind(self.router_dtype, weights, self.x_group, scaled, adapted)

    @property
    def x_group(self) -> int:
        """The columns of an FP8 input that share one entry of `x_scale`, where 0 stands for all."""
        if self.x_scale is None:
            return 0
        widths = {cdiv(self.x.shape[-1], size): size for size in SCALE_BLOCK_SIZES} | {1: 0}
        if self.x_scale.shape[-1] not in widths:
            raise ValueError(
                "x_scale must have one scale for each row, or for each 32, 64 or 128 columns: "
                f"{sorted(widths)} a row; got shape {list(self.x_scale.shape)}"
            )
        return widths[self.x_scale.shape[-1]]

    def rows(self, index: slice | torch.Tensor) -> "Batch":
        """The batch of some of the tokens. A slice gives views."""
        return Batch._make(t if t is None else t[index] for t in self)


class Call(NamedTuple):
    """All that a provider needs to serve one batch. It has been checked."""

    parameters: Parameters
    batch: Batch
    out: torch.Tensor  # [T, D]
    workspace: torch.Tensor | None = None  # contiguous

    def rows(self, index: slice | torch.Tensor) -> "Call":
        return self._replace(batch=self.batch.rows(index), out=self.out[index])

    def pieces(self, tokens: int) -> list["Call"]:
        """Calls of up to `tokens` tokens, to be served one after another in the same workspace."""
        starts = range(0, len(self.out), tokens)
        return [self] if len(starts) == 1 else [self.rows(slice(n, n + tokens)) for n in starts]


def example_call(problem: Problem, parameters: Parameters, router_dtype: torch.dtype) -> Call:
    """One unquantised token of zeros, with logits or else with ids and float32 weights.

    If the layer has adapters, the token has an id for them.
    """

    def zeros(columns: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(1, columns, dtype=dtype, device=problem.device)

    batch = Batch(zeros(problem.hidden, problem.spec.dtype))
    if router_dtype.is_floating_point:
        batch = batch._replace(logits=zeros(problem.global_experts, router_dtype))
    else:
        ids, weights = (zeros(problem.top_k, dtype) for dtype in (router_dtype, torch.float32))
        batch = batch._replace(ids=ids, weights=weights)
    if problem.adapter_slots:
        batch = batch._replace(adapter_ids=zeros(1, torch.int32)[0])
    return Call(parameters, batch, zeros(problem.hidden, problem.spec.out_dtype))


def batched_example(problem: Problem, parameters: Parameters, x_scales: int = 0) -> Call:
    """One uncounted row for each expert: in FP8 with `x_scales` scales, or else unquantised."""

    def rows(columns: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(problem.experts, 1, columns, dtype=dtype, device=problem.device)

    counts = torch.zeros(problem.experts, dtype=torch.int32, device=problem.device)
    x = rows(problem.hidden, FP8 if x_scales else problem.spec.dtype)
    batch = Batch(x, x_scale=rows(x_scales, torch.float32) if x_scales else None, counts=counts)
    return Call(parameters, batch, rows(problem.hidden, problem.spec.out_dtype))
