"""The relay: the down GEMM starts on the SMs that the up GEMM's last wave leaves idle.

Its blocks do not wait for the up GEMM to end, but only for the tiles that they read. Each block of
the up GEMM, the *leader*, has a counter in the plan: it is done with all tiles below that. Raising
one takes a fence, so a block does so only near the end.

No block of the follower starts before all of the leader's have, and those wait for nothing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from metashuffle_kernels.stages.route.plan import COUNTERS, FIRST_PROGRESS, Plan

ALL_TILES = gl.constexpr(2**31 - 1)
MOST_LEADERS = COUNTERS.value - FIRST_PROGRESS.value
_EVERY_WARP = gl.constexpr(gl.BlockedLayout([COUNTERS.value // 32], [32], [4], [0]))


@gluon.jit
def report(plan: Plan, tiles: gl.tensor) -> None:
    """The block's stores to the first `tiles` must have been issued ahead of a barrier."""
    gl.atomic_xchg(plan.counters + FIRST_PROGRESS + gl.program_id(0), tiles, sem="release")


@gluon.jit
def wait_for(plan: Plan, nth: gl.tensor, ready: gl.tensor, LEADERS: gl.constexpr) -> gl.tensor:
    """Until the `nth` tile can be read. `ready` and the result count the tiles that can."""
    if nth >= ready:
        index = gl.arange(0, COUNTERS, _EVERY_WARP)
        leads = (index >= FIRST_PROGRESS) & (index < FIRST_PROGRESS + LEADERS)
        while nth >= ready:
            progress = gl.load(plan.counters + index, volatile=True)
            ready = gl.min(gl.where(leads, progress, ALL_TILES), axis=0)
        # TMA reads through a proxy of its own.
        PTX: gl.constexpr = "fence.acq_rel.gpu; fence.proxy.async.global;"
        gl.inline_asm_elementwise(PTX, "=r,r,~{memory}", [ready], gl.int32, is_pure=False, pack=1)
    return ready
