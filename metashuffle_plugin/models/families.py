"""What a model type's code does with its experts, which its config does not say."""

from typing import NamedTuple

from metashuffle_plugin.hosts.engines import SGLANG, VLLM, Engine


class Family(NamedTuple):
    """Model types whose experts are alike.

    Attributes:
        engines: those that are known to build them on their MoE layer.
        refusal: why the other engines' code would not run them on ours. None if that is not known.
        block: the module that holds `experts`, in the names of a checkpoint's tensors.
        activation: the one that the code uses, whatever the config says.
        method: the only quantiser whose layout its loader takes, if there is just one.
        limited: what the activation becomes in a layer with an entry in a list of limits.
    """

    engines: tuple[Engine, ...] = (VLLM, SGLANG)
    refusal: str | None = None
    block: str = "mlp"
    activation: str | None = None
    gated: bool = True
    method: str | None = None
    limited: str | None = None


_OWN_KERNEL = "the engine runs its experts past the MoE layer, so the flag would do nothing"

_TYPES = {
    """cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots3_note ernie4_5_moe ernie4_5_moe_vl
    ernie4_5_vl_moe exaone_moe flint glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa
    hunyuan_v1_moe hy_v3 hy_v4 kimi_k2 laguna longcat_flash mellum mimo_v2 mimo_v2_flash olmoe
    param2moe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_exp
    sarvam_mla sarvam_moe zaya bailing_moe""": Family(),
    """granitemoe granitemoe_swa granitemoehybrid granitemoeshared kimi_linear minimax_m2
    minimax_m3 minimax_m3_vl mixtral phimoe""": Family(block="block_sparse_moe"),
    "lfm2_moe llama4": Family(block="feed_forward"),
    "deepseek_v4 deepseek_v41": Family(block="ffn"),
    "gemma4": Family(block="", activation="gelu_tanh"),
    "gpt_oss": Family(activation="swigluoai", method="mxfp4"),
    "nemotron_h": Family(block="mixer", gated=False),
    "step3p5": Family(block="moe", limited="swiglustep"),
    "bailing_hybrid": Family(limited="swiglustep"),
    "aria axk1 flex_olmo kolibri1": Family((VLLM,)),
    "afmoe deepseek": Family((VLLM,), _OWN_KERNEL),
    "beam": Family((VLLM,), "the engine runs some batches on a kernel of the model's own"),
    "dbrx": Family((), "neither engine builds it on its MoE layer", "ffn"),
    "inkling2 inkling2_loop": Family((), _OWN_KERNEL),
    "muse_spark": Family((), "it has a norm after each expert"),
    "ergo": Family((), "it needs each expert's output apart", activation="relu2", gated=False),
}
FAMILIES = {name: family for names, family in _TYPES.items() for name in names.split()}


def find(model_type: str) -> Family | None:
    """A multimodal model's language part is named like the whole, with a suffix."""
    return FAMILIES.get(model_type.removesuffix("_text"))
