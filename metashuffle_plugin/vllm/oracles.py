"""Redirect the oracles that pick vLLM's MoE kernels, and check that they look as expected."""

import contextlib
import inspect
import pkgutil
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from metashuffle_plugin.hosts.engines import NAME, VLLM
from metashuffle_plugin.vllm.formats import SOURCES, TABLE

_LAYERS = "vllm.model_executor.layers"
# What the replacements call, with its leading parameters.
_CALLED = {
    "fused_moe.oracle.base.MoEKernelOracle.maybe_skip_for_requantization_source": lambda: None,
    "fused_moe.oracle.base.MoEKernelOracle.return_or_raise": lambda self, backend: None,
    "fused_moe.oracle.base.make_moe_kernel": lambda moe_quant_config, moe_config, experts_cls: None,
}


def changed_internal(quantized: bool) -> str | None:
    """Why the oracles of this vLLM cannot be redirected, or None if they can."""
    try:
        for name, ours in (_CALLED | _replacements(None, None, quantized)).items():
            expected = inspect.getfullargspec(ours).args
            found = list(inspect.signature(pkgutil.resolve_name(f"{_LAYERS}.{name}")).parameters)
            if found[: len(expected)] != expected:
                return f"this build of vLLM has changed {_LAYERS}.{name}; {VLLM.install_fix}"
    except (ImportError, AttributeError) as error:
        return f"this build of vLLM lacks a part that we need ({error}); {VLLM.install_fix}"
    return None


@contextlib.contextmanager
def redirect(experts: type, admit: Callable[[Any, Any], None], quantized: bool) -> Iterator[None]:
    """Have the oracles of the formats that we serve answer with `experts`, for one layer.

    `admit` first gets the layer's weight and activation `QuantKey`, and raises to refuse it. The
    methods that we take over from get no kernel from theirs.
    """

    def answer(oracle: Any, backend: Any) -> Any:
        admit(oracle.weight_key, oracle.activation_key)
        return oracle.return_or_raise(backend, kernel_classes=[experts], backend_name=NAME)

    with contextlib.ExitStack() as patches:
        for name, ours in _replacements(experts, answer, quantized).items():
            patches.enter_context(patch(f"{_LAYERS}.{name}", ours))
        yield


def _replacements(experts: Any, answer: Any, quantized: bool) -> dict[str, Any]:
    loaders = [entry.loader for entry in TABLE.formats.values() if callable(entry.loader)]
    replacements = dict(ChainMap(*(loader(experts, answer) for loader in loaders)))
    if quantized:  # Otherwise vLLM has not imported these methods, and we need not.
        names = (f"quantization.{source.oracle}" for source in SOURCES.values() if source.oracle)
        replacements |= {name: _without_kernel(name) for name in names}
    return replacements


def _without_kernel(name: str) -> Callable[..., Any]:
    from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
    from vllm.model_executor.layers.quantization.online import requantization

    original = pkgutil.resolve_name(f"{_LAYERS}.{name}")

    def select(*args: Any, **options: Any) -> Any:
        if requantization.is_requantization_source():  # It will feed another format's method.
            return original(*args, **options)
        # compressed-tensors' method takes a scale for each channel only if it expects Marlin.
        by_channel = getattr(options.get("quant_config"), "strategy", None) == "channel"
        return WNA16MoEBackend.MARLIN if by_channel else None, None

    return select
