"""Read the experts' activations from a config."""

import re
from typing import Any

from metashuffle_plugin.models.families import Family

_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function", "dense_act_fn")
_SPELLINGS = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_LIMITS_BY_LAYER = ("swiglu_limits", "expert_swiglu_limit_list")
# The kernels follow these options, whatever their values.
_OPTIONS = (
    *("swiglu_limit", "swiglu_alpha", "swiglu_beta"),
    *("activation_situ_beta", "activation_situ_linear_beta"),
)
_KNOWN = (*_KEYS, *_LIMITS_BY_LAYER, *_OPTIONS, "ffn_act_fn")
# Keys that may change an activation, unless they name another part of the model.
_SUSPECT = re.compile(r"(^|_)(act|activations?|situ|clamp|softcap(ping)?)(_|$)|glu")
_ELSEWHERE = re.compile(
    "attn|attention|logit|router|share|mamba|conv|projector|vision|audio|checkpoint|dropout|score"
)


def names(config: dict[str, Any], family: Family | None) -> list[str]:
    """One for each kind of layer. Without a family, relu2 is taken to have no gate."""
    given = next((config[key] for key in _KEYS if config.get(key)), "silu")
    if isinstance(nested := config.get("ffn_act_fn"), dict):  # DBRX
        given = nested.get("name", given)
    name = _SPELLINGS.get(str(given), str(given))
    if name == "silu" and config.get("swiglu_alpha") not in (None, 1):
        name = "swigluoai"
    if family is None:
        return [name]
    name = family.activation or name
    if family.gated == (name == "relu2"):
        name += " with a gate" if family.gated else " without a gate"
    limits = next((config[key] for key in _LIMITS_BY_LAYER if config.get(key)), None)
    if family.limited and isinstance(limits, list):
        return list(dict.fromkeys(family.limited if limit else name for limit in limits))
    return [name]


def unknown_keys(config: dict[str, Any]) -> list[str]:
    suspects = (key for key in config if config[key] and _SUSPECT.search(key))
    return [key for key in suspects if key not in _KNOWN and not _ELSEWHERE.search(key)]
