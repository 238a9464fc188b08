"""`metashuffle check`: whether a model is served, and on a GPU how exactly and how fast."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from metashuffle_kernels import settings
from metashuffle_plugin.bench import cases, peers
from metashuffle_plugin.bench.results import Results
from metashuffle_plugin.bench.runner import Runner
from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.models import config, ranks, verdict
from metashuffle_plugin.models.deployment import Deployment
from metashuffle_plugin.models.experts import ModelExperts
from metashuffle_plugin.models.unknown import DenseError, UnknownError

_TOKENS = [1, 8, 128, 2048]


@dataclass
class Verdict:
    """`provider` is the one that ran, or without a GPU the one that would run on Hopper."""

    served: bool
    summary: str
    layer: ModelExperts | None = None
    provider: str | None = None
    notes: list[str] = field(default_factory=list)
    results: Results | None = None
    engine: str | None = None
    blockers: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def check(path: Path, deployment: Deployment) -> Verdict:
    ranks.check_sizes(deployment.tp, deployment.ep)
    try:
        found = _judge(config.describe(path), deployment.resolved())
    except DenseError as error:
        found = _negative([str(error)], [])
    except UnknownError as error:
        found = _negative([], [str(error)])
    return replace(found, engine=deployment.engine.name.lower())


def measure(model: ModelExperts, tokens: list[int], cpu: bool) -> Verdict:
    """Run a layer of the model's shape on random weights, beside vLLM's if that is installed."""
    try:
        case, notes = cases.stand_in(model)
        peer = peers.vllms_kernels(case)
        absence = peers.PEERS[peer].absence(torch.device("cpu" if cpu else "cuda"))
        notes += [f"{peer} is absent: {absence}."] if absence else []
        results = Runner(cpu).layers([case], tokens, notes, [] if absence else [peer])
    except InputError as error:
        return Verdict(True, "Served on this GPU.", model, notes=[f"Nothing ran: {error}."])
    provider, served = results.cases[0].provider, not results.our_failures()
    summary = f"Served here, by provider {provider}."
    if not served:
        summary = "Not served: our layer failed or was wrong here; run metashuffle doctor."
    return Verdict(served, summary, model, provider, results=results)


def _judge(kinds: list[ModelExperts], deployment: Deployment) -> Verdict:
    engine, tp, ep, *_ = deployment
    gpu, provider = torch.cuda.is_available(), _provider()
    device = torch.device("cuda", 0) if gpu else torch.device("cpu")
    shares = [ranks.share(kind, engine, tp, ep) for kind in kinds]
    blockers, doubts = verdict.blockers(kinds, deployment, device), verdict.doubts(kinds[0], engine)
    if blockers or doubts:
        found = _negative(blockers, doubts)
        if fix := verdict.fix(kinds, deployment, device):
            found.notes.append(f"{fix}.")
        return replace(found, layer=shares[0])

    if gpu:
        found = measure(shares[0], _TOKENS, cpu=False)
    else:
        summary = f"Would be served on a Hopper GPU, by provider {provider}."
        found = Verdict(True, summary, shares[0], provider, ["Nothing ran: there is no GPU."])
    if deployment.lora:
        found.notes.append(verdict.lora_note(kinds[0], deployment))
    titles = [f"{kinds[0].model_type} in {engine.name}"] + ["Other layers"] * (len(shares) - 1)
    return replace(found, notes=[*map(_layer, titles, shares), *found.notes])


def _provider() -> str:
    try:
        forced = settings.forced_provider()
    except ValueError as error:
        raise InputError(str(error)) from None
    if forced not in (None, "torch") and not torch.cuda.is_available():
        raise InputError(f"only a GPU can tell what {forced} serves; unset METASHUFFLE_PROVIDER")
    return forced or "triton"


def _negative(blockers: list[str], doubts: list[str]) -> Verdict:
    lines = [f"Not served: {each}." for each in blockers]
    lines += [f"Cannot tell: {each}." for each in doubts]
    return Verdict(False, lines[0], notes=lines[1:], blockers=blockers, doubts=doubts)


def _layer(title: str, model: ModelExperts) -> str:
    weights = model.dtype
    if (stored := model.quantization) is not None:
        weights = stored.description
        if stored.block is not None:
            rows, columns = stored.block
            weights += f" of {rows} × {columns}" if rows > 1 else f" in groups of {columns}"
    return (
        f"{title}: top-{model.top_k} of {model.experts} experts, {model.activation}, {weights}. "
        f"On each GPU: E={model.local_experts}, D={model.hidden}, F={model.local_width}."
    )
