"""What SGLang calls in place of its own kernels: a thin shell around one `ms.MoELayer`."""

from collections.abc import Callable

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import (
    CombineInput,
    DeepEPLLCombineInput,
    DeepEPLLDispatchOutput,
    DeepEPNormalCombineInput,
    DeepEPNormalDispatchOutput,
    DispatchOutput,
    StandardCombineInput,
    StandardDispatchOutput,
)
from sglang.srt.layers.moe.topk import BypassedTopKOutput
from sglang.srt.runtime_context import get_parallel

import metashuffle_kernels as ms
from metashuffle_plugin.hosts.preparation import LayerCache, pieces, warm_up_for_fp8_rows
from metashuffle_plugin.sglang import deepep, routing, translation

# The columns that share a scale, in rows that SGLang quantises.
_FP8_GROUP = 128
# From the number of rows to the slot of each, or to None if no row has an adapter.
AdapterIds = Callable[[int], torch.Tensor | None]


class Experts:
    """Serves one layer, from construction until `release`."""

    def __init__(self, layer: FusedMoE) -> None:
        self._owner = layer
        self._router = routing.given_ids(layer)
        self._cache = LayerCache(self._prepare)
        self._adapters: ms.Adapters | None = None
        self._adapter_ids: AdapterIds | None = None
        # Above the runner, which SGLang skips on a CPU and at batch 1 under torch.compile.
        layer.quant_method.apply = self.apply

    @property
    def attached(self) -> bool:
        return bool(self._owner.quant_method.apply == self.apply)

    def release(self) -> None:
        """Give the layer back to SGLang's `triton` runner."""
        if self.attached:
            del self._owner.quant_method.apply

    def warm_up(self, router: routing.Router) -> None:
        """Compile for the loaded weights, and for the calls that `router` describes."""
        self._router, self._cache = router, LayerCache(self._prepare)
        owner, layer = self._owner, self._layer()
        if translation.may_get_fp8_rows(owner):
            columns = owner.num_local_experts if router.dtype.is_floating_point else owner.top_k
            row = owner.w2_weight.new_zeros((1, columns), dtype=router.dtype)
            warm_up_for_fp8_rows(layer, row, owner.hidden_size, _FP8_GROUP, bool(self._adapters))

    def adapt(self, adapters: ms.Adapters, ids: AdapterIds) -> None:
        """Apply LoRA adapters from now on, and compile for them."""
        self._adapters, self._adapter_ids = adapters, ids
        self.warm_up(self._router)

    def apply(self, layer: FusedMoE, dispatch_output: DispatchOutput) -> CombineInput:
        """Nothing is kept between calls, so that two micro-batches can be in flight."""
        if dispatch_output.format.is_deepep_ll():
            return self._low_latency(dispatch_output)
        if dispatch_output.format.is_deepep_normal():
            return self._normal(dispatch_output)
        return self._standard(dispatch_output)

    def _low_latency(self, received: DeepEPLLDispatchOutput) -> DeepEPLLCombineInput:
        """Rows come by expert. The routes are those of this rank's own tokens, for combining."""
        x, scale = received.hidden_states, received.hidden_states_scale
        out = self._layer().batched(x, received.masked_m, x_scale=scale)
        return DeepEPLLCombineInput(out, received.topk_ids, received.topk_weights)

    def _normal(self, received: DeepEPNormalDispatchOutput) -> DeepEPNormalCombineInput:
        """Each token comes once, with local ids and -1. Combining applies no weights."""
        x, ids, weights = received.hidden_states, received.topk_ids, received.topk_weights
        out = x.new_empty(x.shape, dtype=self._owner.params_dtype)
        rows = {"x": x, "topk_ids": ids, "topk_weights": weights, "out": out}
        if received.hidden_states_scale is not None:
            rows.update(x_scale=received.hidden_states_scale)
        for piece in pieces(**rows):
            self._layer().experts(**piece)
        return DeepEPNormalCombineInput(out, ids, weights)

    def _standard(self, dispatch_output: StandardDispatchOutput) -> StandardCombineInput:
        x, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        # Never in place: Llama 4's shared expert is reading `x` on another stream.
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = x.new_empty(x.shape)
        if len(x) == 0:
            return StandardCombineInput(out)

        rows = {"x": x, "out": out}
        if dispatch_output.hidden_states_pre_quant is not None:
            # `x` may then hold no values at all, and these two may end in padding.
            quantized, scale = dispatch_output.hidden_states_pre_quant
            rows.update(x=quantized[: len(x)], x_scale=scale[: len(x)])
        if self._adapter_ids and (ids := self._adapter_ids(len(x))) is not None:
            rows.update(adapter_ids=ids)
        run: Callable[..., torch.Tensor]
        if isinstance(routes, BypassedTopKOutput):
            run = self._layer()
            rows.update(router_logits=routes.raw_router_logits)
        else:  # The ids are local, with -1 for other ranks' experts and for padding.
            run = self._layer().experts
            rows.update(topk_ids=routes.topk_ids, topk_weights=routes.topk_weights)

        # Without chunked prefill, only the context length bounds a batch.
        for piece in pieces(**rows):
            run(**piece)
        return StandardCombineInput(out)

    def _layer(self) -> ms.MoELayer:
        return self._cache.get(*translation.tensors(self._owner).values())

    def _prepare(self) -> ms.MoELayer:
        return ms.MoELayer(
            translation.weights(self._owner),
            self._router.rule,
            dtype=self._owner.params_dtype,
            router_dtype=self._router.dtype,
            activation=translation.activation(self._owner),
            correction_bias=self._router.correction_bias,
            batch_invariant=translation.batch_invariant(),
            batched=deepep.low_latency(self._owner),
            adapters=self._adapters,
        )
