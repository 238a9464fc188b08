"""Refuse a LoRA adapter as it is loaded, if vLLM would drop or misplace its part in the experts."""

from collections.abc import Callable, Iterator
from typing import Any

from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.utils import PPMissingLayer

from metashuffle_plugin.hosts.fallback import UnsupportedError
from metashuffle_plugin.hosts.lora import is_in_routed_experts
from metashuffle_plugin.vllm.lora import leaf

_UNSHARED = ", or name each expert's factors by its number and drop --enable-moe-shared-loras"

# A layer, and the modules that vLLM looks for in it, each with the adapter's factors or None.
_Parts = tuple[FusedMoEWithLoRA, dict[str, Any]]


def load_checked(
    request: LoRARequest,
    load: Callable[[], LoRAModel],
    manager: LoRAModelManager,
    runners: dict[str, Any],
) -> LoRAModel:
    """`runners` are our MoE layers in the manager's model, by name."""
    # Ranks that read only their own experts would reach different verdicts, and so different slots.
    manager.moe_ep_load_spec = None
    name, new = request.lora_name, request.lora_int_id not in manager.lora_index_to_id
    try:
        adapter = load()
    except Exception:
        if new and any(each.routed_experts.metashuffle_on_many_hosts for each in runners.values()):
            manager.metashuffle_missed = name  # Another host may have had the files.
        raise
    found = [*_parts_by_layer(adapter, manager)]
    reason = (
        _incomplete(found)
        or _unused(found, adapter, manager, runners)
        or _beyond_the_targets(adapter, manager, runners)
        or _misshapen(found, manager)
        or _other_slot(adapter, manager)
        or _out_of_step(found, adapter, manager)
    )
    if reason:
        raise UnsupportedError(f"MetaShuffle cannot serve the LoRA adapter {name!r}: {reason}.")
    return adapter


def _incomplete(found: list[_Parts]) -> str | None:
    """vLLM skips some of these, and fails on others once it has evicted another adapter."""
    for _, parts in found:
        missing = [name for name, factors in parts.items() if factors is None]
        if 0 < len(missing) < len(parts):
            return (
                f"vLLM takes all of a layer's experts and projections or none, and {missing[0]!r} "
                "is missing; add factors of zeros, or merge the adapter into the checkpoint"
            )
    return None


def _unused(
    found: list[_Parts], adapter: LoRAModel, manager: LoRAModelManager, runners: dict[str, Any]
) -> str | None:
    """The layers' last names decide what is in the experts, since adapters differ in prefixes."""
    used = {id(each) for _, parts in found for each in parts.values()}
    leaves = {leaf(name.removesuffix(".base_layer")) for name in runners}
    unused = [
        name
        for name, factors in adapter.loras.items()
        if id(factors) not in used and (is_in_routed_experts(name) or leaves & {*name.split(".")})
    ]
    obstacles = (runner.routed_experts.metashuffle_lora_obstacle for runner in runners.values())
    if unused and (obstacle := next(filter(None, obstacles), None)):
        cause = f"it changes routed experts, such as {unused[0]!r}, and {obstacle}"
        return f"{cause}, or merge the adapter into the checkpoint"

    stages = (name for name, m in manager.model.named_modules() if isinstance(m, PPMissingLayer))
    elsewhere = [".".join(name.split(".")[-2:]) + "." for name in stages]  # Such as "layers.5."
    if stray := [name for name in unused if not any(layer in name for layer in elsewhere)]:
        return (
            f"it changes routed experts under a name that vLLM would skip, {stray[0]!r}; name them "
            f"after the model's {next(iter(runners))!r}, or merge the adapter into the checkpoint"
        )
    return None


def _beyond_the_targets(
    adapter: LoRAModel, manager: LoRAModelManager, runners: dict[str, Any]
) -> str | None:
    """vLLM skips such modules. Where sequences are split, it is we who ask for fewer targets."""
    split = any(each.moe_config.is_sequence_parallel for each in runners.values())
    skipped = (name for name in adapter.loras if not manager._match_target_modules(name))
    if split and (name := next(skipped, None)):
        return (
            f"it changes {name!r}, which --lora-target-modules leaves out; add it, without "
            "--enable-expert-parallel if need be, or merge the adapter into the checkpoint"
        )
    return None


def _misshapen(found: list[_Parts], manager: LoRAModelManager) -> str | None:
    """vLLM pads small factors, shares the first of a stack, and fails late on large ones."""
    projections = 2 if manager._is_non_gated_moe else 3
    for layer, parts in found:
        fused = next(iter(parts)).endswith(".base_layer")
        ranks: dict[int, int] = {}  # All experts have the same for one projection.
        for place, (name, factors) in enumerate(parts.items()):
            if factors is None:
                continue
            a, b = (list(getattr(each, "shape", ())) for each in (factors.lora_a, factors.lora_b))
            rank = b[-1] // (layer.global_num_experts if fused else 1) if b else factors.rank
            rank = ranks.setdefault(place % projections, rank)
            wanted = _shapes(layer, rank, fused=fused, down=place % projections == 1)
            if (a, b) != wanted:
                shared = layer.enable_moe_shared_loras and not fused
                return (
                    f"{name!r} has factors of {a} and {b}, and the layer takes {wanted[0]} and "
                    f"{wanted[1]}; use an adapter made for this model"
                ) + (_UNSHARED if shared else "")
            if rank > layer.expert_lora_slot_rank:
                option = "expert-lora" if manager.lora_config.max_expert_lora_rank else "lora"
                return (
                    f"{name!r} has rank {rank}, and the experts' slots have "
                    f"{layer.expert_lora_slot_rank}; raise --max-{option}-rank"
                )
    return None


def _shapes(
    layer: FusedMoEWithLoRA, rank: int, *, fused: bool, down: bool
) -> tuple[list[int], list[int]]:
    """Of one module's A and B in an adapter, which is neither padded nor split over ranks."""
    config, experts = layer.moe_config, layer.global_num_experts
    hidden = config.hidden_dim_unpadded
    width = config.intermediate_size_per_partition_unpadded * config.tp_size
    inner, rows = (width, hidden) if down else (hidden, width)
    if fused:
        halves = 2 if config.is_act_and_mul and not down else 1
        return [experts * rank, inner], [halves * rows, experts * rank]
    if layer.enable_moe_shared_loras:
        return [experts if down else 1, rank, inner], [1 if down else experts, rows, rank]
    return [rank, inner], [rows, rank]


def _other_slot(adapter: LoRAModel, manager: LoRAModelManager) -> str | None:
    """Rows name their adapter by its slot, so all data-parallel ranks must give it the same."""
    if not _data_parallel(manager) or getattr(manager, "metashuffle_swapped", False):
        return None  # After a swap, no adapter changes the experts.
    slots, missed = manager.lora_index_to_id, getattr(manager, "metashuffle_missed", None)
    if adapter.id not in slots and missed is not None:
        return (
            f"this data-parallel rank failed to load {missed!r}, which may hold a slot on another "
            "host; restart, with each adapter valid and its files on every host"
        )
    # vLLM reloads into the first free slot, and for a request only on the rank that serves it.
    if adapter.id in slots and None in slots[: slots.index(adapter.id)]:
        return (
            "under data parallelism load_inplace cannot move it to the slot of a removed adapter; "
            "remove it too, and add it again"
        )
    return None


def _out_of_step(found: list[_Parts], adapter: LoRAModel, manager: LoRAModelManager) -> str | None:
    """Data-parallel ranks each evict by themselves."""
    layers = _data_parallel(manager)
    others = [other for other in manager.list_adapters().values() if other.id != adapter.id]
    # After a swap the ranks' slots may differ for good: an empty rank cannot tell that all are.
    swapped = getattr(manager, "metashuffle_swapped", False)
    if not layers or (len(others) < manager.lora_slots and not swapped):
        return None
    new = (factors for _, parts in found for factors in parts.values())
    held = (manager._get_lora_layer_weights(other, name) for other in others for name in layers)
    if not any(new) and not any(held):
        manager.metashuffle_swapped = True
        return None
    if swapped:
        return (
            "it changes routed experts, and the data-parallel ranks have already swapped other "
            "adapters, each by itself; restart with a --max-loras that holds every adapter loaded"
        )
    return (
        "under data parallelism vLLM cannot swap adapters once one of them changes routed experts, "
        f"and all {manager.lora_slots} slots are taken; raise --max-loras"
    )


def _data_parallel(manager: LoRAModelManager) -> list[str]:
    return [name for name, layer in _layers(manager) if layer.moe_config.dp_size > 1]


def _layers(manager: LoRAModelManager) -> Iterator[tuple[str, FusedMoEWithLoRA]]:
    return ((name, m) for name, m in manager.modules.items() if isinstance(m, FusedMoEWithLoRA))


def _parts_by_layer(adapter: LoRAModel, manager: LoRAModelManager) -> Iterator[_Parts]:
    """With the modules of every rank's experts."""
    converted = manager.lora_config.enable_mixed_moe_lora_format and adapter.is_3d_lora_weight
    for name, layer in _layers(manager):
        fused, forms = isinstance(layer, FusedMoE3DWithLoRA), []
        if not fused and name in manager.packed_modules:
            forms.append(manager.packed_modules[name])
        if fused or converted:
            forms.append([f"{name}.base_layer", name])  # PEFT's gate and up, and its down.
        for parts in forms:
            yield layer, {part: manager._get_lora_layer_weights(adapter, part) for part in parts}
