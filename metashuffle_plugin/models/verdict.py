"""Whether the layer serves a model's experts."""

from functools import partial

import torch

from metashuffle_kernels import support
from metashuffle_plugin.models import quantization
from metashuffle_plugin.models.config import ModelExperts

# Those that the adapters pass to the kernels.
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")


def refusal(model: ModelExperts, device: torch.device) -> str | None:
    """Asks for more of the layer at each step, to tell which part is refused and name its fix."""
    # The engines run a float32 checkpoint in 16 bits.
    dtype = torch.float16 if model.dtype == "float16" else torch.bfloat16
    ask = partial(
        support.refusal,
        experts=model.experts,
        top_k=model.top_k,
        hidden=model.hidden,
        width=model.local_width,
        dtype=dtype,
        weight_dtype=dtype,
        device=device,
    )
    if reason := ask():
        return reason
    if (scheme := model.quantization) is not None:
        ask = partial(ask, weight_dtype=getattr(torch, scheme.dtype))
        if reason := ask():
            return f"its weights are {scheme.description} ({reason}); {quantization.FIX}"
        ask = partial(ask, block_shape=scheme.block)
        if reason := ask():
            if model.local_width < model.width:
                return f"this TP cuts its FP8 blocks too fine ({reason}); lower --tp or raise --ep"
            return f"its FP8 blocks do not fit ({reason}); {quantization.FIX} with 128 × 128 ones"
    if (name := model.activation) in _ACTIVATIONS:
        reason = ask(activation=name)
    else:
        reason = f"its activation is {name!r}, and those supported are {', '.join(_ACTIVATIONS)}"
    return reason and f"{reason}; leave this model to the engine's own backend"
