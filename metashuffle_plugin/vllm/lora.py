"""Which of our layers take LoRA adapters. vLLM wraps those, and adapts only around the others."""

import pkgutil
import re
from collections.abc import Mapping

from vllm.config import LoRAConfig, get_current_vllm_config
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear
from vllm.platforms import current_platform

from metashuffle_kernels import settings
from metashuffle_plugin.hosts.fallback import UnsupportedError

_NO_EXPERT_PARALLELISM = "drop --enable-expert-parallel"


def is_on() -> bool:
    return get_current_vllm_config().lora_config is not None


def obstacle(layer: RoutedExperts) -> str | None:
    """Why a layer that was just built takes no adapters, with the fix, or None if it does."""
    lora = get_current_vllm_config().lora_config
    if not _is_targeted(layer, lora):
        return f"--lora-target-modules leaves them out; add {leaf(layer.layer_name)} to it"
    return _in_the_options(layer, lora) or _in_the_ranks(layer) or _in_the_engine(layer)


def refusal(layer: RoutedExperts) -> str | None:
    """Why a layer that can take no adapters cannot stay without them, or None."""
    lora = get_current_vllm_config().lora_config
    if lora is None or not _is_targeted(layer, lora):
        return None
    if (reason := obstacle(layer)) is None:
        return None
    cause = f"it can take no LoRA adapters, since {reason}"
    if lora.target_modules is not None:
        return f"{cause}, or take {leaf(layer.layer_name)} out of --lora-target-modules"
    if settings.fallback_to_engine():  # Once such an adapter comes, it is too late to fall back.
        return f"{cause}, or name only the other modules in --lora-target-modules"
    return None


def check_split_sequences(adapted: Mapping[str, BaseLayerWithLoRA]) -> None:
    """Under sequence parallelism, vLLM maps a rank's rows to adapters as if they were the batch.

    Models differ in which modules see only those rows. One that the ranks share must see them all.
    """
    shared: set[str] = set()
    own: set[str] = set()
    for name, wrapper in adapted.items():
        if isinstance(layer := getattr(wrapper, "base_layer", None), LinearBase):
            whole = isinstance(layer, ReplicatedLinear) or layer.tp_size == 1
            (own if whole else shared).add(leaf(name))
    if own:
        targets = " ".join(sorted(shared - own)) or "with other modules"
        raise UnsupportedError(
            f"MetaShuffle cannot serve LoRA on {', '.join(sorted(own))}: vLLM splits sequences "
            "without their adapters. For adapters that change nothing else, pass "
            f"--lora-target-modules {targets}, or {_NO_EXPERT_PARALLELISM}."
        )


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _is_targeted(layer: RoutedExperts, lora: LoRAConfig) -> bool:
    """vLLM also wraps a layer if a target names one of the modules that it packs into it."""
    packed = r"experts\.w[123]" if lora.enable_moe_shared_loras else r"experts\.\d+\.\w+"
    children = [name for name in lora.target_modules or () if re.fullmatch(packed, name)]
    return is_in_target_modules(layer.layer_name, lora.target_modules, {"experts": children})


def _in_the_options(layer: RoutedExperts, lora: LoRAConfig) -> str | None:
    config = layer.moe_config
    if lora.lora_dtype != config.in_dtype:
        return f"adapters are in {lora.lora_dtype} and rows in {config.in_dtype}; drop --lora-dtype"
    if lora.fully_sharded_loras and (config.tp_size > 1 or config.use_ep):
        return "fully sharded adapters need collectives inside a layer; drop --fully-sharded-loras"
    return None


def _in_the_ranks(layer: RoutedExperts) -> str | None:
    """vLLM gives each rank an equal run of an adapter's experts, or of their width, once."""
    config = layer.moe_config
    parallel = config.moe_parallel_config
    if parallel.enable_eplb:
        return "vLLM does not move adapters with their experts; drop --enable-eplb"
    if config.pcp_size > 1:
        return "vLLM gathers rows without their adapters; drop --prefill-context-parallel-size"
    if config.tp_shard_with_padding:
        return "vLLM does not pad adapters as it pads these FP8 shards; lower the number of ranks"
    if not config.use_ep:
        return None
    if config.num_experts % config.ep_size:
        return (
            f"vLLM cannot split an adapter's {config.num_experts} experts over {config.ep_size} "
            f"ranks; {_NO_EXPERT_PARALLELISM}"
        )
    if parallel.is_sequence_parallel:
        return f"vLLM splits sequences without their adapters; {_NO_EXPERT_PARALLELISM}"
    if parallel.all2all_backend != "allgather_reducescatter":
        return (
            f"{parallel.all2all_backend} sends rows without their adapters; "
            "pass --all2all-backend allgather_reducescatter"
        )
    if layer.expert_placement_strategy != "linear":
        return "vLLM places an adapter's experts linearly; drop --expert-placement-strategy"
    return None


def _in_the_engine(layer: RoutedExperts) -> str | None:
    if hasattr(layer, "expert_substitution"):
        return "vLLM has none for a model with substituted experts; use the full model"
    if not hasattr(pkgutil.resolve_name(current_platform.get_punica_wrapper()), "_moe_meta_args"):
        return f"vLLM has none for experts on {current_platform.device_name}; use a GPU"
    return None
