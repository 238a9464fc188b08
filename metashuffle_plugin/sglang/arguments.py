"""What the server's arguments decide, before any process is started or any weight is loaded."""

from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.arg_groups.lora_hook import _targets_routed_experts
from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.model_config import ModelConfig

from metashuffle_kernels import settings
from metashuffle_kernels.limits import MAX_LORA_RANK
from metashuffle_plugin.hosts.engines import NAME, SGLANG
from metashuffle_plugin.hosts.fallback import refuse_or_fall_back
from metashuffle_plugin.sglang import formats
from metashuffle_plugin.sglang.selection import DECLINED, DRAFT, TARGET, selections

# The speculative algorithms whose draft can be given another runner than the target's.
_OWN_RUNNER = ("EAGLE", "EAGLE3", "FROZEN_KV_MTP", "STANDALONE")

# Models that build SGLang's MoE layer and, for some batches, pass its weights to another kernel.
BYPASSING_MODELS = ("beam", "inkling")

# Options under which SGLang runs experts past its MoE layer, or moves their weights between calls.
_UNSUPPORTED = {
    "enable_nvidia_megakernel": "a megakernel",
    "enable_paged_experts": "paging of experts",
    "kt_weight_path": "KTransformers",
    "cpu_offload_gb": "weight offloading",
    "elastic_ep_backend": "elastic expert parallelism",
    "enable_waterfill": "balancing the shared expert over ranks",
}

# The LoRA backends that give each token's slot, as `moe_lora_info`.
_LORA_BACKENDS = ("csgmv", "triton", "torch_native")
_SPLIT = "SGLang maps only whole batches to their adapters"
_MOVED = "SGLang loads adapters only for experts in their first places"
# Options that keep adapters off the routed experts: the default of each, and the cause.
_NO_EXPERT_LORA = {
    "enable_two_batch_overlap": (False, _SPLIT),
    "moe_a2a_backend": ("none", "an all-to-all does not carry a token's adapter"),
    "enable_prefill_cp": (False, _SPLIT),
    "attn_cp_size": (1, _SPLIT),
    "moe_dp_size": (1, _SPLIT),
    "enable_eplb": (False, _MOVED),
    "ep_num_redundant_experts": (0, _MOVED),
    "init_expert_location": ("trivial", _MOVED),
}


def accept(server_args: Any) -> None:
    """Have SGLang build `triton` layers for us, unless the arguments rule us out."""
    settings.fallback_to_engine()  # A bad value raises now, whether it is needed or not.
    settings.forced_provider()
    reason = SGLANG.refusal(sglang.__version__) or refusal(server_args)
    if reason := reason or _lora_refusal(server_args):
        _decline(server_args, reason)
    else:
        _resolve_to(server_args, "triton")


def check_model(server_args: Any, adjust_to_model: Callable[[Any], None]) -> None:
    """Other formats need a runner that SGLang picks only under `auto`, so they are judged here."""
    model, options = model_config_of(server_args), resolved_view(server_args)
    if reason := _model_refusal(model, options):
        _decline(server_args, reason)
        adjust_to_model(server_args)
        return
    if _has_lora(options):  # Among the routed experts, the shared one would miss its adapters.
        declare_resolution(server_args, NAME, disable_shared_experts_fusion=True)
    if model.quantization == "modelopt_mixed":  # Models insist on Marlin for weight-only NVFP4.
        declare_resolution(server_args, NAME, **{TARGET: "marlin"})
        adjust_to_model(server_args)
        declare_resolution(server_args, NAME, **{TARGET: "triton"})
    else:
        adjust_to_model(server_args)


def _model_refusal(model: ModelConfig, options: Any) -> str | None:
    if (architecture := model.hf_config.architectures[0]).lower().startswith(BYPASSING_MODELS):
        return f"{architecture} can run its experts on a kernel of its own"
    if (name := model.quantization) not in formats.QUANTIZATIONS:
        return f"its weights are in the format {name}, and not in one of ours ({formats.NAMES})"
    if options.moe_a2a_backend == "deepep" and (
        reason := formats.deepep_refusal(model.hf_text_config.model_type)
    ):
        return f"{reason}; {formats.NO_ALL_TO_ALL}"
    return None


def _has_lora(options: Any) -> bool:
    return bool(options.lora_paths if options.enable_lora is None else options.enable_lora)


def _lora_refusal(options: Any) -> str | None:
    if not _has_lora(options):
        return None
    if options.enforce_shared_experts_fusion:
        return "LoRA cannot reach a fused shared expert; drop --enforce-shared-experts-fusion"
    # Once such an adapter comes, it is too late to fall back.
    reason = expert_lora_refusal(options, options.lora_backend, options.max_lora_rank or 1)
    if reason and settings.fallback_to_engine() and _targets_routed_experts(options):
        return f"its LoRA targets allow routed experts, and {reason}"
    return None


def expert_lora_refusal(options: Any, backend: str, rank: int) -> str | None:
    """Why adapters may not change the routed experts under these arguments, or None."""
    for option, (default, cause) in _NO_EXPERT_LORA.items():
        if getattr(options, option) not in (default, None):
            flag = option.replace("_", "-")
            return f"{cause}; drop --{flag}, or merge the adapter into the checkpoint"
    if options.enable_decoder_swa_bounded_replay:  # DeepSeek V4.1 has it on by default.
        return f"{_SPLIT}; pass --no-enable-decoder-swa-bounded-replay"
    if backend not in _LORA_BACKENDS:
        return f"we take no slots from the LoRA backend {backend}; pass --lora-backend csgmv"
    if rank > MAX_LORA_RANK:
        return (
            f"we take ranks up to {MAX_LORA_RANK}, not {rank}; lower --max-lora-rank, or restart "
            "with --moe-runner-backend auto"
        )
    return None


def check_draft(server_args: Any) -> None:
    """A speculative draft has an all-to-all backend and a format of its own."""
    options = resolved_view(server_args)
    backend = options.speculative_moe_a2a_backend
    if backend not in (None, "none", options.moe_a2a_backend):
        reason = (
            f"an all-to-all backend of its own, {backend}, is not supported; drop "
            "--speculative-moe-a2a-backend, or pass --speculative-moe-runner-backend auto"
        )
        refuse_or_fall_back("the draft model", reason, engine="SGLang")
        setattr(server_args, DECLINED, (DRAFT,))
    elif _draft_quantization(server_args) in formats.QUANTIZATIONS:
        return
    # A draft in another format may well be dense. If not, its layers are refused one by one.
    declare_resolution(server_args, NAME, **{DRAFT: "auto"})


def _draft_quantization(server_args: Any) -> str | None:
    options = resolved_view(server_args)
    if options.speculative_algorithm not in _OWN_RUNNER or not options.speculative_draft_model_path:
        return None
    return ModelConfig.from_server_args(
        server_args,
        model_path=options.speculative_draft_model_path,
        model_revision=options.speculative_draft_model_revision,
        is_draft_model=True,
    ).quantization


def refusal(options: Any) -> str | None:
    """Why we cannot serve under these server arguments, raw or resolved, or None if we can."""
    if options.moe_a2a_backend not in (None, *formats.ALL_TO_ALL):
        return (
            f"the all-to-all backend {options.moe_a2a_backend} is not supported; "
            f"use deepep, or {formats.NO_ALL_TO_ALL}"
        )
    for option, feature in _UNSUPPORTED.items():
        if getattr(options, option):
            return f"{feature} is not supported; drop --{option.replace('_', '-')}"
    if options.offload_group_size > 0:
        return "weight offloading is not supported; drop --offload-group-size"
    if options.dwdp_size > 1:
        return "prefetching other ranks' experts is not supported; drop --dwdp-size"
    return None


def _decline(server_args: Any, reason: str) -> None:
    refuse_or_fall_back("this model", reason, engine="SGLang")
    _resolve_to(server_args, "auto")
    setattr(server_args, DECLINED, (TARGET, DRAFT))


def _resolve_to(server_args: Any, runner: str) -> None:
    fields: dict[str, object] = dict.fromkeys(selections(server_args), runner)
    if TARGET in fields:
        fields["_moe_runner_backend_explicitly_set"] = runner != "auto"
    declare_resolution(server_args, NAME, **fields)
