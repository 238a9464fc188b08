"""LoRA beside our layers: SGLang adapts what is around them, and the routed experts stay as loaded.

SGLang's names for a dense MLP's projections stand for the routed experts' too. So the experts are
kept from its sight, and each adapter is judged by the tensors that it holds.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.lora.lora_config import get_normalized_target_modules
from sglang.srt.runtime_context import get_lora, get_parallel

from metashuffle_plugin.hosts.fallback import UnsupportedError
from metashuffle_plugin.hosts.lora import is_in_routed_experts

_EXPERT_TARGETS = {"gate_up_proj", "down_proj", "experts"}
_FIX = "Merge it into the checkpoint, or restart with --moe-runner-backend auto"


def wrap_modules(init_lora_modules: Callable[[Any], None], manager: Any) -> None:
    """Let SGLang adapt every target but the MoE layers."""
    model = manager.base_model
    if names := _only_in_experts(model, get_lora().lora_target_modules or ()):
        raise UnsupportedError(
            "MetaShuffle cannot serve LoRA on routed experts, and nothing else in this model is "
            f"named {names}. Take that out of --lora-target-modules, or restart with "
            "--moe-runner-backend auto."
        )
    layers = {name for name, module in model.named_modules() if isinstance(module, FusedMoE)}
    wanted = getattr(model, "should_apply_lora", None) or (lambda name: True)
    model.should_apply_lora = lambda name: name not in layers and wanted(name)
    init_lora_modules(manager)


def allocate(init_buffers: Callable[..., None], pool: Any, model: torch.nn.Module) -> None:
    """SGLang would set memory aside for each expert in each adapter's slot."""
    pool._has_moe_module = lambda model: False
    init_buffers(pool, model)


def check_config(validate: Callable[..., None], manager: Any, config: Any, reference: Any) -> None:
    """SGLang would advise adding these to --lora-target-modules, where we refuse them."""
    if pool := getattr(manager, "memory_pool", None):
        missing = get_normalized_target_modules(config.target_modules) - pool.target_modules
        if names := _only_in_experts(manager.base_model, missing):
            raise _refusal(names)
    validate(manager, config, reference)


def check_tensor(process: Callable[..., None], adapter: Any, name: str, *rest: Any) -> None:
    if is_in_routed_experts(name):
        raise _refusal(name)
    process(adapter, name, *rest)


def _refusal(where: str) -> UnsupportedError:
    cause = f"it changes routed experts ({where})"
    return UnsupportedError(f"MetaShuffle cannot serve this LoRA adapter: {cause}. {_FIX}.")


def _only_in_experts(model: torch.nn.Module, targets: Iterable[str]) -> str:
    """Those of `targets` that can mean nothing but routed experts, for a message."""
    others = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if not isinstance(module, FusedMoE)
    }
    if get_parallel().pp_size > 1:  # Another stage may have a dense layer.
        others |= {"gate_up_proj", "down_proj"}
    absent = _EXPERT_TARGETS - others
    return ", ".join(sorted(t for t in targets if get_normalized_target_modules([t]) & absent))
