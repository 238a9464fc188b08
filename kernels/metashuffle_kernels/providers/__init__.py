"""The choice of a provider: made once for each shape of layer, and logged with its reason."""

import logging
import time
from functools import cache

import torch

from metashuffle_kernels import settings
from metashuffle_kernels.checks import check_choice
from metashuffle_kernels.problem import Call, Problem
from metashuffle_kernels.providers.base import Provider
from metashuffle_kernels.providers.pytorch import TorchProvider
from metashuffle_kernels.tuning.target import capability, target_of

_log = logging.getLogger("metashuffle_kernels")


def candidates(problem: Problem) -> list[type[Provider]]:
    """The providers that can serve the problem, best first. Raises ValueError if none can."""
    name = settings.forced_provider() if problem.spec.provider is None else problem.spec.provider
    if name is not None:
        check_choice("provider", name, settings.PROVIDERS)
    if problem.spec.force and name not in ("triton", "triton-portable"):
        raise ValueError("launch choices can be forced on provider 'triton' alone")
    on_hopper = name in (None, "triton") and target_of(problem.device).architecture
    if problem.spec.fp8_activations and not on_hopper:
        raise ValueError("fp8_activations needs provider 'triton' on a Hopper GPU; leave it out")
    if name == "torch" or (name is None and problem.device.type == "cpu"):
        return [TorchProvider]

    # Importing the kernels fixes whether they are interpreted, so it waits until they are needed.
    from metashuffle_kernels.providers.fbgemm import FbgemmProvider
    from metashuffle_kernels.providers.triton import PortableProvider, TunedProvider

    orders: dict[str | None, list[type[Provider]]] = {
        None: [TunedProvider, FbgemmProvider, PortableProvider],
        "triton": [TunedProvider, PortableProvider],
        "triton-portable": [PortableProvider],
        "fbgemm": [FbgemmProvider],
    }
    if able := [kind for kind in orders[name] if kind.refusal(problem) is None]:
        return able
    reason = orders[name][-1].refusal(problem)
    raise ValueError(f"provider {name or 'triton'!r} cannot serve this layer: {reason}")


def prepare(problem: Problem, example: Call) -> Provider:
    """The best provider that builds, warmed up for calls like `example`."""
    *preferred, last = candidates(problem)
    requested, started = problem.spec.provider, time.perf_counter()
    for kind in (*preferred, last):
        provider = kind(problem)
        try:
            provider.warm_up(example)
            break
        except Exception as error:
            if kind is last or problem.spec.force or isinstance(error, torch.OutOfMemoryError):
                raise
            message = "MetaShuffle: %s failed to build, so the next provider takes over: %r"
            _log.warning(message, kind.summary, error)
    _log.info(
        "MetaShuffle: provider %s (%s; %s) serves E=%d K=%d D=%d F=%d %s, ready in %.1f s",
        *(provider.name, provider.summary, "requested" if requested else "the best here"),
        *(problem.experts, problem.top_k, problem.hidden, problem.width),
        *(problem.format.stored, time.perf_counter() - started),
    )
    _warn_if_untuned(problem.device)
    return provider


@cache
def _warn_if_untuned(device: torch.device) -> None:
    if device.type == "cuda" and not target_of(device).architecture:
        _log.warning(
            "MetaShuffle was never tuned for the %s (compute capability %d.%d), and may be slower "
            "there than the engine's own kernels. To measure it: metashuffle check MODEL --tp N",
            torch.cuda.get_device_name(device),
            *capability(device),
        )
