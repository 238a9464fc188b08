"""A layer without its tensors: checked and warmed up once, and shared by layers of its form."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import torch

from metashuffle_kernels import providers, settings
from metashuffle_kernels.checks import (
    check_buffer,
    check_choice,
    check_tensor,
    check_type,
    meets,
    overlap,
)
from metashuffle_kernels.limits import (
    FLOAT_DTYPES,
    FP8,
    INDEX_DTYPES,
    MAX_BATCHED_ROWS,
    PIECE_TOKENS,
)
from metashuffle_kernels.options import Routing, check_routing
from metashuffle_kernels.problem import (
    Batch,
    Call,
    Parameters,
    Spec,
    batched_example,
    describe,
    example_call,
    forms,
)
from metashuffle_kernels.recent import remember
from metashuffle_kernels.side_stream import beside
from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.tuning.target import has_fp8
from metashuffle_kernels.weights import ExpertWeights

# Above this many tokens the routed experts fill the GPU alone, and a second stream gains nothing.
_OVERLAP_TOKENS = 512

_BESIDE_WORKSPACE = ("out", *Batch._fields, *Parameters._fields[2:4])
_ROW_MAJOR = torch.contiguous_format

Buffer = torch.Tensor | None

_cache: dict[Hashable, "Prepared"] = {}


def prepare(spec: Spec, parameters: Parameters, router_dtype: torch.dtype | None) -> "Prepared":
    """Without a router's dtype it is for the batched layout, and `spec` comes from `as_batched`."""
    if router_dtype is not None:
        check_choice("router_dtype", router_dtype, FLOAT_DTYPES + INDEX_DTYPES)
    if spec.provider is None and (provider := settings.forced_provider()):
        spec = replace(spec, provider=provider)
    if (prepared := _cache.get(key := (spec, parameters.form()))) is None:
        prepared = _cache[key] = Prepared(spec, parameters, router_dtype)
    return prepared


def prepare_shared(spec: Spec, shared: ExpertWeights, routed: ExpertWeights) -> "Prepared":
    """The shared expert, as a layer of one expert whose output is a term of a sum."""
    check_type("shared_expert", shared, ExpertWeights)
    shape = (1, routed.w2.shape[1], "F")
    check_tensor("shared_expert.w2", shared.w2, shape, None, routed.w2.device)
    spec = replace(spec, routing=Routing(1), partial=True, force="", fp8_activations=False)
    return prepare(spec, Parameters(shared), torch.float32)


def as_batched(spec: Spec, provider: str) -> Spec:
    """The batched layout, as a layer in which each row has one route. FBGEMM has no such GEMM."""
    provider = "triton" if provider == "fbgemm" else provider
    return replace(spec, routing=Routing(1), provider=provider, fp8_activations=False)


class Prepared:
    def __init__(
        self, spec: Spec, parameters: Parameters, router_dtype: torch.dtype | None
    ) -> None:
        shared = parameters.shared_expert
        self._form, self._out_dtype = parameters.form(), spec.out_dtype
        self.problem = describe(
            replace(spec, partial=spec.partial or shared is not None), parameters
        )
        self._shared = None if shared is None else prepare_shared(spec, shared, parameters.weights)
        # By the forms of calls that passed the checks: the scratch they need, and what serves them.
        self._known: dict[Hashable, tuple[int, Callable[[Call], None]]] = {}
        self.provider = providers.prepare(self.problem, self._example(parameters, router_dtype))

    def warm_up(self, parameters: Parameters, router_dtype: torch.dtype) -> None:
        self.provider.warm_up(example := self._example(parameters, router_dtype))
        if self.problem.adapter_slots:  # calls without ids have kernels of their own
            self.provider.warm_up(example._replace(batch=example.batch._replace(adapter_ids=None)))

    def warm_up_batched(self, parameters: Parameters) -> None:
        """For what transports deliver: unquantised rows, and FP8 ones with either kind of scale."""
        in_fp8 = (1, cdiv(self.problem.hidden, 128)) if has_fp8(self.problem.device) else ()
        for x_scales in (0, *in_fp8):
            self.provider.warm_up(batched_example(self.problem, parameters, x_scales))

    def check_form(self, parameters: Parameters) -> None:
        if parameters.form() != self._form:
            raise ValueError(
                "the layer's tensors have another dtype, shape, device or layout than when it was "
                "built; update them in place, or build a new layer"
            )

    def run(
        self, parameters: Parameters, batch: Batch, out: Buffer = None, workspace: Buffer = None
    ) -> torch.Tensor:
        """Check a call and serve it. The parameters must have the form that was prepared for."""
        given = (*batch, out, workspace)
        if (known := self._known.get(key := (forms(given), *map(type, given)))) is None:
            needed = self._check_call(parameters, batch, out, workspace)
        else:
            needed, serve = known
        if out is None:
            out = torch.empty_like(batch.x, dtype=self._out_dtype, memory_format=_ROW_MAJOR)
        else:
            _check_apart(out, batch.x)
        call = Call(parameters, batch, out, workspace)
        if workspace is not None:
            _check_workspace_apart(call, needed)
        if known is None:
            serve = self._way_to_serve(call)
            remember(self._known, key, (needed, serve))
        serve(call)
        return out

    def _way_to_serve(self, call: Call) -> Callable[[Call], None]:
        if self._shared is None and call.out.numel() and len(call.out) <= PIECE_TOKENS:
            return self.provider.bind(call)
        return self._serve

    def _serve(self, call: Call) -> None:
        # The batched layout has too few experts to be cut.
        for piece in call.pieces(PIECE_TOKENS) if call.out.numel() else ():
            if self._shared is None:
                self.provider.run(piece)
            else:
                self._run_with_shared(piece)

    def _run_with_shared(self, call: Call) -> None:
        x, weights, dtype = call.batch.x, call.parameters.shared_expert, self.problem.spec.out_dtype
        assert weights is not None
        assert self._shared is not None
        shared = torch.empty_like(call.out, dtype=dtype)
        routed = call.out if call.out.dtype == dtype else torch.empty_like(shared)
        work = partial(self._shared.run_shared, weights, call.batch, shared)
        # In place, the routed experts would overwrite x under the shared one's reads.
        overlaps = len(x) <= _OVERLAP_TOKENS and x.data_ptr() != routed.data_ptr()
        with beside(work, x.device if overlaps else None, urgent=True):
            self.provider.run(call._replace(out=routed))
        torch.add(routed, shared, out=call.out)

    def run_shared(self, weights: ExpertWeights, batch: Batch, out: torch.Tensor) -> None:
        """Send every token to the one expert unweighted: the softmax of a single logit is 1."""
        logits = out.new_zeros((len(out), 1), dtype=torch.float32)
        batch = batch._replace(logits=logits, ids=None, weights=None, adapter_ids=None)
        self._serve(Call(Parameters(weights), batch, out))

    def _example(self, parameters: Parameters, router_dtype: torch.dtype | None) -> Call:
        if router_dtype is None:
            return batched_example(self.problem, parameters)
        if router_dtype in FLOAT_DTYPES:
            self._check_routing(parameters)
        return example_call(self.problem, parameters, router_dtype)

    def _check_routing(self, parameters: Parameters) -> None:
        biased = parameters.correction_bias is not None
        check_routing(self.problem.spec.routing, self.problem.global_experts, biased)

    def _check(self, parameters: Parameters, batch: Batch) -> None:
        problem, device, limit = self.problem, self.problem.device, self.problem.spec.max_tokens
        takes_fp8 = problem.quantizes and (self._shared or self).problem.quantizes
        if batch.x_scale is not None and not takes_fp8:
            raise ValueError("x_scale and an FP8 x go with FP8 weights; pass x unquantised")
        dtype = problem.spec.dtype if batch.x_scale is None else problem.operand_dtype
        check_tensor("x", batch.x, ("T", problem.hidden), (dtype,), device)
        if (tokens := len(batch.x)) > limit:
            raise ValueError(f"x has {tokens} tokens, over the limit of {limit}: split it")
        if batch.x_scale is not None:
            check_tensor("x_scale", batch.x_scale, (tokens, "groups"), (torch.float32,), device)
        if batch.padding_mask is not None:
            check_tensor("padding_mask", batch.padding_mask, (tokens,), (torch.bool,), device)
        if batch.adapter_ids is not None:
            if not problem.adapter_slots:
                raise ValueError("adapter_ids need a layer that was built with adapters")
            check_tensor("adapter_ids", batch.adapter_ids, (tokens,), (torch.int32,), device)
        if batch.ids is None:
            shape = (tokens, problem.global_experts)
            check_tensor("router_logits", batch.logits, shape, FLOAT_DTYPES, device)
            self._check_routing(parameters)
        else:
            check_tensor("topk_ids", batch.ids, (tokens, problem.top_k), INDEX_DTYPES, device)
            check_tensor("topk_weights", batch.weights, batch.ids.shape, FLOAT_DTYPES, device)

    def _check_batched(self, batch: Batch) -> None:
        problem, device, x = self.problem, self.problem.device, batch.x
        check_tensor("x", x, (problem.experts, "M", problem.hidden), None, device)
        if (x.dtype == FP8) != (batch.x_scale is not None):
            raise ValueError(
                f"x_scale goes with x in {FP8}, and x has {x.dtype}; pass both or neither"
            )
        check_tensor("x", x, None, (problem.spec.dtype, FP8))
        if (rows := len(x) * x.shape[1]) > MAX_BATCHED_ROWS:
            raise ValueError(f"x has {rows} rows, over the limit of {MAX_BATCHED_ROWS}: lower M")
        check_tensor("counts", batch.counts, (problem.experts,), (torch.int32,), device)
        if batch.x_scale is not None:
            shape = (*x.shape[:2], "groups")
            check_tensor("x_scale", batch.x_scale, shape, (torch.float32,), device)
            if not has_fp8(device):
                raise ValueError("an FP8 x needs compute capability 8.9; pass x unquantised")

    def _check_call(
        self, parameters: Parameters, batch: Batch, out: Buffer, workspace: Buffer
    ) -> int:
        """All that does not depend on addresses. Returns the bytes that it uses of a workspace."""
        if batch.counts is None:
            self._check(parameters, batch)
        else:
            self._check_batched(batch)
        if out is not None:
            check_tensor("out", out, batch.x.shape, (self._out_dtype,), batch.x.device)
            check_buffer("out", out)
        if workspace is None:
            return 0
        check_tensor("workspace", workspace, None, None, self.problem.device)
        check_buffer("workspace", workspace)
        if workspace.nbytes < (needed := self.provider.workspace_bytes(len(batch.x))):
            raise ValueError(
                f"workspace has {workspace.nbytes} bytes, and {len(batch.x)} tokens need "
                f"{needed}; size it with workspace_bytes()"
            )
        return needed


def _check_apart(out: torch.Tensor, x: torch.Tensor) -> None:
    in_place = x.data_ptr() == out.data_ptr() and x.is_contiguous() and x.dtype == out.dtype
    if not in_place and overlap(out, x):
        raise ValueError("out overlaps x; pass x itself, or a buffer apart from it")


def _check_workspace_apart(call: Call, needed: int) -> None:
    """Of a workspace, only the bytes that are `needed` count."""
    assert call.workspace is not None
    first, others = call.workspace.data_ptr(), (call.out, *call.batch, *call.parameters[2:4])
    for name, other in zip(_BESIDE_WORKSPACE, others, strict=True):
        if other is not None and meets(other, first, needed):
            raise ValueError(f"workspace overlaps {name}; pass a buffer apart from it")
