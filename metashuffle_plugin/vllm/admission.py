"""Whether we can serve a layer whose weights do not exist yet. A refusal is `UnsupportedError`."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import user_activation_override
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

from metashuffle_kernels import formats as kernel_formats
from metashuffle_kernels import support
from metashuffle_plugin.hosts.fallback import UnsupportedError
from metashuffle_plugin.hosts.table import Format
from metashuffle_plugin.vllm import fields, formats, ranks, translation
from metashuffle_plugin.vllm.formats import NAMES, TABLE
from metashuffle_plugin.vllm.sources import Stored

logger = init_logger(__name__)

INTERLEAVED = "its gate and up are interleaved, which is supported only in MXFP4, BF16 and FP16"


def by_keys(layer: RoutedExperts, weights: QuantKey | None, activations: QuantKey | None) -> Format:
    """The format of a layer that asks one of the oracles that we redirect."""
    if (format := formats.find(weights, activations)) is None:
        raise UnsupportedError(
            f"it has {weights} weights and {activations} activations, not {NAMES}"
        )
    rows, inner = weights.scale.group_shape if weights else (-1, -1)  # -1 is a whole dimension.
    _refuse_if(fields.layer_refusal(layer.moe_config, weights, activations))
    _admit(
        layer,
        format=format.name,
        weight_dtype=layer.params_dtype if weights is None else weights.dtype,
        block_shape=(rows, inner) if min(rows, inner) > 0 else None,
        static_scales=activations is not None and activations.scale.static,
    )
    return format


def as_stored(layer: RoutedExperts, stored: Stored) -> Format:
    """The format of a layer whose method we take over from."""
    config, scheme = layer.moe_config, stored.scheme
    if (format := TABLE.find(scheme)) is None:
        zeros = "" if scheme.symmetric else " with zero points"
        raise UnsupportedError(f"its weights are {scheme.weights}{zeros}, not {NAMES}")
    _refuse_if(fields.layer_refusal(config))
    if translation.is_interleaved(config):
        _refuse_if(_interleaving_refusal(config, format))
    weight_dtype = layer.params_dtype
    if scheme.weights is not None:
        kind: Any = kernel_formats.find(format.name, weight_dtype)
        weight_dtype = kind.STORED[0]
        _refuse_if(_group_refusal(config, stored, kind.GROUPS))
    _admit(layer, format=format.name, weight_dtype=weight_dtype)

    override, overridden = user_activation_override("moe", get_current_vllm_config())
    if asked := override if overridden else scheme.activations:
        difference = f"its experts' activations stay in {config.in_dtype}, not {asked}"
        if envs.VLLM_STRICT_QUANT_SCHEME:
            raise UnsupportedError(f"{difference}; unset VLLM_STRICT_QUANT_SCHEME")
        logger.info_once("MetaShuffle decodes this model's weights, and %s.", difference)
    return format


def _refuse_if(reason: str | None) -> None:
    if reason:
        raise UnsupportedError(reason)


def _admit(layer: RoutedExperts, **weights: Any) -> None:
    config = layer.moe_config
    activation = translation.activation(config)
    _refuse_if(
        _option_refusal(layer)
        or ranks.refusal(config)
        or support.refusal(
            experts=config.num_experts,
            top_k=config.experts_per_token,
            hidden=config.hidden_dim,
            width=config.intermediate_size_per_partition,
            dtype=config.in_dtype,
            device=torch.device(config.device),
            activation=activation,
            biased=config.has_bias,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **weights,
        )
    )


def _option_refusal(layer: RoutedExperts) -> str | None:
    if layer.expert_map_manager.num_fused_shared_experts:
        return "shared experts fused into the routed ones are not supported"
    # It builds experts without showing them the layer and its weights.
    if get_current_vllm_config().load_config.load_format == "ipc_cache":
        return "weights from vLLM's weight cache are not supported; pass another --load-format"
    return None


def _interleaving_refusal(config: FusedMoEConfig, format: Format) -> str | None:
    if format.name not in ("mxfp4", "plain"):
        return INTERLEAVED
    if config.moe_parallel_config.enable_eplb:
        return "vLLM cannot rebalance the experts of gpt-oss; drop --enable-eplb"
    # Such a state is saved after the load, in an order that its shapes do not tell.
    if "sharded" in str(get_current_vllm_config().load_config.load_format):
        return "a sharded state hides the order of its gate and up rows; load the checkpoint itself"
    return None


def _group_refusal(config: FusedMoEConfig, stored: Stored, groups: tuple[int, ...]) -> str | None:
    if stored.group not in groups:
        sizes = " or ".join(str(size or "a whole row") for size in groups)
        return f"{stored.group} of its weights share a scale, and that must be {sizes}"
    group = stored.group or 8  # The codes in a word, at most.
    if config.hidden_dim % group or config.intermediate_size % group:
        return f"its hidden size and its experts' width must be multiples of {group}"
    # vLLM's loader would give such a shard the scales of other weights.
    width = config.intermediate_size_per_partition_unpadded
    if width % group and not stored.whole_groups:
        return (
            f"tensor parallelism leaves each rank a width of {width}, which cuts its groups of "
            f"{group}; pass --enable-expert-parallel or lower --tensor-parallel-size"
        )
    return None
