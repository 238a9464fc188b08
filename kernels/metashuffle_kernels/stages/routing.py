"""From a block of tokens to its routes: top-k and scores, or the caller's ids, made local."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels import limits
from metashuffle_kernels.options import Routing
from metashuffle_kernels.stages.launch import ceil_pow2, constants

# Logits are compared as int32 keys. Those of 16-bit floats have their low bits free for the id.
_ID_MASK = tl.constexpr(limits.MAX_EXPERTS - 1)
_NAN_KEY = tl.constexpr(-0x7F810000)  # below that of minus infinity
_NO_KEY = tl.constexpr(-0x7FFF0000)  # below that of NaN
_MIN_SUM = tl.constexpr(limits.MIN_SCORE_SUM)


class Router(NamedTuple):
    """Where routes come from: `logits`, or else `ids` and `weights`. All are contiguous."""

    logits: torch.Tensor | None  # [T, EXPERTS]
    ids: torch.Tensor | None  # [T, TOP_K]
    weights: torch.Tensor | None  # [T, TOP_K]
    expert_map: torch.Tensor | None  # [EXPERTS], global id to local id
    valid_tokens: torch.Tensor | None  # [1]; the tokens from there on are dropped
    EXPERTS: tl.constexpr
    TOP_K: tl.constexpr
    FIRST: tl.constexpr  # local ids outside [FIRST, END) are dropped
    END: tl.constexpr
    SOFTMAX: tl.constexpr  # or else sigmoid
    RENORMALIZE: tl.constexpr
    BLOCK_EXPERTS: tl.constexpr
    SLOTS: tl.constexpr  # TOP_K, rounded up to a power of two


def as_router(
    routing: Routing,
    experts: int,
    kept: range,
    *,
    logits: torch.Tensor | None = None,
    ids: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    valid_tokens: torch.Tensor | None = None,
) -> Router:
    rule = (
        experts,
        routing.top_k,
        kept.start,
        kept.stop,
        routing.scoring == "softmax",
        routing.renormalize,
    )
    blocks = (ceil_pow2(experts), ceil_pow2(routing.top_k))
    return Router(logits, ids, weights, expert_map, valid_tokens, *constants(*rule, *blocks))


@triton.jit
def route(
    router: Router, token: tl.tensor, tokens: tl.tensor, padding: tl.tensor, padding_size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The local ids and float32 weights of the tokens `token`, each [tokens, SLOTS].

    A dropped route has id -1. `padding` is a mask of `padding_size` rows, which may be none.
    """
    slot = tl.arange(0, router.SLOTS)[None, :]
    exists = token < tokens
    keep = exists & (tl.load(padding + token, token < padding_size, other=0) == 0)
    if router.valid_tokens is not None:
        keep &= token < tl.load(router.valid_tokens)
    keep = keep[:, None] & (slot < router.TOP_K)

    if router.logits is not None:
        ids, weights = _top_k(router, token, exists)
    else:
        routes = token[:, None] * router.TOP_K + slot
        inside = exists[:, None] & (slot < router.TOP_K)
        ids = tl.load(router.ids + routes, inside, other=-1)
        weights = tl.load(router.weights + routes, inside, other=0.0).to(tl.float32)
        keep &= (ids >= 0) & (ids < router.EXPERTS)
    if router.expert_map is not None:
        ids = tl.load(router.expert_map + ids, keep, other=-1)
    keep &= (ids >= router.FIRST) & (ids < router.END)
    return tl.where(keep, ids, -1).to(tl.int32), weights


@triton.jit
def _top_k(router: Router, token: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    expert = tl.arange(0, router.BLOCK_EXPERTS)[None, :]
    slot = tl.arange(0, router.SLOTS)[None, :]
    pointers = router.logits + token[:, None] * router.EXPERTS + expert
    logits = tl.load(pointers, exists[:, None] & (expert < router.EXPERTS), other=0.0)
    PACKED: tl.constexpr = logits.dtype.primitive_bitwidth == 16
    keys = tl.where(expert < router.EXPERTS, _to_key(logits.to(tl.float32)), _NO_KEY)

    left = keys + (expert ^ _ID_MASK) if PACKED else keys
    ids = tl.zeros([token.shape[0], router.SLOTS], tl.int32)
    chosen = tl.full([token.shape[0], router.SLOTS], _NO_KEY, tl.int32)
    for k in tl.static_range(router.TOP_K):
        best = tl.max(left, axis=1)[:, None]
        if PACKED:
            winner = ~best & _ID_MASK
            best = best & ~_ID_MASK
        else:
            winner = tl.min(tl.where(left == best, expert, _ID_MASK), axis=1)[:, None]
        ids = tl.where(slot == k, winner, ids)
        chosen = tl.where(slot == k, best, chosen)
        left = tl.where(expert == winner, _NO_KEY, left)
    return ids, _scores(router, _from_key(chosen), _from_key(keys))


@triton.jit
def _scores(router: Router, chosen: tl.tensor, logits: tl.tensor) -> tl.tensor:
    """The weights of the `chosen` logits. Unused entries of both arguments are minus infinity."""
    if router.SOFTMAX:
        top = tl.max(chosen, axis=1)[:, None]
        scores = tl.exp(chosen - top)
        if not router.RENORMALIZE:
            scores = scores / tl.sum(tl.exp(logits - top), axis=1)[:, None]
    else:
        scores = tl.sigmoid(chosen)
    if router.RENORMALIZE:
        scores = scores / tl.maximum(tl.sum(scores, axis=1), _MIN_SUM)[:, None]
    return scores


@triton.jit
def _to_key(value: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float does, with -0 equal to 0 and NaN last."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value != value, _NAN_KEY, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))


@triton.jit
def _from_key(key: tl.tensor) -> tl.tensor:
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key <= _NAN_KEY, float("-inf"), tl.where(key < 0, -size, size))
