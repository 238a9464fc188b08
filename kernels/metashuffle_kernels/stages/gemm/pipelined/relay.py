"""The relay: the down GEMM starts on the SMs that the up GEMM's last wave leaves idle.

Its blocks do not wait for the up GEMM to end, but only for the tiles that they read. Each block of
the up GEMM, the *leader*, has a counter in the plan: it is done with all tiles that start before
that position. Raising one takes a fence, so a block does so only near the end.

No block of the follower starts before all of the leader's have, and those wait for nothing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from metashuffle_kernels.stages.route.plan import COUNTERS, FIRST_PROGRESS, Plan

PAST_ALL = gl.constexpr(2**31 - 1)
MOST_LEADERS = COUNTERS.value - FIRST_PROGRESS.value
_EVERY_WARP = gl.constexpr(gl.BlockedLayout([COUNTERS.value // 32], [32], [4], [0]))


@gluon.jit
def report(plan: Plan, position: gl.tensor) -> None:
    """`position` opens a band. The block's stores to earlier ones must lie ahead of a barrier."""
    gl.atomic_xchg(plan.counters + FIRST_PROGRESS + gl.program_id(0), position, sem="release")


@gluon.jit
def wait_for(plan: Plan, first: gl.tensor, ready: gl.tensor, LEADERS: gl.constexpr) -> gl.tensor:
    """Until the tile at `first` can be read. Returns `ready` anew, below which all can."""
    if first >= ready:
        index = gl.arange(0, COUNTERS, _EVERY_WARP)
        leads = (index >= FIRST_PROGRESS) & (index < FIRST_PROGRESS + LEADERS)
        while first >= ready:
            progress = gl.load(plan.counters + index, volatile=True)
            ready = gl.min(gl.where(leads, progress, PAST_ALL), axis=0)
        # TMA reads through a proxy of its own.
        PTX: gl.constexpr = "fence.acq_rel.gpu; fence.proxy.async.global;"
        gl.inline_asm_elementwise(PTX, "=r,r,~{memory}", [ready], gl.int32, is_pure=False, pack=1)
    return ready
