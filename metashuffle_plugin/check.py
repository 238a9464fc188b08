"""`metashuffle check`: whether a model is served, and on a GPU how exactly and how fast."""

from dataclasses import dataclass, field
from functools import partial

import torch

from metashuffle_kernels import settings, support
from metashuffle_plugin.bench import peers, quantization, selection
from metashuffle_plugin.bench.model_config import ModelExperts
from metashuffle_plugin.bench.results import Results
from metashuffle_plugin.bench.runner import Runner
from metashuffle_plugin.input_error import InputError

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


def refusal(model: ModelExperts, device: torch.device) -> str | None:
    """Asks for more of the layer at each step, to tell which part is refused and name its fix."""
    # The engines run a float32 checkpoint in 16 bits.
    dtype = torch.float16 if model.dtype == "float16" else torch.bfloat16
    ask = partial(
        support.refusal,
        experts=model.experts,
        top_k=model.top_k,
        hidden=model.hidden,
        width=model.local_width,
        dtype=dtype,
        weight_dtype=dtype,
        device=device,
    )
    if reason := ask():
        return reason
    if (scheme := model.quantization) is not None:
        ask = partial(ask, weight_dtype=getattr(torch, scheme.dtype))
        if reason := ask():
            return f"its weights are {scheme.description} ({reason}); {quantization.FIX}"
        ask = partial(ask, block_shape=scheme.block)
        if reason := ask():
            if model.local_width < model.width:
                return f"this TP cuts its FP8 blocks too fine ({reason}); lower --tp or raise --ep"
            return f"its FP8 blocks do not fit ({reason}); {quantization.FIX} with 128 × 128 ones"
    if reason := ask(activation=model.activation):
        return f"{reason}; leave this model to the engine's own backend"
    return None


def measure(model: ModelExperts, tokens: list[int], cpu: bool) -> Verdict:
    """Run a layer of the model's shape on random weights, beside vLLM's if that is installed."""
    absence = peers.PEERS[_PEER].absence(torch.device("cpu" if cpu else "cuda"))
    try:
        case, notes = selection.stand_in(model)
        notes += [f"{_PEER} is absent: {absence}."] if absence else []
        results = Runner(cpu, None).layers([case], tokens, notes, [] if absence else [_PEER])
    except InputError as error:
        notes = [_layer(model), f"Nothing ran: {error}."]
        return Verdict(True, "Served on this GPU.", model, None, notes)
    provider = results.cases[0].provider
    if results.our_failures():
        summary = "Not served: our layer failed or was wrong here; run metashuffle doctor."
        return Verdict(False, summary, model, provider, [_layer(model)], results)
    summary = f"Served here, by provider {provider}."
    return Verdict(True, summary, model, provider, [_layer(model)], results)


def _layer(model: ModelExperts) -> str:
    weights = model.dtype
    if (scheme := model.quantization) is not None:
        weights = scheme.description + (" of {} × {}".format(*scheme.block) if scheme.block else "")
    return (
        f"{model.model_type}: top-{model.top_k} of {model.experts} experts, {model.activation}, "
        f"{weights}. On each GPU: E={model.local_experts}, D={model.hidden}, F={model.local_width}."
    )
