"""From a block of tokens to its routes: top-k and scores, or the caller's ids, made local."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels import limits
from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.options import SCORINGS, Routing
from metashuffle_kernels.problem import Batch
from metashuffle_kernels.sizes import ceil_pow2
from metashuffle_kernels.stages.operands import dense

# Logits are compared as int32 keys. Those of 16-bit floats have their low bits free for the id.
_ID_MASK = tl.constexpr(limits.MAX_EXPERTS - 1)
_NAN_KEY = tl.constexpr(-0x7F810000)  # below that of minus infinity
_NO_KEY = tl.constexpr(-0x7FFF0000)  # below that of NaN
_MIN_SUM = tl.constexpr(limits.MIN_SCORE_SUM)
_MAX_LOGIT = tl.constexpr(limits.MAX_LOGIT)
_SOFTMAX, _SIGMOID = constants(*map(SCORINGS.index, ("softmax", "sigmoid")))
_WARP_BITS = tl.constexpr(32 * 128)  # of the widest load


class Router(NamedTuple):
    """Where routes come from: `logits`, or else `ids` and `weights`. All are contiguous."""

    logits: torch.Tensor | None  # [T, EXPERTS]
    bias: torch.Tensor | None  # [EXPERTS], added to the scores to pick experts
    ids: torch.Tensor | None  # [T, TOP_K]
    weights: torch.Tensor | None  # [T, TOP_K]
    expert_map: torch.Tensor | None  # [EXPERTS], global id to local id
    valid_tokens: torch.Tensor | None  # [1]; the tokens from there on are dropped
    EXPERTS: tl.constexpr
    TOP_K: tl.constexpr
    FIRST: tl.constexpr  # local ids outside [FIRST, END) are dropped
    END: tl.constexpr
    SCORING: tl.constexpr  # an index into SCORINGS
    RENORMALIZE: tl.constexpr
    SCALING: tl.constexpr
    GROUPS: tl.constexpr
    TOP_GROUPS: tl.constexpr
    # GROUPS, the experts of a group and TOP_K, each rounded up to a power of two.
    BLOCK_GROUPS: tl.constexpr
    BLOCK_MEMBERS: tl.constexpr
    SLOTS: tl.constexpr


def as_router(
    routing: Routing,
    experts: int,
    kept: range,
    batch: Batch,
    bias: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    valid_tokens: torch.Tensor | None = None,
) -> Router:
    given = (batch.logits, batch.ids, batch.weights)
    logits, ids, weights = (tensor if tensor is None else dense(tensor) for tensor in given)
    groups = routing.groups if logits is not None and routing.top_groups < routing.groups else 1
    rule = constants(
        *(experts, routing.top_k, kept.start, kept.stop),
        *(SCORINGS.index(routing.scoring), routing.renormalize, float(routing.scaling_factor)),
        *(groups, routing.top_groups, *map(ceil_pow2, (groups, experts // groups, routing.top_k))),
    )
    return Router(logits, bias, ids, weights, expert_map, valid_tokens, *rule)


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
    return tl.where(keep, ids, -1).to(tl.int32), weights * router.SCALING


@triton.jit
def _top_k(router: Router, token: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    lane = tl.arange(0, router.BLOCK_GROUPS * router.BLOCK_MEMBERS)[None, :]
    expert, real = _experts(router, lane)
    loaded = _load_by_expert(router, router.logits, token, exists)
    keys = tl.where(real, _to_key(loaded.to(tl.float32)), _NO_KEY)
    logits = _from_key(keys)
    if router.bias is not None:
        bias = _load_by_expert(router, router.bias, token * 0, exists).to(tl.float32)
        merit = _to_key(_scores(router, logits, logits) + bias)
        keys = tl.where(keys > _NAN_KEY, merit, keys)
    if router.GROUPS > 1:
        keys = _in_best_groups(router, keys)

    PACKED: tl.constexpr = loaded.dtype.primitive_bitwidth == 16 and router.bias is None
    ids, chosen = _largest(router, keys, expert, PACKED)
    if router.bias is not None:
        picked = exists[:, None] & (chosen > _NAN_KEY)
        row = router.logits + token[:, None] * router.EXPERTS
        chosen = _to_key(tl.load(row + ids, picked, other=float("-inf")).to(tl.float32))
    return ids, _weights(router, _from_key(chosen), logits)


@triton.jit
def _experts(router: Router, lane: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The expert in each lane, and whether there is one. Groups are padded to BLOCK_MEMBERS."""
    MEMBERS: tl.constexpr = router.EXPERTS // router.GROUPS
    expert, real = lane, lane < router.EXPERTS
    if router.GROUPS > 1 and MEMBERS < router.BLOCK_MEMBERS:
        member = lane % router.BLOCK_MEMBERS
        expert = lane // router.BLOCK_MEMBERS * MEMBERS + member
        real = (member < MEMBERS) & (expert < router.EXPERTS)
    return expert, real


@triton.jit
def _load_by_expert(
    router: Router, table: tl.tensor, row: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """Some rows of a table, [rows, lanes], laid out so that reducing one needs no barrier.

    Triton spreads warps along a row first, so rows are loaded in pieces that one warp covers.
    """
    ROWS: tl.constexpr = row.shape[0]
    LANES: tl.constexpr = router.BLOCK_GROUPS * router.BLOCK_MEMBERS
    PIECE: tl.constexpr = min(LANES, _WARP_BITS // table.dtype.element_ty.primitive_bitwidth)
    PIECES: tl.constexpr = LANES // PIECE
    row = row[None, :].broadcast_to(PIECES, ROWS).reshape(PIECES * ROWS)
    exists = exists[None, :].broadcast_to(PIECES, ROWS).reshape(PIECES * ROWS)
    first = tl.arange(0, PIECES * ROWS) // ROWS * PIECE
    expert, real = _experts(router, first[:, None] + tl.arange(0, PIECE)[None, :])
    pointers = table + row[:, None] * router.EXPERTS + expert
    pieces = tl.load(pointers, exists[:, None] & real, other=0.0)
    return pieces.reshape(PIECES, ROWS, PIECE).permute(1, 0, 2).reshape(ROWS, LANES)


@triton.jit
def _largest(
    router: Router, keys: tl.tensor, expert: tl.tensor, PACKED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The experts with the TOP_K largest keys of each row, and those keys."""
    slot = tl.arange(0, router.SLOTS)[None, :]
    ids = tl.zeros([keys.shape[0], router.SLOTS], tl.int32)
    chosen = tl.full([keys.shape[0], router.SLOTS], _NO_KEY, tl.int32)
    if PACKED:
        # No two keys are equal. Less the last winner, the smaller ones wrap around to the top.
        keys = (keys + (expert & _ID_MASK ^ _ID_MASK)).to(tl.uint32)
        best = tl.full([keys.shape[0], 1], 1 << 31, tl.uint32)
        for k in range(router.TOP_K):
            best += tl.max(keys - best, axis=1)[:, None]
            chosen = tl.where(slot == k, best.to(tl.int32), chosen)
        ids, chosen = ~chosen & _ID_MASK, chosen & ~_ID_MASK
    else:
        for k in range(router.TOP_K):
            best = tl.max(keys, axis=1)[:, None]
            winner = tl.min(tl.where(keys == best, expert, _ID_MASK), axis=1)[:, None]
            ids = tl.where(slot == k, winner, ids)
            chosen = tl.where(slot == k, best, chosen)
            keys = tl.where(expert == winner, _NO_KEY, keys)
    return ids, chosen


@triton.jit
def _in_best_groups(router: Router, keys: tl.tensor) -> tl.tensor:
    """The keys, with none for the experts outside each row's TOP_GROUPS best groups."""
    members = keys.reshape(keys.shape[0], router.BLOCK_GROUPS, router.BLOCK_MEMBERS)
    first = tl.max(members, axis=2)
    merit = _from_key(first)
    if router.bias is not None:
        leads = members == first[:, :, None]
        second = tl.max(tl.where(leads, _NO_KEY, members), axis=2)
        merit += _from_key(tl.where(tl.sum(leads.to(tl.int32), axis=2) > 1, first, second))
    group = tl.arange(0, router.BLOCK_GROUPS)
    key = tl.where((group < router.GROUPS)[None, :], _to_key(merit), _NO_KEY)
    mine, other = key[:, :, None], key[:, None, :]
    ahead = (other > mine) | ((other == mine) & (group[None, None, :] < group[None, :, None]))
    kept = tl.sum(ahead.to(tl.int32), axis=2) < router.TOP_GROUPS
    return tl.where(kept[:, :, None], members, _NO_KEY).reshape(keys.shape)


@triton.jit
def _weights(router: Router, chosen: tl.tensor, logits: tl.tensor) -> tl.tensor:
    """The weights of the `chosen` logits. Unused entries of both arguments are minus infinity."""
    # A correction bias can pick only logits of minus infinity, which have no softmax of their own.
    if router.SCORING == _SOFTMAX and router.RENORMALIZE and router.bias is None:
        weights = _scores(router, chosen, chosen)
    else:
        weights = _scores(router, chosen, logits)
        if router.RENORMALIZE:
            weights = weights / tl.maximum(tl.sum(weights, axis=1), _MIN_SUM)[:, None]
    return weights


@triton.jit
def _scores(router: Router, chosen: tl.tensor, logits: tl.tensor) -> tl.tensor:
    """The scores of the `chosen` logits, with a softmax taken over `logits`."""
    if router.SCORING == _SOFTMAX:
        top = tl.max(logits, axis=1)[:, None]
        scores = tl.exp(chosen - top) / tl.sum(tl.exp(logits - top), axis=1)[:, None]
    elif router.SCORING == _SIGMOID:
        scores = tl.sigmoid(chosen)
    else:
        scores = tl.sqrt(_softplus(tl.minimum(chosen, _MAX_LOGIT)))
    return scores


@triton.jit
def _softplus(value: tl.tensor) -> tl.tensor:
    """log(1 + exp(value)), without overflow. A series keeps the digits that 1 + tail would lose."""
    tail = tl.exp(-tl.abs(value))
    series = tail * (1 - tail * (1 / 2 - tail * (1 / 3 - tail * (1 / 4))))
    return tl.maximum(value, 0.0) + tl.where(tail < 1 / 32, series, tl.log(1 + tail))


@triton.jit
def _to_key(value: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float does, with -0 equal to 0 and NaN last."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value != value, _NAN_KEY, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))


@triton.jit
def _from_key(key: tl.tensor) -> tl.tensor:
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key <= _NAN_KEY, float("-inf"), tl.where(key < 0, -size, size))
