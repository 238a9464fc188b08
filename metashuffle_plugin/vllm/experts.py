"""vLLM's kinds of experts, each a thin shell around one `ms.MoELayer`."""

import logging
import time
from functools import cached_property
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

import metashuffle_kernels as ms
from metashuffle_plugin.hosts.preparation import LayerCache, warm_up_for_fp8_rows
from metashuffle_plugin.vllm import formats, ranks, routing, translation

logger = logging.getLogger(__name__)

_REPORTED_SECONDS = 0.1


def _accept(*_: object) -> bool:
    return True


class _Experts(mk.FusedMoEExperts):
    """What all kinds share: vLLM's questions, and the prepared layer."""

    # vLLM offers us a layer only after `admission.py` has passed it.
    _supports_current_device = staticmethod(_accept)
    _supports_no_act_and_mul = staticmethod(_accept)
    _supports_activation = staticmethod(_accept)
    _supports_parallel_config = staticmethod(_accept)
    _supports_routing_method = staticmethod(_accept)
    _supports_router_logits_dtype = staticmethod(_accept)
    _supports_batch_invariance = staticmethod(_accept)
    _supports_quant_scheme = staticmethod(lambda *keys: formats.find(*keys) is not None)

    _owner: RoutedExperts
    _routing: ms.Routing
    _router_dtype: torch.dtype
    _adapters: ms.Adapters | None = None

    @cached_property
    def _cache(self) -> LayerCache:
        return LayerCache(self._prepare)

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return ranks.input_scale_group(self.moe_config, self.quant_config) is None

    def _warm_up(self, owner: RoutedExperts, rule: ms.Routing, dtype: torch.dtype) -> None:
        self._owner, self._routing, self._router_dtype = owner, rule, dtype
        start = time.perf_counter()
        # Not kept: during a reload, `owner` holds staging tensors that must be freed afterwards.
        layer = self._prepare()
        group = ranks.input_scale_group(self.moe_config, self.quant_config)
        if group and not (self.expects_unquantized_inputs or self.activation_format().is_batched):
            ids = owner.w2_weight.new_zeros((1, rule.top_k), dtype=dtype)
            warm_up_for_fp8_rows(layer, ids, self.moe_config.hidden_dim, group)
        seconds = time.perf_counter() - start
        logger.log(
            logging.INFO if seconds >= _REPORTED_SECONDS else logging.DEBUG,
            "MetaShuffle warmed up %s in %.1f s; %s routes it.",
            owner.layer_name,
            seconds,
            "MetaShuffle" if self.is_monolithic() else "vLLM",
        )

    def _prepare(self) -> ms.MoELayer:
        return ms.MoELayer(
            translation.expert_weights(self._owner, self.quant_config),
            self._routing,
            dtype=self.moe_config.in_dtype,
            router_dtype=self._router_dtype,
            activation=translation.activation(self.moe_config),
            expert_map=self._owner.expert_map,
            correction_bias=self._owner.e_score_correction_bias if self.is_monolithic() else None,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            max_tokens=ranks.max_tokens(self.moe_config),
            adapters=self._adapters,
        )


class MetaShuffleRoutedExperts(_Experts, mk.FusedMoEExpertsMonolithic):
    """Takes the router's logits, and routes by itself."""

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        rule = routing.rule(layer)
        assert rule is not None, "this class is chosen only for a rule that we implement"
        self._warm_up(layer, rule, self.moe_config.router_logits_dtype)

    def apply(
        self,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        router_logits: torch.Tensor,
        expert_map: torch.Tensor | None,
        **_known_at_load: Any,
    ) -> torch.Tensor:
        layer = self._cache.get(w1, w2, expert_map)
        padding = get_moe_padding_mask(hidden_states.shape[0])
        return layer(hidden_states, router_logits, padding_mask=padding)


class MetaShuffleExperts(_Experts, mk.FusedMoEExpertsModular):
    """Takes the ids and weights that vLLM's router chose."""

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        """Rows whose ids are all -1 may hold anything."""
        return mk.FusedMoEActivationFormat.PaddedStandard

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        # The given weights include any scaling factor.
        rule = ms.Routing(layer.top_k, weight_on_input=layer.apply_router_weight_on_input)
        self._warm_up(layer, rule, ranks.id_dtype(self.moe_config))

    def router_weight_application(self) -> mk.RouterWeightApplication:
        return mk.RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self, tokens: int, _w13_rows: int, hidden: int, *_known_at_load: Any
    ) -> tuple[tuple[int, ...], ...]:
        """Ask for the second workspace only, since vLLM may put the output into the first."""
        owner = self._owner
        layer = self._cache.layer or self._cache.get(
            owner.w13_weight, owner.w2_weight, owner.expert_map
        )
        elements = -(-layer.workspace_bytes(tokens) // self.moe_config.in_dtype.itemsize)
        return (0,), (elements,), (tokens, hidden)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        a1q_scale: torch.Tensor | None,
        workspace2: torch.Tensor,
        adapter_ids: torch.Tensor | None = None,
        **_known_at_load: Any,
    ) -> None:
        layer = self._cache.get(w1, w2, expert_map)
        layer.experts(
            hidden_states,
            topk_ids,
            topk_weights,
            x_scale=a1q_scale,
            out=output,
            workspace=workspace2,
            adapter_ids=adapter_ids,
        )


class MetaShuffleAdaptedExperts(LoRAExpertsMixin, MetaShuffleExperts):
    """Also applies the LoRA adapters that vLLM's wrapper holds. A draft's layers get no wrapper."""

    expects_unquantized_inputs = True  # So that adapters see the same rows on any number of ranks.

    def set_lora_context(self, context: MoELoRAContext) -> None:
        """vLLM calls this after the load, before any forward pass."""
        super().set_lora_context(context)
        self._adapters = translation.adapters(context, self.moe_config)
        self._cache.layer = None
        self._warm_up(self._owner, self._routing, self._router_dtype)

    def apply(self, **call: Any) -> None:  # type: ignore[override]
        super().apply(**call, adapter_ids=self._adapter_ids(len(call["hidden_states"])))

    def _adapter_ids(self, tokens: int) -> torch.Tensor | None:
        """None where vLLM skips its own kernels, and so captures a graph for batches like it."""
        if (context := self._lora_context) is None:
            return None
        gathered = context.local_token_lora_mapping
        ids, _, unused, _ = context.punica_wrapper._moe_meta_args(tokens, gathered)
        return None if unused else ids


class MetaShuffleBatchedExperts(_Experts, mk.FusedMoEExpertsModular):
    """Takes rows by expert, from a low-latency all-to-all, which also applies the weights."""

    expects_unquantized_inputs = False  # The transports refuse that; see `__init__`.

    def __init__(
        self, moe_config: FusedMoEConfig, quant_config: FusedMoEQuantConfig, **sizes: int
    ) -> None:
        super().__init__(moe_config, quant_config, **sizes)
        self._of_weights = quant_config
        # Rows travel in FP8 only for these blocks. For other schemes vLLM would quantise whole
        # slabs on arrival, counted rows or not, unless it believes that we take them as they are.
        if quant_config.block_shape != [128, 128]:
            self.quant_config = FusedMoEQuantConfig.make()

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self._warm_up(layer, ms.Routing(1), torch.int32)

    def _prepare(self) -> ms.MoELayer:
        return ms.MoELayer(
            translation.expert_weights(self._owner, self._of_weights),
            self._routing,
            dtype=self.moe_config.in_dtype,
            batched=True,
            activation=translation.activation(self.moe_config),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            max_tokens=1,  # It is never called with tokens.
        )

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, slab: int, _w13_rows: int, hidden: int, *_known_at_load: Any
    ) -> tuple[tuple[int, ...], ...]:
        """Each call takes scratch memory of its own, so two micro-batches can be in flight."""
        return (0,), (0,), (len(self._owner.w2_weight), slab, hidden)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        a1q_scale: torch.Tensor | None,
        expert_tokens_meta: mk.ExpertTokensMetadata,
        **_known_at_load: Any,
    ) -> None:
        counts = expert_tokens_meta.expert_num_tokens
        self._cache.get(w1, w2).batched(hidden_states, counts, x_scale=a1q_scale, out=output)
