"""Every replacement of a vLLM internal, beside the check that it still looks as expected.

vLLM's own extension point, `Platform.get_moe_backends`, reaches FP8 layers only and would put us
first under `--moe-backend auto`. So `register` guards four functions instead. A guard passes
straight through unless the backend's name is ours. vLLM's kernel oracles are redirected only
while one of our layers is being built.
"""

import contextlib
import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

from metashuffle_plugin.guard import NAME, guard

SUPPORTED_SERIES = "0.35"

_MOE = "vllm.model_executor.layers.fused_moe"
_INSTALL_FIX = f"install vllm=={SUPPORTED_SERIES}.*, or a MetaShuffle release made for your vLLM"

# What `redirect_oracles` replaces or calls: module, attribute, and its leading parameters.
_EXPECTED = (
    (f"{_MOE}.unquantized_fused_moe_method", "select_unquantized_moe_backend", ("moe_config",)),
    (f"{_MOE}.oracle.fp8", "Fp8MoEKernelOracle.select_oot_backend", ("self",)),
    (f"{_MOE}.oracle.fp8", "Fp8MoEKernelOracle.get_oot_backends", ()),
    (f"{_MOE}.oracle.base", "MoEKernelOracle.maybe_skip_for_requantization_source", ()),
    (f"{_MOE}.oracle.base", "MoEKernelOracle.return_or_raise", ("self", "backend")),
)

# Where a guard cannot be installed, vLLM rejects our name by itself.
_guard = functools.partial(guard, engine="vLLM", fix=_INSTALL_FIX)


@functools.cache
def register() -> None:
    """Make `metashuffle` a valid `moe_backend`. Never raises, and is safe to call again."""
    _guard("vllm.config.kernel", "validate_moe_backend", _accept_our_name)
    _guard("vllm.config.speculative", "validate_moe_backend", _accept_our_name)
    _guard("vllm.config.kernel", "KernelConfig.set_platform_defaults", _check_version_first)
    _guard(f"{_MOE}.routed_experts", "RoutedExperts.__init__", _build_our_layers)
    _guard(f"{_MOE}.runner.moe_runner", "MoERunner.__init__", _offer_to_route)


def _accept_our_name(validate: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return None if args == (NAME,) else validate(*args, **kwargs)

    return guarded


def _check_version_first(set_defaults: Callable[..., Any]) -> Callable[..., Any]:
    """Runs when the engine's configuration is built, long before any weight is loaded."""

    def guarded(kernel_config: Any, *args: Any, **kwargs: Any) -> Any:
        draft_config = getattr(args[0], "speculative_config", None) if args else None
        configs = (kernel_config, draft_config)
        if ours := [config for config in configs if getattr(config, "moe_backend", None) == NAME]:
            import vllm

            from metashuffle_kernels import settings
            from metashuffle_plugin.fallback import refuse_or_fall_back

            _log_through_vllm()
            settings.fallback_to_engine()  # A bad value raises now, whether it is needed or not.
            if not f"{vllm.__version__}.".startswith(f"{SUPPORTED_SERIES}."):
                reason = f"vLLM {vllm.__version__} is not supported; {_INSTALL_FIX}"
                refuse_or_fall_back("this model", reason, engine="vLLM")
                for config in ours:
                    config.moe_backend = "auto"
        return set_defaults(kernel_config, *args, **kwargs)

    return guarded


def _build_our_layers(initialize: Callable[..., None]) -> Callable[..., None]:
    """Every MoE layer passes here, also those whose quantisation never reads the backend's name."""

    def guarded(layer: Any, *args: Any, **kwargs: Any) -> None:
        config = args[2] if len(args) > 2 else kwargs.get("moe_config")
        if getattr(config, "moe_backend", None) != NAME:
            return initialize(layer, *args, **kwargs)

        from metashuffle_plugin.vllm.construction import build_layer

        _log_through_vllm()
        name = args[0] if args else kwargs["layer_name"]
        return build_layer(layer, name, config, lambda: initialize(layer, *args, **kwargs))

    return guarded


def _offer_to_route(initialize: Callable[..., None]) -> Callable[..., None]:
    """The runner is the first to see both a layer and its router."""

    def guarded(runner: Any, *args: Any, **kwargs: Any) -> None:
        initialize(runner, *args, **kwargs)
        if getattr(getattr(runner, "moe_config", None), "moe_backend", None) == NAME:
            from metashuffle_plugin.vllm.construction import take_over_routing

            take_over_routing(runner.routed_experts, runner.router)

    return guarded


def _log_through_vllm() -> None:
    """Give our messages vLLM's level, format and handlers. It configures no logger but its own."""
    for name in ("metashuffle_kernels", "metashuffle_plugin"):
        ours = logging.getLogger(name)
        ours.parent = logging.getLogger("vllm")
        ours.setLevel(ours.level)  # Drops the cached effective level.


def changed_internal() -> str | None:
    """Why the oracles of this vLLM cannot be redirected, or None if they can."""
    for module_name, path, expected in _EXPECTED:
        try:
            target: Any = importlib.import_module(module_name)
            found = tuple(
                inspect.signature(functools.reduce(getattr, path.split("."), target)).parameters
            )
        except (ImportError, AttributeError):
            return f"this build of vLLM has no {module_name}.{path}; {_INSTALL_FIX}"
        if found[: len(expected)] != expected:
            return f"this build of vLLM has changed {module_name}.{path}; {_INSTALL_FIX}"
    return None


@contextlib.contextmanager
def redirect_oracles(choose: Callable[[Any, Any], type], schemes: type) -> Iterator[None]:
    """Have vLLM's unquantized and FP8 oracles answer with our experts, for one layer.

    Args:
        choose: gives the experts class for a weight and an activation `QuantKey`, or raises.
        schemes: the experts class that vLLM may ask beforehand which FP8 block sizes we take.
    """
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized

    def answer(oracle: Any, backend: Any) -> Any:
        experts = choose(oracle.weight_key, oracle.activation_key)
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
        _replaced(method, "select_unquantized_moe_backend", select_unquantized),
        _replaced(fp8.Fp8MoEKernelOracle, "select_oot_backend", select_fp8),
        _replaced(
            fp8.Fp8MoEKernelOracle, "get_oot_backends", staticmethod(lambda: {NAME: schemes})
        ),
    ):
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)  # It was inherited.
        else:
            setattr(owner, name, own)
