"""Whether SGLang's pool would load all that a LoRA adapter holds for routed experts.

The pool drops some tensors, and stops the server over others once a request needs them.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from metashuffle_plugin.sglang.slots import Slots

MERGE = "merge it into the checkpoint"
# After SGLang has renamed w1, w2 and w3, and joined gate and up.
_NAME = re.compile(r"(.+\.experts)\.(?:(\d+)\.)?(gate_up|down)_proj\.lora_([AB])\.weight")


def config_refusal(config: Any) -> str | None:
    for option in ("use_rslora", "alpha_pattern"):
        if config.hf_config.get(option):
            return f"SGLang ignores its {option}; fold that into lora_B, and unset it"
    return None


def refusal(tensors: Mapping[str, torch.Tensor], slots: Slots, rank: int) -> str | None:
    """`tensors` are those of one layer's routed experts."""
    forms = set()
    for name, tensor in tensors.items():
        if (match := _NAME.fullmatch(name)) is None:
            return (
                f"SGLang has no place for {name}; give each expert a lora_A and a lora_B under "
                f"gate_proj, alone or with up_proj, or under down_proj, or {MERGE}"
            )
        module, expert, projection, letter = match.groups()
        other = f"{name[: match.start(4)]}{'B' if letter == 'A' else 'A'}.weight"
        if other not in tensors:
            return f"it has no {other}; add that"
        if reason := _shape_refusal(tensor, slots, rank, expert, projection + letter):
            return f"{name} {reason}"
        forms.add((module, expert is None))
    if len(forms) > 1:
        return f"SGLang would load the factors beside {name} over each other; keep one set"
    return None


def _shape_refusal(
    tensor: torch.Tensor, slots: Slots, rank: int, expert: str | None, factor: str
) -> str | None:
    layer = slots.base_layer
    experts, width = layer.num_experts, layer.intermediate_size_per_partition * layer.moe_tp_size
    wanted = {
        "gate_upA": [slots.parts * rank, layer.hidden_size],
        "gate_upB": [slots.parts * width, rank],
        "downA": [rank, width],
        "downB": [layer.hidden_size, rank],
    }[factor]
    outer = factor in ("gate_upA", "downB")
    shared = outer and expert is None and len(tensor) == 1
    if outer and shared != slots.experts_shared_outer_loras:
        kind, option = ("", "--") if shared else ("not ", "--no-")
        return f"is {kind}shared by all experts; restart with {option}experts-shared-outer-loras"
    if expert is None:
        wanted.insert(0, 1 if shared else experts)
    elif int(expert) >= experts:
        return f"is past the layer's {experts} experts; use an adapter for this model"
    if list(tensor.shape) != wanted:
        return (
            f"has the shape {list(tensor.shape)}, and not {wanted}; use an adapter for this "
            "model, with one rank throughout"
        )
    return None
