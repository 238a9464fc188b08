"""LoRA beside our layers: vLLM adapts all that is around them, and the experts stay as loaded."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.lora.utils import is_in_target_modules

from metashuffle_kernels import settings
from metashuffle_plugin.hosts.fallback import UnsupportedError
from metashuffle_plugin.hosts.lora import is_in_routed_experts


def refusal(layer_name: str) -> str | None:
    """Why a layer cannot stay without adapters, or None if it can."""
    lora = get_current_vllm_config().lora_config
    if lora is None or not is_in_target_modules(layer_name, lora.target_modules):
        return None
    cause = "LoRA on routed experts is not supported"
    if lora.target_modules is not None:
        return f"{cause}; take {_leaf(layer_name)} out of --lora-target-modules"
    if settings.fallback_to_engine():  # Once such an adapter comes, it is too late to fall back.
        return f"{cause}, and an adapter may ask for it; name the others in --lora-target-modules"
    return None


def check_adapter(name: str, modules: list[str], layer_names: list[str], lora: Any) -> None:
    """Raise if one of an adapter's `modules` is in routed experts, where vLLM would skip it.

    The layers' last names decide, since adapters differ in their prefixes, and a pipeline stage
    holds only some of the layers.
    """
    leaves = set(map(_leaf, layer_names))
    if touched := [m for m in modules if is_in_routed_experts(m) or leaves & set(m.split("."))]:
        fix = "restart with --moe-backend auto"
        if lora.target_modules is not None:
            fix += " and without --lora-target-modules"
        raise UnsupportedError(
            f"MetaShuffle cannot serve the LoRA adapter {name!r}: it changes routed experts, such "
            f"as {touched[0]!r}. Merge it into the checkpoint, or {fix}."
        )


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
