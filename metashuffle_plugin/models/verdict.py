"""Whether an engine serves a model's experts with us, by the adapter's own table."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from metashuffle_kernels import formats, support
from metashuffle_kernels.limits import MAX_EXPERTS
from metashuffle_plugin.hosts.engines import SGLANG, VLLM, Engine
from metashuffle_plugin.hosts.table import FP8, Format
from metashuffle_plugin.models import families, ranks
from metashuffle_plugin.models.deployment import Deployment
from metashuffle_plugin.models.experts import ModelExperts
from metashuffle_plugin.models.quantization import Quantization
from metashuffle_plugin.sglang import formats as of_sglang
from metashuffle_plugin.vllm import formats as of_vllm

_ADAPTERS = {VLLM: of_vllm, SGLANG: of_sglang}
# The engines run a float32 checkpoint in 16 bits.
_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.bfloat16, "float16": torch.float16}
_RANK_COUNTS = (32, 16, 8, 4, 2, 1)


def blockers(kinds: list[ModelExperts], deployment: Deployment, device: torch.device) -> list[str]:
    """Every reason why one of a model's kinds of layer would be refused."""
    engine, tp, ep, *_ = deployment
    found = [*_model_refusals(kinds[0], engine), *_option_refusals(kinds[0], deployment)]
    for kind in kinds:
        of_ranks = list(ranks.refusals(kind, engine, tp, ep))
        local = kind if of_ranks else ranks.share(kind, engine, tp, ep)
        found += [*_layer_refusals(local, engine, device), *of_ranks]
    return list(dict.fromkeys(found))


def doubts(model: ModelExperts, engine: Engine) -> list[str]:
    """What we would have to know before we could say yes."""
    found, family = list(model.unknown), families.find(model.model_type)
    if family is None or not (engine in family.engines or family.refusal):
        found.append(f"we do not know how {engine.name} runs the experts of {model.model_type}")
    if model.dtype not in _DTYPES:
        found.append(f"its dtype is {model.dtype}, which is none of {', '.join(_DTYPES)}")
    return found


def lora_note(model: ModelExperts, deployment: Deployment) -> str:
    page = f"docs/{deployment.engine.name.lower()}.md"
    return (
        f"{_expert_lora_note(model, deployment)} Where ranks or layers see only a part of a batch, "
        f"some other targets stop start-up. {page} has the cases."
    )


def _expert_lora_note(model: ModelExperts, deployment: Deployment) -> str:
    engine, tp, ep, backend, _ = deployment
    refused = "LoRA adapters that change the routed experts are refused:"
    if backend in _ADAPTERS[engine].ALL_TO_ALL[1:]:
        return f"{refused} {backend} sends rows without their adapters."
    if model.experts % ep:
        return f"{refused} {engine.name} cannot split their {model.experts} over {ep} ranks."
    if ranks.pads_fp8(model, engine, tp, ep):
        return f"{refused} vLLM pads these FP8 shards, but not adapters; use fewer ranks."
    if engine == VLLM and 1 < tp < ep:
        return (
            f"{refused} with both tensor and data parallelism, vLLM splits most models' sequences "
            "without their adapters; use --tp 1, or as many as --ep."
        )
    return "LoRA adapters may change the routed experts too, but for a few options."


def fix(kinds: list[ModelExperts], deployment: Deployment, device: torch.device) -> str | None:
    """The nearest setup that has neither a blocker nor a doubt, if there is one."""
    unquantized = [replace(kind, quantization=None) for kind in kinds]
    checkpoints = {"It": kinds, "A BF16 checkpoint of it": unquantized}
    engines = sorted(_ADAPTERS, key=lambda engine: engine != deployment.engine)
    for (subject, model), engine in product(checkpoints.items(), engines):
        for other in _near(deployment._replace(engine=engine)):
            if not doubts(model[0], engine) and not blockers(model, other, device):
                return f"{subject} would be served with just {other.options}"
    return None


def _near(deployment: Deployment) -> Iterator[Deployment]:
    """With the fewest changes first, and with more ranks before fewer."""
    count = max(deployment.tp, deployment.ep)
    counts = sorted((count, *_RANK_COUNTS), key=lambda other: abs(math.log2(other / count)))
    layouts = [(deployment.tp, deployment.ep), *((n, ep) for n in counts for ep in (1, n))]
    for (tp, ep), all2all in product(layouts, (deployment.all2all, None)):
        yield deployment._replace(tp=tp, ep=ep, all2all=all2all).resolved()


def _model_refusals(model: ModelExperts, engine: Engine) -> Iterator[str]:
    family = families.find(model.model_type)
    if family and family.refusal and engine not in family.engines:
        yield f"{model.model_type} in {engine.name}: {family.refusal}"


def _option_refusals(model: ModelExperts, deployment: Deployment) -> Iterator[str]:
    adapter, backend = _ADAPTERS[deployment.engine], deployment.all2all
    if backend not in (None, *adapter.ALL_TO_ALL):
        yield f"the all-to-all backend {backend} is not among: {', '.join(adapter.ALL_TO_ALL)}"
    elif backend in adapter.ALL_TO_ALL[1:] and model.experts % deployment.ep:
        yield f"{backend} cannot split {model.experts} experts evenly over {deployment.ep} ranks"
    if backend in adapter.ONLY_BFLOAT16 and model.dtype == "float16":
        yield f"{backend} does not carry float16; the engine needs --dtype bfloat16"
    if backend == "deepep" and deployment.engine == SGLANG:
        yield from filter(None, [of_sglang.deepep_refusal(model.model_type)])


def _layer_refusals(model: ModelExperts, engine: Engine, device: torch.device) -> Iterator[str]:
    """The kernels name one cause at a time, so each question changes one part of a plain layer."""
    table, dtype = _ADAPTERS[engine].TABLE, _DTYPES.get(model.dtype, torch.bfloat16)
    ask = partial(support.refusal, hidden=model.hidden, width=model.local_width, device=device)
    ask = partial(ask, experts=1, top_k=1, dtype=dtype, weight_dtype=dtype)
    reasons = [
        ask(experts=model.experts),
        ask(experts=min(model.experts, MAX_EXPERTS), top_k=model.top_k),
    ]
    if model.activation not in table.activations.values():
        reasons.append(table.activation_refusal(model.activation))
    if (stored := model.quantization) is not None:
        if (found := _entry(model, stored, engine)) is None:
            weights = f"{stored.description} from {stored.method}"
            yield f"we do not serve {model.model_type} in {engine.name} as {weights}"
        elif stored.scheme == FP8:
            reason = ask(format=found.name, block_shape=stored.block)
            own = reason != ask(format=found.name)
            reasons.append(f"its FP8 blocks do not fit: {reason}" if own else reason)
        else:
            reasons += [ask(format=found.name), _group_refusal(model, stored, found)]
    # What follows "; use" is the kernels' own advice, which `fix` has not tried.
    yield from (reason.partition("; use ")[0] for reason in reasons if reason)


def _entry(model: ModelExperts, stored: Quantization, engine: Engine) -> Format | None:
    """The adapter's entry for these weights, if it takes them from their loader."""
    family = families.find(model.model_type)
    if family and family.method not in (None, stored.method):
        return None
    if engine == SGLANG and stored.mixed and stored.dtype.startswith("int"):
        return None  # SGLang has no loader for them.
    found = _ADAPTERS[engine].TABLE.find(stored.scheme)
    methods = {stored.method, stored.method + "_mixed" * stored.mixed}
    return found if found and methods.intersection(found.quantizations) else None


def _group_refusal(model: ModelExperts, stored: Quantization, found: Format) -> str | None:
    rows, group = stored.block or (1, 0)
    groups = getattr(formats.find(found.name, torch.bfloat16), "GROUPS", (group,))
    if rows > 1 or group not in groups or not (group or stored.per_channel):
        sizes = " or ".join(str(size or "a whole row") for size in groups)
        return f"its {stored.description} scales must be for groups of {sizes}"
    if group and math.gcd(model.hidden, model.width) % group:
        return f"its groups of {group} do not divide D={model.hidden} and F={model.width}"
    return None
