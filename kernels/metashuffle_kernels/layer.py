"""The layer as an object: a prepared layer, bound to its tensors."""

from typing import Any

import torch

from metashuffle_kernels import torch_op
from metashuffle_kernels.adapters import Adapters
from metashuffle_kernels.checks import check_int, check_type
from metashuffle_kernels.inference import without_backward, written_without_backward
from metashuffle_kernels.limits import FLOAT_DTYPES, MAX_TOKENS
from metashuffle_kernels.options import SWIGLU, Activation, Routing
from metashuffle_kernels.prepared import Prepared, as_batched, prepare
from metashuffle_kernels.problem import Batch, Parameters, Spec
from metashuffle_kernels.weights import ExpertWeights


class BoundLayer:
    """`MoELayer`, built from records, which have options for the package's own use."""

    def __init__(
        self, spec: Spec, parameters: Parameters, router_dtype: torch.dtype, batched: bool = False
    ) -> None:
        check_type("batched", batched, bool)
        self._spec, self._parameters, self._router_dtype = spec, parameters, router_dtype
        self._prepared = prepare(spec, parameters, router_dtype)
        self._prepared.warm_up(parameters, router_dtype)
        self._batched_spec, self._warms_batched = as_batched(spec, self.provider), batched
        if batched:
            own = Parameters(parameters.weights)
            prepare(self._batched_spec, own, None).warm_up_batched(own)

    def __getstate__(self) -> dict[str, Any]:
        """Compiled kernels belong to a process, so a copy prepares itself anew."""
        return vars(self) | {"_prepared": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        records = (self._spec, self._parameters, self._router_dtype)
        BoundLayer.__init__(self, *records, state.get("_warms_batched", False))

    @property
    def provider(self) -> str:
        """The name of the provider that serves this layer."""
        return self._prepared.provider.name

    def workspace_bytes(self, tokens: int) -> int:
        """The size of a workspace that serves every call of up to `tokens` tokens.

        It stops growing at 131,072, since a larger batch goes through in pieces.
        """
        check_int("tokens", tokens, 0, self._spec.max_tokens)
        return self._prepared.provider.workspace_bytes(tokens)

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        x_scale: torch.Tensor | None = None,
        padding_mask: torch.Tensor | None = None,
        adapter_ids: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Route `x` by `router_logits` and return the experts' combined output, [T, D].

        Args:
            x: [T, D], in the layer's dtype, or in FP8 with `x_scale`.
            router_logits: [T, global E], float.
            x_scale: float32; [T, 1], or one scale for each 32, 64 or 128 columns.
            padding_mask: [T] bool. A true row gives zeros and reads no expert's weights.
            adapter_ids: [T] int32, each token's slot. One that names no slot, such as -1, is none.
            out: [T, D], contiguous, to write the result into.
            workspace: contiguous scratch of `workspace_bytes(T)`, apart from all other arguments.
        """
        batch = Batch(x, router_logits, None, None, x_scale, padding_mask, None, adapter_ids)
        return serve(self._spec, self._parameters, batch, self._prepared, out, workspace)

    def experts(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        x_scale: torch.Tensor | None = None,
        padding_mask: torch.Tensor | None = None,
        adapter_ids: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Like calling the layer, on routes that the caller chose.

        Args:
            topk_ids: [T, K] int32 or int64, global. An id that names no expert, such as -1, adds
                nothing.
            topk_weights: [T, K], float.
        """
        check_type("topk_ids", topk_ids, torch.Tensor)
        batch = Batch(x, None, topk_ids, topk_weights, x_scale, padding_mask, None, adapter_ids)
        return serve(self._spec, self._parameters, batch, self._prepared, out, workspace)

    def batched(
        self,
        x: torch.Tensor,
        counts: torch.Tensor,
        *,
        x_scale: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Each expert's output for its own rows, [E, M, D].

        No routing weight, shared expert or adapter applies.

        Args:
            x: [E, M, D], for this rank's experts; in the layer's dtype, or in FP8 with `x_scale`.
            counts: [E] int32, the rows that each expert has, up to M. Later rows of `x` and
                `x_scale` are never read, and those of the result are unspecified.
            x_scale: float32, in any strides; [E, M, 1], or one scale for each 128 columns.
            out: [E, M, D], contiguous, to write the result into.
        """
        check_type("counts", counts, torch.Tensor)
        if not torch.compiler.is_compiling():
            self._prepared.check_form(self._parameters)
        batch = Batch(x, x_scale=x_scale, counts=counts)
        return serve(self._batched_spec, Parameters(self._parameters.weights), batch, out=out)


class MoELayer(BoundLayer):
    """A mixture-of-experts layer. Calls never sync with the host, and may be captured in graphs.

    Args:
        weights: the experts on this rank.
        routing: the routing rule. `experts` takes only `top_k`, `weight_on_input` and
            `scaling_factor` from it.
        dtype: of the input and output. Required with FP8 weights; otherwise that of the weights.
        router_dtype: the calls to warm up for. A float dtype means logits, and an integer dtype
            means ids with float32 weights; the default is logits of `dtype`. A call of another
            kind warms up when it first comes.
        batched: warm up for `batched` too, whatever M is, with and without FP8 rows.
        activation: of the routed experts and the shared one.
        expert_map: [global E] int32, from global id to local id or -1.
        correction_bias: [global E] float, added to the scores to pick experts but not to weigh
            them. It is read in place.
        shared_expert: weights with E = 1. Every token passes through it, unweighted.
        adapters: LoRA on the routed experts, for the calls that have `adapter_ids`.
        precise: move FP8 sums out of the tensor cores' short accumulator every 128 terms.
        fp8_activations: with 4-bit weights on Hopper, multiply large batches in FP8.
        batch_invariant: make a row's bits independent of its batch. Small batches get slower.
        max_tokens: the largest T. Kernels that only larger batches need are not compiled.
        provider: "triton", "triton-portable", "fbgemm" or "torch". By default
            METASHUFFLE_PROVIDER, or else the fastest that can serve the layer.
    """

    def __init__(
        self,
        weights: ExpertWeights,
        routing: Routing,
        *,
        dtype: torch.dtype | None = None,
        router_dtype: torch.dtype | None = None,
        batched: bool = False,
        activation: Activation = SWIGLU,
        expert_map: torch.Tensor | None = None,
        correction_bias: torch.Tensor | None = None,
        shared_expert: ExpertWeights | None = None,
        adapters: Adapters | None = None,
        precise: bool = False,
        fp8_activations: bool = False,
        batch_invariant: bool = False,
        max_tokens: int = MAX_TOKENS,
        provider: str | None = None,
    ) -> None:
        dtype = layer_dtype(weights, dtype)
        options = (precise, batch_invariant, max_tokens, provider, fp8_activations)
        spec = Spec(routing, dtype, activation, *options)
        parameters = Parameters(weights, shared_expert, expert_map, correction_bias, adapters)
        super().__init__(spec, parameters, router_dtype or dtype, batched)


def layer_dtype(weights: ExpertWeights, dtype: torch.dtype | None) -> torch.dtype:
    check_type("weights", weights, ExpertWeights)
    if dtype is None and weights.w2.dtype not in FLOAT_DTYPES:
        name = weights.format or "FP8"
        raise ValueError(f"{name} weights need dtype, the dtype of the layer's input and output")
    return dtype or weights.w2.dtype


def serve(
    spec: Spec,
    parameters: Parameters,
    batch: Batch,
    prepared: Prepared | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """Every call of the layer comes through here, eager or compiled."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            result = serve(spec, parameters, batch, prepared, out, workspace)
        refusing = without_backward if out is None else written_without_backward
        return refusing(result, [*batch, *parameters.contents()])
    if torch.compiler.is_compiling():
        return torch_op.call(spec, parameters, batch, out)
    if prepared is None:
        return prepare(spec, parameters, batch.router_dtype).run(parameters, batch, out)
    prepared.check_form(parameters)
    return prepared.run(parameters, batch, out, workspace)
