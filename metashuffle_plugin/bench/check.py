"""`metashuffle check`: whether a model is served, and on a GPU how exactly and how fast."""

from dataclasses import dataclass, field

import torch

from metashuffle_kernels import settings
from metashuffle_plugin.bench import cases, peers
from metashuffle_plugin.bench.results import Results
from metashuffle_plugin.bench.runner import Runner
from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.models.config import ModelExperts
from metashuffle_plugin.models.verdict import refusal

_TOKENS = [1, 8, 128, 2048]
_PEER = "vllm-triton"


@dataclass
class Verdict:
    """`provider` is the one that ran, or without a GPU the one that would run on Hopper."""

    served: bool
    summary: str
    layer: ModelExperts
    provider: str | None = None
    notes: list[str] = field(default_factory=list)
    results: Results | None = None


def check(model: ModelExperts) -> Verdict:
    gpu = torch.cuda.is_available()
    try:
        forced = settings.forced_provider()
    except ValueError as error:
        raise InputError(str(error)) from None
    if forced not in (None, "torch") and not gpu:
        raise InputError(f"only a GPU can tell what {forced} serves; unset METASHUFFLE_PROVIDER")
    if reason := refusal(model, torch.device("cuda", 0) if gpu else torch.device("cpu")):
        return Verdict(False, f"Not served: {reason}.", model)
    if gpu:
        return measure(model, _TOKENS, cpu=False)
    provider = forced or "triton"
    summary = f"Would be served on a Hopper GPU, by provider {provider}."
    return Verdict(True, summary, model, provider, [_layer(model), "Nothing ran: there is no GPU."])


def measure(model: ModelExperts, tokens: list[int], cpu: bool) -> Verdict:
    """Run a layer of the model's shape on random weights, beside vLLM's if that is installed."""
    absence = peers.PEERS[_PEER].absence(torch.device("cpu" if cpu else "cuda"))
    try:
        case, notes = cases.stand_in(model)
        notes += [f"{_PEER} is absent: {absence}."] if absence else []
        results = Runner(cpu).layers([case], tokens, notes, [] if absence else [_PEER])
    except InputError as error:
        notes = [_layer(model), f"Nothing ran: {error}."]
        return Verdict(True, "Served on this GPU.", model, None, notes)
    provider, served = results.cases[0].provider, not results.our_failures()
    summary = f"Served here, by provider {provider}."
    if not served:
        summary = "Not served: our layer failed or was wrong here; run metashuffle doctor."
    return Verdict(served, summary, model, provider, [_layer(model)], results)


def _layer(model: ModelExperts) -> str:
    weights = model.dtype
    if (scheme := model.quantization) is not None:
        weights = scheme.description + (" of {} × {}".format(*scheme.block) if scheme.block else "")
    return (
        f"{model.model_type}: top-{model.top_k} of {model.experts} experts, {model.activation}, "
        f"{weights}. On each GPU: E={model.local_experts}, D={model.hidden}, F={model.local_width}."
    )
