"""The settings, the providers that can run here, and whether a layer does."""

import os

import torch

import metashuffle_kernels as ms
from metashuffle_kernels import providers, settings
from metashuffle_kernels.problem import Parameters, Spec, describe
from metashuffle_plugin.bench import operands, reference
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.layer_suite import BF16_TOLERANCE
from metashuffle_plugin.doctor.finding import Finding
from metashuffle_plugin.plain_text import one_line

# A small layer that every provider serves.
_CASE = Case("doctor", "bf16", 2, 1, 1024, 1024)
_TOKENS = 4


def examine() -> list[Finding]:
    if (variables := _settings()).status != "ok":
        return [variables]
    gpu = torch.cuda.is_available()
    source = operands.Source(torch.device("cuda", 0) if gpu else torch.device("cpu"))
    try:
        weights = source.weights(_CASE)
    except RuntimeError as error:
        fix = "free the GPU, or pick another in CUDA_VISIBLE_DEVICES"
        return [variables, Finding("layer", "problem", one_line(error), fix)]
    able = [_provider(name, weights) for name in settings.PROVIDERS]
    return [variables, *able, _run(source, weights)]


def _settings() -> Finding:
    try:
        values = {"PROVIDER": settings.forced_provider(), "FALLBACK": settings.fallback_to_engine()}
    except ValueError as error:
        return Finding("settings", "problem", str(error), "correct the variable, or unset it")
    names = [f"METASHUFFLE_{name}" for name, value in values.items() if value]
    detail = ", ".join(f"{name}={os.environ[name]}" for name in names)
    return Finding("settings", "ok", detail or "the defaults")


def _provider(name: str, weights: ms.ExpertWeights) -> Finding:
    title = f"provider {name}"
    if name != "torch" and not weights.w2.is_cuda:
        return Finding(title, "absent", "it needs a GPU")
    spec = Spec(reference.routing(_CASE), torch.bfloat16, provider=name)
    try:
        return Finding(
            title, "ok", providers.candidates(describe(spec, Parameters(weights)))[0].summary
        )
    except ValueError as error:
        cause, _, fix = str(error).partition(": ")[2].partition("; ")
        return Finding(title, "absent", cause, fix or None)


def _run(source: operands.Source, weights: ms.ExpertWeights) -> Finding:
    """Compiling for real shows what no version does, such as a missing C compiler."""
    x = source.normal(_TOKENS, _CASE.hidden).bfloat16()
    logits = source.logits(1, _TOKENS, _CASE.experts, _CASE.top_k, 0.0)
    try:
        layer = ms.MoELayer(weights, reference.routing(_CASE), max_tokens=_TOKENS)
        expected = reference.layer_output(_CASE, weights, x, logits)[0]
        error = reference.row_error(layer(x, logits[0]), expected)
    except Exception as failure:
        fix = "install a C compiler and Python's headers, and make TRITON_CACHE_DIR writable"
        if settings.forced_provider():
            fix = "unset METASHUFFLE_PROVIDER"
        return Finding("layer", "problem", one_line(failure), fix)
    detail = f"a small one ran on provider {layer.provider}, {error:.1%} off float32"
    if error < BF16_TOLERANCE:
        return Finding("layer", "ok", detail)
    return Finding("layer", "problem", detail, "report this, with this command's --json")
