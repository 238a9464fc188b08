"""Every point at which we attach to vLLM.

vLLM's own extension point, `Platform.get_moe_backends`, reaches FP8 layers only and would put us
first under `--moe-backend auto`. So `register` guards a few functions instead. A guard passes
straight through unless the backend's name is ours. vLLM's kernel oracles are redirected only
while one of our layers is being built.
"""

import functools
import logging
from typing import Any

from metashuffle_plugin.hosts.engines import NAME, VLLM
from metashuffle_plugin.hosts.guard import guard

_MOE = "vllm.model_executor.layers.fused_moe"


@functools.cache
def register() -> None:
    """Make `metashuffle` a valid `moe_backend`. Never raises, and is safe to call again."""
    # Where a guard cannot be installed, vLLM rejects our name by itself.
    guard(VLLM, "vllm.config.kernel", "validate_moe_backend", _accept_our_name)
    guard(VLLM, "vllm.config.speculative", "validate_moe_backend", _accept_our_name)
    guard(VLLM, "vllm.config.kernel", "KernelConfig.set_platform_defaults", _check_version_first)
    guard(VLLM, f"{_MOE}.routed_experts", "RoutedExperts.__init__", _build_our_layers)
    guard(VLLM, f"{_MOE}.runner.moe_runner", "MoERunner.__init__", _choose_our_experts)
    loader = "vllm.model_executor.model_loader.utils"
    guard(VLLM, loader, "record_metadata_for_reloading", _report_bypasses)
    manager = "vllm.lora.model_manager"
    guard(VLLM, manager, "is_supported_lora_module", _keep_lora_off)
    guard(VLLM, manager, "LoRAModelManager._create_lora_modules", _after_wrapping)
    guard(VLLM, "vllm.lora.worker_manager", "WorkerLoRAManager._load_adapter", _check_adapter)


def _accept_our_name(validate: Any, *args: Any, **kwargs: Any) -> Any:
    return None if args == (NAME,) else validate(*args, **kwargs)


def _check_version_first(set_defaults: Any, kernel_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs when the engine's configuration is built, long before any weight is loaded."""
    draft_config = getattr(args[0], "speculative_config", None) if args else None
    configs: tuple[Any, ...] = (kernel_config, draft_config)
    if ours := [config for config in configs if getattr(config, "moe_backend", None) == NAME]:
        import vllm

        from metashuffle_kernels import settings
        from metashuffle_plugin.hosts.fallback import refuse_or_fall_back

        _log_through_vllm()
        settings.fallback_to_engine()  # A bad value raises now, whether it is needed or not.
        if reason := VLLM.refusal(vllm.__version__):
            refuse_or_fall_back("this model", reason, engine="vLLM")
            for config in ours:
                config.moe_backend = "auto"
    return set_defaults(kernel_config, *args, **kwargs)


def _build_our_layers(initialize: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Every MoE layer passes here, also those whose quantisation never reads the backend's name."""
    config = args[2] if len(args) > 2 else kwargs.get("moe_config")
    if getattr(config, "moe_backend", None) != NAME:
        return initialize(layer, *args, **kwargs)

    from metashuffle_plugin.vllm.construction import build_layer

    _log_through_vllm()
    name = args[0] if args else kwargs["layer_name"]
    quantized = (args[3] if len(args) > 3 else kwargs.get("quant_config")) is not None
    return build_layer(layer, name, config, quantized, lambda: initialize(layer, *args, **kwargs))


def _choose_our_experts(initialize: Any, runner: Any, *args: Any, **kwargs: Any) -> None:
    """The runner is the first to see both a layer and its router."""
    initialize(runner, *args, **kwargs)
    if _is_our_runner(runner):
        from metashuffle_plugin.vllm.construction import choose_experts

        choose_experts(runner.routed_experts, runner.router)


def _report_bypasses(record: Any, model: Any) -> Any:
    """Every loader calls this on the model that it has built, before any weight is read."""
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config is not None and config.kernel_config.moe_backend == NAME:
        from metashuffle_plugin.vllm import bypasses

        _log_through_vllm()
        bypasses.report(model)
    return record(model)


def _keep_lora_off(is_supported: Any, name: str, module: Any, *args: Any) -> Any:
    """vLLM then wraps the router and the shared experts, but not the layer that holds them."""
    if _is_our_runner(module) and module.routed_experts.metashuffle_lora_obstacle:
        return False
    return is_supported(name, module, *args)


def _after_wrapping(wrap: Any, manager: Any) -> None:
    wrap(manager)
    for wrapper in filter(_is_our_runner, manager.modules.values()):
        from metashuffle_plugin.vllm.lora_wrapping import after_wrapping

        after_wrapping(wrapper)
    runners = filter(_is_our_runner, manager.model.modules())
    if any(runner.moe_config.is_sequence_parallel for runner in runners):
        from metashuffle_plugin.vllm.lora import check_split_sequences

        check_split_sequences(manager.modules)


def _check_adapter(load: Any, manager: Any, request: Any) -> Any:
    """Every adapter is read here, before it takes the place of another."""
    modules = manager._adapter_manager.model.named_modules()
    if not (ours := {name: module for name, module in modules if _is_our_runner(module)}):
        return load(manager, request)

    from metashuffle_plugin.vllm.lora_loading import load_checked

    return load_checked(request, lambda: load(manager, request), manager._adapter_manager, ours)


def _is_our_runner(module: Any) -> bool:
    backend = getattr(getattr(module, "moe_config", None), "moe_backend", None)
    return backend == NAME and hasattr(module, "routed_experts")


def _log_through_vllm() -> None:
    """Give our messages vLLM's level, format and handlers. It configures no logger but its own."""
    for name in ("metashuffle_kernels", "metashuffle_plugin"):
        ours = logging.getLogger(name)
        ours.parent = logging.getLogger("vllm")
        ours.setLevel(ours.level)  # Drops the cached effective level.
