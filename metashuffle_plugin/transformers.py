"""MetaShuffle as an experts implementation of Transformers.

Call `register()`, then pass `experts_implementation="metashuffle"` to `from_pretrained`.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation
from transformers.integrations import moe

import metashuffle_kernels as ms
from metashuffle_plugin.hosts.engines import NAME
from metashuffle_plugin.hosts.fallback import refuse_or_fall_back
from metashuffle_plugin.hosts.preparation import pieces

__all__ = ["register"]

# The flags of Transformers' experts modules: the value that we serve, and what the other means.
_LAYOUT = {
    "has_gate": (True, "no gate"),
    "has_bias": (False, "biases"),
    "has_post_expert_norm": (False, "a norm after each expert"),
    "is_transposed": (False, "transposed weights"),
    "is_concatenated": (True, "interleaved gate and up rows"),
}
_PLAIN = (Tensor, torch.nn.Parameter)


@functools.cache
def register() -> None:
    """Make `metashuffle` a valid `experts_implementation`. Safe to call again.

    Transformers accepts a registered name for any model, also for one that will never call it.
    So a model that selects us is checked when it is built, loaded or switched. There are other ways
    to select us, so experts are checked again whenever they run.
    """
    moe.ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
    post_init = PreTrainedModel.post_init
    load = PreTrainedModel._load_pretrained_model
    switch = PreTrainedModel.set_experts_implementation

    @functools.wraps(post_init)
    def checked_post_init(model: PreTrainedModel) -> None:
        post_init(model)
        # This may be a part of a model, such as a vision tower, and rightly have no experts.
        if _selected(model) and _experts(model):
            _check(model)

    @functools.wraps(load)
    def checked_load(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        _check(model)  # By now a quantiser has put in its own modules, and no weight has been read.
        loaded = load(model, *args, **kwargs)
        _check(model)  # Some quantisers keep the modules, and replace the weights.
        return loaded

    @functools.wraps(switch)
    def checked_switch(model: PreTrainedModel, experts_implementation: str | dict) -> None:
        requested = experts_implementation
        names = requested.values() if isinstance(requested, dict) else [requested]
        if NAME not in names or _admit(model):
            switch(model, requested)

    PreTrainedModel.post_init = checked_post_init
    PreTrainedModel._load_pretrained_model = staticmethod(checked_load)
    PreTrainedModel.set_experts_implementation = checked_switch


def _selected(model: PreTrainedModel) -> bool:
    return NAME in model.get_experts_implementation().values()


def _check(model: PreTrainedModel) -> None:
    if _selected(model) and not _admit(model):
        model.config._experts_implementation = model.get_correct_experts_implementation(None)


def _experts(model: PreTrainedModel) -> list[torch.nn.Module]:
    return [
        module
        for name, module in model.named_modules()
        if name.rpartition(".")[2] == "experts" or hasattr(module, "is_concatenated")
    ]


def _admit(model: PreTrainedModel) -> bool:
    """True if we serve all of the model's experts. Otherwise raises, or False under fallback."""
    reasons = [_refusal(experts) for experts in _experts(model)] or ["it has no experts module"]
    if reason := next(filter(None, reasons), None):
        refuse_or_fall_back(type(model).__name__, reason, engine="Transformers")
    return reason is None


def _refusal(experts: torch.nn.Module) -> str | None:
    name = type(experts).__name__
    if not hasattr(experts, "is_concatenated"):
        return f"its {name} never calls an experts implementation; serve it with vLLM or SGLang"
    if type(experts).__module__.startswith("transformers.integrations."):
        return f"its quantised {name} has kernels of its own; load an unquantised checkpoint"
    for flag, (served, otherwise) in _LAYOUT.items():
        if getattr(experts, flag, served) != served:
            return f"its {name} has {otherwise}"
    act_fn = getattr(experts, "act_fn", None)
    silu = act_fn is torch.nn.functional.silu or isinstance(act_fn, torch.nn.SiLU | SiLUActivation)
    gate = vars(experts).get("_apply_gate") or getattr(type(experts), "_apply_gate", None)
    if not silu or gate is not moe._default_apply_gate:
        return f"its {name} has an activation other than plain SwiGLU"
    for matrix in ("gate_up_proj", "down_proj"):
        # Of torch's own subclasses, a sharded one is swapped for its local part during a call.
        kind = type(getattr(experts, matrix))
        if kind not in _PLAIN and not kind.__module__.startswith("torch."):
            return f"its {name} holds {matrix} as {kind.__name__}; load unquantised experts"
    return None


def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if reason := _refusal(experts):
        refuse_or_fall_back(type(experts).__name__, reason, engine="Transformers")
        experts.config._experts_implementation = "eager"
        return experts.forward(hidden_states, top_k_index, top_k_weights)

    w13, w2, device = experts.gate_up_proj, experts.down_proj, hidden_states.device.type
    if not torch.is_autocast_enabled(device):
        return _run(hidden_states, top_k_index, top_k_weights, w13, w2)
    # Weights in float32 are at least as exact as autocast asks, and so need no copy.
    dtype = w2.dtype if w2.dtype == torch.float32 else torch.get_autocast_dtype(device)
    x, w13, w2 = (tensor.to(dtype) for tensor in (hidden_states, w13, w2))
    with torch.autocast(device, enabled=False):
        return _run(x, top_k_index, top_k_weights, w13, w2).to(hidden_states.dtype)


def _run(x: Tensor, ids: Tensor, scores: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
    weights = ms.ExpertWeights(w13, w2)
    calls = pieces(x=x, topk_ids=ids, topk_weights=scores)
    outputs = [ms.experts(**rows, weights=weights) for rows in calls]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
