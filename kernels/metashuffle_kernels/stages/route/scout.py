"""Routing at a token or two on Hopper, which also starts the chosen experts' weights towards L2.

The up kernel learns the routes only when this one has ended. So further blocks work them out again,
and each prefetches its share of the channels with which that kernel will begin.
"""

import triton
import triton.language as tl

from metashuffle_kernels.formats.tiles import Weights, channel_pointers
from metashuffle_kernels.problem import Batch
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.route.shuffle import Routes, padding_of
from metashuffle_kernels.stages.route.top_k import Router, route

_SCOUTS = 64  # for each token; one SM cannot ask for weights as fast as memory delivers them


def scout(router: Router, batch: Batch, routes: Routes, w: Weights, mebibytes: int) -> Launch:
    """Fill in `routes`, and prefetch about so much of `w`, which must be regular."""
    tokens, channel_bytes = len(routes.ids), w.CHANNEL_STRIDE.value * w.data.itemsize
    channels = (mebibytes << 20) // (routes.ids.numel() * w.PARTS.value * channel_bytes)
    channels = min(max(channels, 1), w.CHANNELS.value)
    share = max(channels // _SCOUTS, 1)
    args = (router, routes, tokens, *padding_of(batch, routes), w, share, channel_bytes)
    return Launch(_scout_kernel, (tokens, 1 + channels // share), args, routes, warps=1)


@triton.jit(do_not_specialize=["tokens", "padding", "padding_size", "share"])
def _scout_kernel(
    router: Router,
    routes: Routes,
    tokens: tl.tensor,
    padding: tl.tensor,
    padding_size: tl.tensor,
    w: Weights,
    share: tl.tensor,
    CHANNEL_BYTES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    token, slot = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, router.SLOTS)[None, :]
    ids, weights = route(router, token, tokens, padding, padding_size)
    if tl.program_id(1) == 0:
        index = token[:, None] * router.TOP_K + slot
        tl.store(routes.ids + index, ids, slot < router.TOP_K)
        tl.store(routes.weights + index, weights, slot < router.TOP_K)
    else:
        # A warp's worth of lanes at least, or threads with copies of one would each prefetch it.
        lane = tl.arange(0, max(w.PARTS * router.SLOTS, 32))
        expert = tl.gather(ids.reshape(router.SLOTS), lane % router.SLOTS, axis=0)
        part, first = lane // router.SLOTS, (tl.program_id(1) - 1) * share
        size = tl.where((expert >= 0) & (part < w.PARTS), share * CHANNEL_BYTES, 0)
        _prefetch(channel_pointers(w, expert, part, first), size)


@triton.jit
def _prefetch(pointers: tl.tensor, size: tl.tensor) -> None:
    """`size` bytes at each, which may be none. Both must be multiples of 16."""
    PTX: tl.constexpr = """{
        .reg .pred p;
        setp.ne.b32 p, $2, 0;
        @p cp.async.bulk.prefetch.L2.global [$1], $2;
    }"""
    tl.inline_asm_elementwise(PTX, "=r,l,r", [pointers, size], tl.int32, is_pure=False, pack=1)
