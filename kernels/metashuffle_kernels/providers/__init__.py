"""The choice of a provider: made once for each shape of layer, and logged with its reason."""

import logging
import time
from collections.abc import Hashable

import torch

from metashuffle_kernels import settings
from metashuffle_kernels.checks import check_choice
from metashuffle_kernels.problem import Batch, Problem
from metashuffle_kernels.providers.base import Provider, example_batch, layout_of, usual_kind
from metashuffle_kernels.providers.pytorch import TorchProvider
from metashuffle_kernels.weights import ExpertWeights

_log = logging.getLogger("metashuffle_kernels")
_prepared: dict[Hashable, Provider] = {}


def candidates(problem: Problem, requested: str | None) -> list[type[Provider]]:
    """The providers that can serve the problem, best first. Raises ValueError if none can."""
    name = requested if requested is not None else settings.forced_provider()
    if name is not None:
        check_choice("provider", name, settings.PROVIDERS)
    if name == "torch" or (name is None and problem.device.type == "cpu"):
        return [TorchProvider]

    # Importing the kernels fixes whether they are interpreted, so it waits until they are needed.
    from metashuffle_kernels.providers.fbgemm import FbgemmProvider
    from metashuffle_kernels.providers.triton import HopperProvider, PortableProvider

    orders: dict[str | None, list[type[Provider]]] = {
        None: [HopperProvider, FbgemmProvider, PortableProvider],
        "triton": [HopperProvider, PortableProvider],
        "triton-portable": [PortableProvider],
        "fbgemm": [FbgemmProvider],
    }
    if able := [kind for kind in orders[name] if kind.refusal(problem) is None]:
        return able
    reason = orders[name][-1].refusal(problem)
    raise ValueError(f"provider {name or 'triton'!r} cannot serve this layer: {reason}")


def prepare(
    problem: Problem,
    weights: ExpertWeights,
    router_dtype: torch.dtype,
    max_tokens: int,
    requested: str | None,
    expert_map: torch.Tensor | None = None,
    correction_bias: torch.Tensor | None = None,
) -> Provider:
    """The best provider that builds, warmed up. Layers that differ only in values share it."""
    requested = requested if requested is not None else settings.forced_provider()
    key = (problem, max_tokens, requested, layout_of(weights, expert_map, correction_bias))
    if key not in _prepared or usual_kind(router_dtype) not in _prepared[key].warm:
        example = example_batch(problem, router_dtype)
        example = example._replace(expert_map=expert_map, correction_bias=correction_bias)
        if key in _prepared:
            _prepared[key].warm_up(weights, example)
        else:
            _prepared[key] = _first_that_builds(problem, weights, example, max_tokens, requested)
    return _prepared[key]


def _first_that_builds(
    problem: Problem, weights: ExpertWeights, example: Batch, max_tokens: int, requested: str | None
) -> Provider:
    *preferred, last = candidates(problem, requested)
    started = time.perf_counter()
    for kind in (*preferred, last):
        provider = kind(problem, max_tokens)
        try:
            provider.warm_up(weights, example)
            break
        except Exception as error:
            if kind is last or isinstance(error, torch.OutOfMemoryError):
                raise
            message = "MetaShuffle: %s failed to build, so the next provider takes over: %r"
            _log.warning(message, kind.summary, error)
    _log.info(
        "MetaShuffle: provider %s (%s; %s) serves E=%d K=%d D=%d F=%d %s, ready in %.1f s",
        *(provider.name, provider.summary, "requested" if requested else "the best here"),
        *(problem.experts, problem.routing.top_k, problem.hidden, problem.width),
        *(problem.weight_dtype, time.perf_counter() - started),
    )
    return provider
