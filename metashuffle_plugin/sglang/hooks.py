"""Every point at which we attach to SGLang. Each passes straight through unless we are selected.

SGLang's own extension point, `register_moe_runner_core`, is never reached by the unquantized and
FP8 methods, which pick their runner from a fixed list. So SGLang is told to build its `triton`
runner, and we take over each layer as it is built. The `ServerArgs` record keeps the name that the
user gave, and carries it to every worker.
"""

import functools
from collections.abc import Callable
from typing import Any

from metashuffle_plugin.hosts.engines import NAME, SGLANG
from metashuffle_plugin.hosts.guard import guard
from metashuffle_plugin.sglang.selection import (
    TARGET,
    named_for_target,
    selected,
    selected_for_next_layer,
    selections,
    serves_draft,
)

# Either of the first two guards alone puts every layer on our experts, or refuses it.
_guard = functools.partial(guard, SGLANG)
# SGLang's module and method, and the function of our `lora` that runs around it.
_LORA_HOOKS = (
    ("lora_manager", "LoRAManager.init_lora_modules", "wrap_modules"),
    ("lora_manager", "LoRAManager.validate_new_adapter", "check_config"),
    ("lora_manager", "LoRAManager.load_lora_weights", "check_weights"),
    ("lora_manager", "LoRAManager.load_lora_weights_from_tensors", "check_weights"),
    ("lora", "LoRAAdapter._process_weight", "check_tensor"),
    ("mem_pool", "LoRAMemoryPool.init_buffers", "allocate"),
)
# The same for our `lora_rows`.
_LORA_ROW_HOOKS = (
    ("lora.lora_manager", "LoRAManager.init_lora_modules", "check"),
    ("batch_overlap.two_batch_overlap", "TboDPAttentionPreparer.prepare_all_gather", "keep_whole"),
)


@functools.cache
def register() -> None:
    """Make `metashuffle` a valid `moe_runner_backend`. Safe to call again."""
    from sglang.srt.arg_groups.choices import add_moe_runner_backend_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    # The first step of resolving the arguments, and the first that acts on the checkpoint's format.
    register_resolution_hook("validate_removed_options")(_check_options_first)
    register_resolution_hook("handle_model_specific_adjustments")(_check_model)
    register_resolution_hook("handle_speculative_decoding")(_check_draft_after)
    _guard("sglang.srt.layers.moe.fused_moe_triton.layer", "FusedMoE.__init__", _build_layers)
    _guard("sglang.srt.model_executor.model_runner", "ModelRunner.load_model", _finish_models)
    fp8 = "sglang.srt.layers.quantization.fp8"
    _guard(fp8, "Fp8MoEMethod._tp_weight_block_sizes", _refine_blocks_alike)
    for module, path, hook in _LORA_HOOKS:
        _guard(f"sglang.srt.lora.{module}", path, functools.partial(_beside_lora, hook))
    for module, path, hook in _LORA_ROW_HOOKS:
        _guard(f"sglang.srt.{module}", path, functools.partial(_beside_lora_rows, hook))
    add_moe_runner_backend_choices([NAME])


def _check_options_first(server_args: Any, step: Callable[[Any], None]) -> None:
    if selections(server_args):
        from metashuffle_plugin.sglang import arguments

        arguments.accept(server_args)
    step(server_args)


def _check_model(server_args: Any, step: Callable[[Any], None]) -> None:
    if TARGET in selections(server_args):
        from metashuffle_plugin.sglang import arguments

        arguments.check_model(server_args, step)
    else:
        step(server_args)


def _check_draft_after(server_args: Any, step: Callable[[Any], None]) -> None:
    step(server_args)
    if serves_draft(server_args):
        from metashuffle_plugin.sglang import arguments

        arguments.check_draft(server_args)


def _build_layers(initialize: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    if selected_for_next_layer():
        from metashuffle_plugin.sglang.building import build

        build(initialize, layer, *args, **kwargs)
    else:
        initialize(layer, *args, **kwargs)


def _refine_blocks_alike(block_sizes: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Where a shard splits FP8 scale blocks, SGLang refines w13's rows and w2's columns.

    We take one block shape for both. SGLang's loader repeats the scales to fill any finer grid.
    """
    up, down = block_sizes(method, *args, **kwargs)
    if down is not None and selected(draft=getattr(kwargs.get("layer"), "is_draft", False)):
        up = down = [up[0], down[1]]
    return up, down


def _beside_lora(hook: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    if not selected(draft=False):  # A draft runs without adapters.
        return original(*args, **kwargs)
    from metashuffle_plugin.sglang import lora

    return getattr(lora, hook)(original, *args, **kwargs)


def _beside_lora_rows(hook: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    if not named_for_target():
        return original(*args, **kwargs)
    from metashuffle_plugin.sglang import lora_rows

    return getattr(lora_rows, hook)(original, *args, **kwargs)


def _finish_models(load_model: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
    result = load_model(runner, *args, **kwargs)
    draft = getattr(runner, "is_draft_worker", False)
    if selected(draft=draft):
        from metashuffle_plugin.sglang.construction import finish

        finish(runner.model, draft=draft)
    return result
