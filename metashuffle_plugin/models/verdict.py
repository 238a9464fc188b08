"""Whether the layer serves a model's experts."""

from functools import partial

import torch

from metashuffle_kernels import support
from metashuffle_plugin.models import quantization
from metashuffle_plugin.models.config import ModelExperts
from metashuffle_plugin.vllm.formats import NAMES, TABLE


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
    if (stored := model.quantization) is not None:
        entry = TABLE.find(stored.scheme)
        if entry is None or stored.method not in entry.quantizations:
            return f"its weights are {stored.description}, not {NAMES}; {quantization.FIX}"
        ask = partial(ask, format=entry.name, block_shape=stored.block)
        if reason := ask():
            if model.local_width < model.width:
                return f"this TP cuts its FP8 blocks too fine ({reason}); lower --tp or raise --ep"
            return f"its FP8 blocks do not fit ({reason}); {quantization.FIX} with 128 × 128 ones"
    names = (theirs for theirs, ours in TABLE.activations.items() if ours == model.activation)
    name = next(names, model.activation)
    reason = TABLE.activation_refusal(name) or ask(activation=TABLE.activations[name])
    return reason and f"{reason}; leave this model to the engine's own backend"
