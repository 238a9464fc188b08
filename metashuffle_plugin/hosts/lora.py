"""Which of a LoRA adapter's tensors belong to routed experts."""

import re

# Granite and Step keep a layer's experts in one module for each projection.
_ROUTED = re.compile(r"(\.experts|moe\.((in|out)put_linear|(gate|up|down)_proj))(\.|$)")


def is_in_routed_experts(name: str) -> bool:
    """`name` is that of a module or of a tensor, as in the checkpoint."""
    return _ROUTED.search(name) is not None
