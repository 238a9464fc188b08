"""The prepared layer: it validates, picks a provider and warms up once, then serves calls."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, ClassVar

import torch

from metashuffle_kernels import providers, torch_op
from metashuffle_kernels.checks import (
    check_choice,
    check_dense_rows,
    check_int,
    check_tensor,
    check_type,
)
from metashuffle_kernels.inference import without_backward
from metashuffle_kernels.limits import FLOAT_DTYPES, FP8, INDEX_DTYPES, MAX_TOKENS
from metashuffle_kernels.options import SWIGLU, Activation, Routing, check_routing
from metashuffle_kernels.problem import Batch, describe, scale_group
from metashuffle_kernels.providers.base import layout_of
from metashuffle_kernels.shared_expert import SharedExpert, check_shared_expert
from metashuffle_kernels.weights import ExpertWeights


class MoELayer:
    """A mixture-of-experts layer. Calls never sync with the host, and may be captured in graphs.

    Args:
        weights: the experts on this rank.
        routing: the routing rule. `experts` takes only `top_k`, `weight_on_input` and
            `scaling_factor` from it.
        dtype: of the input and output. Required with FP8 weights; otherwise that of the weights.
        router_dtype: the calls to warm up for. A float dtype means logits, and an integer dtype
            means ids with float32 weights; the default is logits of `dtype`. A call of another
            kind warms up when it first comes.
        activation: of the routed experts and the shared one.
        expert_map: [global E] int32, from global id to local id or -1.
        correction_bias: [global E] float, added to the scores to pick experts but not to weigh
            them. It is read in place.
        shared_expert: weights with E = 1. Every token passes through it, unweighted.
        precise: move FP8 sums out of the tensor cores' short accumulator every 128 terms.
        batch_invariant: make a row's bits independent of its batch. Small batches get slower.
        max_tokens: the largest T. Kernels that only larger batches need are not compiled.
        provider: "triton", "triton-portable", "fbgemm" or "torch". By default
            METASHUFFLE_PROVIDER, or else the fastest that can serve the layer.
    """

    _PARTIAL: ClassVar[bool] = False

    def __init__(
        self,
        weights: ExpertWeights,
        routing: Routing,
        *,
        dtype: torch.dtype | None = None,
        router_dtype: torch.dtype | None = None,
        activation: Activation = SWIGLU,
        expert_map: torch.Tensor | None = None,
        correction_bias: torch.Tensor | None = None,
        shared_expert: ExpertWeights | None = None,
        precise: bool = False,
        batch_invariant: bool = False,
        max_tokens: int = MAX_TOKENS,
        provider: str | None = None,
    ) -> None:
        check_type("weights", weights, ExpertWeights)
        check_type("routing", routing, Routing)
        check_type("activation", activation, Activation)
        check_type("precise", precise, bool)
        check_type("batch_invariant", batch_invariant, bool)
        check_int("max_tokens", max_tokens, 1, MAX_TOKENS)
        if dtype is None and weights.w2.dtype == FP8:
            raise ValueError("FP8 weights need dtype, the dtype of the layer's input and output")
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        weights._check()
        partial = self._PARTIAL or shared_expert is not None
        options = (dtype or weights.w2.dtype, activation, precise, batch_invariant, partial)
        problem = describe(weights, routing, *options)
        if expert_map is not None:
            check_tensor("expert_map", expert_map, ("E",), (torch.int32,), problem.device)
            if not expert_map.is_contiguous():
                raise ValueError("expert_map is used in place and must be contiguous")
            problem = replace(problem, global_experts=len(expert_map))
        if correction_bias is not None:
            size = (problem.global_experts,)
            check_tensor("correction_bias", correction_bias, size, FLOAT_DTYPES, problem.device)
            check_dense_rows("correction_bias", correction_bias)
        router_dtype = router_dtype or problem.dtype
        check_choice("router_dtype", router_dtype, FLOAT_DTYPES + INDEX_DTYPES)

        self._problem, self._weights = problem, weights
        self._expert_map, self._correction_bias = expert_map, correction_bias
        self._max_tokens, self._requested_provider = max_tokens, provider
        if router_dtype in FLOAT_DTYPES:
            self._check_routing()
        self._provider = providers.prepare(
            problem, weights, router_dtype, max_tokens, provider, expert_map, correction_bias
        )
        self._shared_weights, self._shared = shared_expert, None
        if shared_expert is not None:
            check_shared_expert(shared_expert, weights)
            shared_expert._check()
            dense = describe(shared_expert, Routing(1), *options)
            self._shared = SharedExpert(dense, shared_expert, max_tokens, provider)
        self._out_dtype = problem.out_dtype if self._PARTIAL else problem.dtype
        self._built_for = self._layout()

    def __getstate__(self) -> dict[str, Any]:
        """Compiled kernels belong to a process, so a copy is built again from the arguments."""
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        MoELayer.__init__(self, **arguments)

    @property
    def provider(self) -> str:
        """The name of the provider that serves this layer."""
        return self._provider.name

    def workspace_bytes(self, tokens: int) -> int:
        """The size of a workspace that serves every call of up to `tokens` tokens."""
        check_int("tokens", tokens, 0, self._max_tokens)
        return self._provider.workspace_bytes(tokens)

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        x_scale: torch.Tensor | None = None,
        padding_mask: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Route `x` by `router_logits` and return the experts' combined output, [T, D].

        Args:
            x: [T, D], in the layer's dtype, or in FP8 with `x_scale`.
            router_logits: [T, global E], float.
            x_scale: float32; [T, 1], or one scale for each 32, 64 or 128 columns.
            padding_mask: [T] bool. A true row gives zeros and reads no expert's weights.
            out: [T, D], contiguous, to write the result into.
            workspace: contiguous scratch of `workspace_bytes(T)`, apart from all other arguments.
        """
        batch = self._batch(x, x_scale, padding_mask, out, workspace)
        shape = (x.shape[0], self._problem.global_experts)
        check_tensor("router_logits", router_logits, shape, FLOAT_DTYPES, x.device)
        self._check_routing()
        return self._run(batch._replace(logits=router_logits))

    def experts(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        x_scale: torch.Tensor | None = None,
        padding_mask: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Like calling the layer, on routes that the caller chose.

        Args:
            topk_ids: [T, K] int32 or int64, global. An id that names no expert, such as -1, adds
                nothing.
            topk_weights: [T, K], float.
        """
        batch = self._batch(x, x_scale, padding_mask, out, workspace)
        shape = (x.shape[0], self._problem.routing.top_k)
        check_tensor("topk_ids", topk_ids, shape, INDEX_DTYPES, x.device)
        check_tensor("topk_weights", topk_weights, shape, FLOAT_DTYPES, x.device)
        return self._run(batch._replace(ids=topk_ids, weights=topk_weights))

    def _layout(self) -> Hashable:
        shared = self._shared_weights and layout_of(self._shared_weights)
        return layout_of(self._weights, self._expert_map, self._correction_bias), shared

    def _run(self, batch: Batch) -> torch.Tensor:
        held = [w for w in (self._weights, self._shared_weights) if w is not None]
        inputs = [*batch, *[tensor for w in held for tensor in vars(w).values()]]
        with torch.no_grad():
            out = self._forward(batch)
        return without_backward(out, inputs)

    def _forward(self, batch: Batch) -> torch.Tensor:
        problem = self._problem
        if torch.compiler.is_compiling():
            result = torch_op.call(
                batch.x,
                (batch.logits, batch.ids, batch.weights),
                self._weights,
                problem.routing,
                problem.activation,
                dtype=problem.dtype,
                x_scale=batch.x_scale,
                padding_mask=batch.padding_mask,
                expert_map=self._expert_map,
                correction_bias=self._correction_bias,
                shared_expert=self._shared_weights,
                precise=problem.precise,
                batch_invariant=problem.batch_invariant,
                max_tokens=self._max_tokens,
                provider=self._requested_provider,
            )
            return batch.out.copy_(result)
        if self._layout() != self._built_for:
            raise ValueError(
                "the layer's tensors have another dtype, shape, device or layout than when it was "
                "built; update them in place, or build a new layer"
            )
        if len(batch.x) == 0:
            return batch.out
        _check_overlaps(batch)
        if self._shared is None:
            self._provider.run(self._weights, batch)
        else:
            shared = torch.empty_like(batch.out, dtype=problem.out_dtype)
            routed = batch.out if batch.out.dtype == shared.dtype else torch.empty_like(shared)
            with self._shared.beside(batch._replace(out=routed), shared):
                self._provider.run(self._weights, batch._replace(out=routed))
            torch.add(routed, shared, out=batch.out)
        return batch.out

    def _check_routing(self) -> None:
        biased = self._correction_bias is not None
        check_routing(self._problem.routing, self._problem.global_experts, biased)

    def _batch(
        self,
        x: torch.Tensor,
        x_scale: torch.Tensor | None,
        padding_mask: torch.Tensor | None,
        out: torch.Tensor | None,
        workspace: torch.Tensor | None,
    ) -> Batch:
        problem, device = self._problem, self._problem.device
        dtype = problem.dtype if x_scale is None else FP8
        check_tensor("x", x, ("T", problem.hidden), (dtype,), device)
        tokens = x.shape[0]
        if tokens > self._max_tokens:
            raise ValueError(
                f"x has {tokens} tokens, over the limit of {self._max_tokens}: split it"
            )
        if x_scale is not None:
            if not problem.fp8 or (self._shared is not None and not self._shared.fp8):
                raise ValueError("x_scale and an FP8 x go with FP8 weights; pass x unquantised")
            check_tensor("x_scale", x_scale, (tokens, "groups"), (torch.float32,), device)
            scale_group(problem.hidden, x_scale)
        if padding_mask is not None:
            check_tensor("padding_mask", padding_mask, (tokens,), (torch.bool,), device)
        if out is None:
            out = torch.empty(x.shape, dtype=self._out_dtype, device=device)
        else:
            check_tensor("out", out, x.shape, (self._out_dtype,), device)
            _check_buffer("out", out)
        if workspace is not None and not torch.compiler.is_compiling():
            workspace = self._workspace(workspace, tokens)
        tables = (self._expert_map, self._correction_bias)
        return Batch(x, out, None, None, None, x_scale, padding_mask, *tables, workspace)

    def _workspace(self, workspace: torch.Tensor, tokens: int) -> torch.Tensor:
        check_tensor("workspace", workspace, None, None, self._problem.device)
        _check_buffer("workspace", workspace)
        if workspace.nbytes < (needed := self._provider.workspace_bytes(tokens)):
            raise ValueError(
                f"workspace has {workspace.nbytes} bytes, and {tokens} tokens need {needed}; "
                "size it with workspace_bytes()"
            )
        return workspace.view(-1).view(torch.uint8)[:needed]


class PartialLayer(MoELayer):
    """A layer whose output is one term of a sum. It comes in `out_dtype`, so as not to overflow."""

    _PARTIAL = True

    @property
    def out_dtype(self) -> torch.dtype:
        return self._out_dtype


def _check_overlaps(batch: Batch) -> None:
    """What a call writes must lie apart from what it reads, except that `out` may be x itself."""
    x, out = batch.x, batch.out
    in_place = x.data_ptr() == out.data_ptr() and x.is_contiguous() and x.dtype == out.dtype
    if not in_place and _overlap(out, x):
        raise ValueError("out overlaps x; pass x itself, or a buffer apart from it")
    if batch.workspace is not None:
        for name, tensor in zip(batch._fields[:-1], batch, strict=False):
            if tensor is not None and _overlap(batch.workspace, tensor):
                raise ValueError(f"workspace overlaps {name}; pass a buffer apart from it")


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(t: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr() + (last + 1) * t.itemsize

    return a.numel() > 0 and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _check_buffer(name: str, buffer: torch.Tensor) -> None:
    if not buffer.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {buffer.stride()}")
    if not torch.compiler.is_compiling() and buffer.data_ptr() % 16:
        raise ValueError(f"{name} must start on a 16-byte boundary, got {buffer.data_ptr():#x}")
