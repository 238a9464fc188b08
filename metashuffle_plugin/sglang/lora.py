"""Our part in SGLang's LoRA manager: give the routed experts slots, or keep them from its sight.

SGLang's names for a dense MLP's projections stand for the routed experts' too. So each adapter is
judged by the tensors that it holds, and not by its targets.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.utils import PPMissingLayer, get_layer_id
from sglang.srt.lora.lora_config import get_normalized_target_modules
from sglang.srt.lora.utils import get_stacked_multiply
from sglang.srt.runtime_context import get_lora, get_parallel, get_server_args

from metashuffle_plugin.hosts.fallback import UnsupportedError
from metashuffle_plugin.hosts.lora import is_in_routed_experts
from metashuffle_plugin.sglang import arguments, factors
from metashuffle_plugin.sglang.slots import DOWN, GATE_UP, Slots

_TARGETS = {"gate_up_proj", "down_proj"}
# Other names in adapters' configs. SGLang knows w1, w2 and w3 only in the names of tensors.
_ALIASES = {"w1": ["gate_proj"], "w3": ["up_proj"], "w2": ["down_proj"], "experts": [*_TARGETS]}


def wrap_modules(init_lora_modules: Callable[[Any], None], manager: Any) -> None:
    """Let SGLang adapt every target but the MoE layers, and give those slots if we can."""
    model, named = manager.base_model, get_lora().lora_target_modules or ()
    wanted = getattr(model, "should_apply_lora", None) or (lambda name: True)
    every = {name: module for name, module in model.named_modules() if isinstance(module, FusedMoE)}
    layers = {name: layer for name, layer in every.items() if wanted(name)}
    obstacle = manager.metashuffle_obstacle = _obstacle(manager, layers, inferred=not named)
    if "experts" in named:
        raise UnsupportedError(
            "SGLang has no LoRA target named experts. Pass gate_proj, up_proj and down_proj in "
            "--lora-target-modules."
        )
    if obstacle and (names := _only_in_experts(model, named)):
        raise UnsupportedError(
            f"MetaShuffle cannot serve LoRA on routed experts: {obstacle}. Nothing else in this "
            f"model is named {names}, so you may instead take that out of --lora-target-modules."
        )
    model.should_apply_lora = lambda name: name not in every and wanted(name)
    init_lora_modules(manager)
    model.metashuffle_has_slots = not obstacle
    for name, layer in () if obstacle else layers.items():
        slots = Slots(layer, manager.lora_backend, shared_outer=manager.experts_shared_outer_loras)
        manager.lora_modules[get_layer_id(name)][name] = slots
    for reference in manager.lora_refs.values():
        _check(manager, reference)


def allocate(init_buffers: Callable[..., None], pool: Any, model: torch.nn.Module) -> None:
    """SGLang would size the experts' buffers by the config, and for dense layers too."""
    slots = _slots(model)
    pool._has_moe_module = lambda model: model.metashuffle_has_slots

    def shape(letter: str, dense: Any, buffer: str, model: Any, rank: int, layer: int) -> Any:
        if buffer not in (GATE_UP, DOWN):
            return dense(buffer, model, rank, layer)
        one = slots[layer].shape(buffer, letter, rank) if layer in slots else (0,)
        return pool.max_device_loras, *one

    pool.get_lora_A_shape = functools.partial(shape, "A", pool.get_lora_A_shape)
    pool.get_lora_B_shape = functools.partial(shape, "B", pool.get_lora_B_shape)
    init_buffers(pool, model)
    for each in slots.values():
        pool.moe_use_local_expert_ids = True
        pool._num_experts_local = each.base_layer.num_local_experts


def check_config(validate: Callable[..., None], manager: Any, config: Any, reference: Any) -> None:
    if isinstance(targets := config.target_modules, list):
        config.target_modules = [
            alias for name in targets for alias in _ALIASES.get(name.rpartition(".")[2], [name])
        ]
    # SGLang would advise adding these to --lora-target-modules, which may not be enough.
    if (pool := getattr(manager, "memory_pool", None)) and manager.metashuffle_obstacle:
        missing = get_normalized_target_modules(config.target_modules) - pool.target_modules
        if names := _only_in_experts(manager.base_model, missing):
            reason = f"it changes routed experts ({names}), and {manager.metashuffle_obstacle}"
            raise _refusal(reference.lora_name, reason)
    validate(manager, config, reference)


def check_tensor(process: Callable[..., None], adapter: Any, name: str, *rest: Any) -> None:
    if is_in_routed_experts(name) and get_layer_id(name) is None:
        raise _refusal(adapter.uid, f"SGLang has no place for {name}; {factors.MERGE}")
    process(adapter, name, *rest)


def check_weights(load: Callable[..., None], manager: Any, reference: Any, *rest: Any) -> None:
    """Adapters that are given at the start come before the modules, and are checked with those."""
    load(manager, reference, *rest)
    if hasattr(manager, "lora_modules"):
        _check(manager, reference)


def _check(manager: Any, reference: Any) -> None:
    if reason := _adapter_refusal(manager, manager.loras[reference.lora_id]):
        del manager.loras[reference.lora_id]
        raise _refusal(reference.lora_name, reason)


def _adapter_refusal(manager: Any, adapter: Any) -> str | None:
    slots, on_this_stage = _slots(manager.base_model), _on_this_stage(manager.base_model)
    for layer, tensors in _routed(adapter).items():
        changes = f"it changes routed experts ({next(iter(tensors))})"
        if manager.metashuffle_obstacle:
            return f"{changes}, and {manager.metashuffle_obstacle}"
        if layer in on_this_stage and layer not in slots:
            return f"{changes}, and SGLang adapts none in that layer; {factors.MERGE}"
        if reason := factors.config_refusal(adapter.config):
            return reason
        if layer in slots and (reason := factors.refusal(tensors, slots[layer], adapter.config.r)):
            return reason
    return None


def _obstacle(manager: Any, layers: dict[str, FusedMoE], *, inferred: bool) -> str | None:
    """Why this server's experts get no slots, and the fix."""
    options, backend = resolved_view(get_server_args()), manager.lora_backend.name
    if reason := arguments.expert_lora_refusal(options, backend, manager.max_lora_rank):
        return reason
    if any(getattr(layer, "metashuffle", None) is None for layer in layers.values()):
        return "some MoE layers are left to SGLang; restart with --moe-runner-backend auto"
    numbers = {get_layer_id(name) for name in layers} - {None}
    stacked = get_stacked_multiply(GATE_UP, manager.base_model)
    if (
        len(numbers) < len(layers)
        or len({layer.num_experts for layer in layers.values()}) > 1
        or any(layer.num_fused_shared_experts for layer in layers.values())
        or any(stacked != 1 + layer.moe_runner_config.is_gated for layer in layers.values())
    ):
        return f"SGLang's pool of adapters does not fit this model's experts; {factors.MERGE}"
    # Slots take much memory, so adapters for dense MLPs do not ask for them by their names alone.
    asked = not inferred or any(_routed(adapter) for adapter in manager.loras.values())
    if not (asked and manager.target_modules >= _TARGETS):
        return (
            "the server has no slots for them; restart with gate_proj, up_proj and down_proj in "
            "--lora-target-modules"
        )
    return None


def _routed(adapter: Any) -> dict[int, dict[str, torch.Tensor]]:
    """Its tensors for routed experts, by layer."""
    layers = (
        {name: tensor for name, tensor in layer.weights.items() if is_in_routed_experts(name)}
        for layer in adapter.layers
    )
    return {number: tensors for number, tensors in enumerate(layers) if tensors}


def _slots(model: torch.nn.Module) -> dict[int, Slots]:
    modules = model.named_modules()
    return {get_layer_id(name): module for name, module in modules if isinstance(module, Slots)}


def _on_this_stage(model: torch.nn.Module) -> set[int]:
    """The layers' numbers. A vision tower may have its own under those of other stages."""
    missing = (name for name, module in model.named_modules() if isinstance(module, PPMissingLayer))
    elsewhere = {get_layer_id(f"{name}.") for name in missing}
    return {get_layer_id(name) for name, _ in model.named_parameters()} - elsewhere


def _refusal(adapter: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"MetaShuffle cannot serve the LoRA adapter {adapter}: {reason}.")


def _only_in_experts(model: torch.nn.Module, targets: Iterable[str]) -> str:
    """Those of `targets` that can mean nothing but routed experts, for a message."""
    others = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    if get_parallel().pp_size > 1:  # Another stage may have a dense layer.
        others |= _TARGETS
    absent = _TARGETS - others
    return ", ".join(sorted(t for t in targets if get_normalized_target_modules([t]) & absent))
