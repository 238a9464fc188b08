"""How each engine splits a model's experts over ranks, and the splits that fail."""

import math
from collections.abc import Iterator
from dataclasses import replace

from metashuffle_plugin.hosts.engines import SGLANG, VLLM, Engine
from metashuffle_plugin.hosts.table import FP8
from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.models.experts import ModelExperts

# Where a shard cuts a block or a group, these loaders repeat its scale onto finer ones.
_REFINING = {VLLM: ("fp8", "awq", "gptq"), SGLANG: ("fp8", "awq")}
_FINEST_BLOCK = 32


def check_sizes(tp: int, ep: int) -> None:
    for option, size in (("--tp", tp), ("--ep", ep)):
        if size < 1:
            raise InputError(f"{option} must be 1 or more, got {size}")


def share(model: ModelExperts, engine: Engine, tp: int, ep: int) -> ModelExperts:
    """The fullest rank's experts. More EP than TP implies data parallelism."""
    stored, width = model.quantization, model.width // _shards(tp, ep)
    if stored and stored.block and width < model.width:
        rows, columns = stored.block
        if _is_padded(model, engine, width, ep):
            width = -(-width // columns) * columns
        elif stored.method in _REFINING[engine] and not stored.scheme.act_order:
            stored = replace(stored, block=(math.gcd(rows, width), math.gcd(columns, width)))
    experts = -(-model.experts // ep)
    return replace(model, local_experts=experts, local_width=width, quantization=stored)


def refusals(model: ModelExperts, engine: Engine, tp: int, ep: int) -> Iterator[str]:
    if engine == SGLANG or ep > model.experts:
        yield from _uneven_experts(model, ep)
    if engine == VLLM and 1 < ep < tp:
        yield f"vLLM spreads whole experts over all {tp} ranks, and not over {ep}"
    uneven = list(_uneven_shards(model, tp, ep))
    yield from uneven
    stored, width = model.quantization, model.width // _shards(tp, ep)
    if uneven or not (stored and stored.block) or width == model.width:
        return
    if _is_padded(model, engine, width, ep):
        return
    rows, columns = stored.block
    step = math.lcm(rows, columns)
    if stored.method in _REFINING[engine]:
        step = min(step, _FINEST_BLOCK)
    # FP8 blocks that are too small are refused on one rank too, so TP is not to blame.
    never = stored.scheme == FP8 and min(rows, columns) < _FINEST_BLOCK
    if width % step and not never and not stored.scheme.act_order:
        yield f"TP {tp} leaves a width of {width}, and its scales need a multiple of {step}"


def pads_fp8(model: ModelExperts, engine: Engine, tp: int, ep: int) -> bool:
    stored, local = model.quantization, share(model, engine, tp, ep)
    is_fp8 = stored is not None and stored.scheme == FP8
    return is_fp8 and local.local_width * _shards(tp, ep) > model.width


def even_share(model: ModelExperts, tp: int, ep: int) -> ModelExperts:
    """Raises InputError unless all ranks get the same. Of all scales, only FP8's are refined."""

    def one_of(*sizes: int) -> str:
        return ", ".join(str(n) for n in range(1, 33) if all(size % n == 0 for size in sizes))

    check_sizes(tp, ep)
    for reason in _uneven_experts(model, ep):
        raise InputError(f"{reason}; use {one_of(model.experts)}")
    for reason in _uneven_shards(model, tp, ep):
        fix = f"use TP {one_of(model.width * ep, model.heads)}"
        raise InputError(f"{reason}; {'make them equal' if tp % ep and ep % tp else fix}")
    local, stored = share(model, VLLM, tp, ep), model.quantization
    return local if stored and stored.scheme == FP8 else replace(local, quantization=stored)


def _shards(tp: int, ep: int) -> int:
    """How many ranks split one expert's width."""
    return max(1, tp // ep)


def _uneven_experts(model: ModelExperts, ep: int) -> Iterator[str]:
    if model.experts % ep:
        yield f"EP {ep} does not divide the {model.experts} experts"


def _uneven_shards(model: ModelExperts, tp: int, ep: int) -> Iterator[str]:
    if tp % ep and ep % tp:
        yield f"neither of TP {tp} and EP {ep} divides the other"
    elif model.width % _shards(tp, ep):
        layout = f"TP {tp}" if ep == 1 else f"TP {tp} over EP {ep}"
        yield f"{layout} does not divide the expert width {model.width}"
    if model.heads % tp:
        yield f"TP {tp} does not divide the {model.heads} attention heads"


def _is_padded(model: ModelExperts, engine: Engine, width: int, ep: int) -> bool:
    """Whether the loader gives each rank whole blocks, and fills the last ones with zeros."""
    stored = model.quantization
    assert stored is not None
    assert stored.block is not None
    if stored.method == "mxfp4":
        return model.model_type == "gpt_oss"
    rows, columns = stored.block
    return (
        (engine, ep, stored.method, stored.scheme) == (VLLM, 1, "fp8", FP8)
        and rows == columns
        and math.gcd(rows, width) < _FINEST_BLOCK
        and math.gcd(model.hidden, model.width) % rows == 0
    )
