"""Redirect the oracles that pick vLLM's MoE kernels, and check that they look as expected."""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from metashuffle_plugin.hosts.engines import NAME, VLLM

_MOE = "vllm.model_executor.layers.fused_moe"
# What `redirect` replaces or calls, and its leading parameters.
_PARAMETERS = {
    "unquantized_fused_moe_method.select_unquantized_moe_backend": ("moe_config",),
    "oracle.fp8.Fp8MoEKernelOracle.select_oot_backend": ("self",),
    "oracle.fp8.Fp8MoEKernelOracle.get_oot_backends": (),
    "oracle.base.MoEKernelOracle.maybe_skip_for_requantization_source": (),
    "oracle.base.MoEKernelOracle.return_or_raise": ("self", "backend"),
}


def changed_internal() -> str | None:
    """Why the oracles of this vLLM cannot be redirected, or None if they can."""
    for name, expected in _PARAMETERS.items():
        try:
            found = tuple(inspect.signature(pkgutil.resolve_name(f"{_MOE}.{name}")).parameters)
        except (ImportError, AttributeError):
            return f"this build of vLLM has no {_MOE}.{name}; {VLLM.install_fix}"
        if found[: len(expected)] != expected:
            return f"this build of vLLM has changed {_MOE}.{name}; {VLLM.install_fix}"
    return None


@contextlib.contextmanager
def redirect(experts: type, admit: Callable[[Any, Any], None]) -> Iterator[None]:
    """Have vLLM's unquantized and FP8 oracles answer with `experts`, for one layer.

    `admit` first gets the layer's weight and activation `QuantKey`, and raises to refuse it.
    """
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized

    def answer(oracle: Any, backend: Any) -> Any:
        admit(oracle.weight_key, oracle.activation_key)
        return oracle.return_or_raise(backend, kernel_classes=[experts], backend_name=NAME)

    def select_unquantized(moe_config: Any) -> Any:
        oracle = unquantized.UnquantizedMoEKernelOracle(moe_config)
        # TRITON keeps the checkpoint's weight layout. With OOT, vLLM would build no kernel.
        return oracle.maybe_skip_for_requantization_source() or answer(
            oracle, unquantized.UnquantizedMoeBackend.TRITON
        )

    def select_fp8(oracle: Any) -> Any:
        return answer(oracle, fp8.Fp8MoeBackend.OOT)

    with (
        patch.object(method, "select_unquantized_moe_backend", select_unquantized),
        patch.object(fp8.Fp8MoEKernelOracle, "select_oot_backend", select_fp8),
        # vLLM asks these beforehand which FP8 block sizes they take.
        patch.object(fp8.Fp8MoEKernelOracle, "get_oot_backends", lambda *_: {NAME: experts}),
    ):
        yield
