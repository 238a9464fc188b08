"""How a producer warpgroup hands slots of shared memory to two consumers, and notes of work.

Slots are guarded by named barriers, at which every thread that reads or writes one arrives itself.
At Gluon's mbarriers one thread arrives for its warpgroup, which racecheck cannot follow.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from metashuffle_kernels.stages.route.plan import Work

THREADS = gl.constexpr(128)  # of one warpgroup
_NOTE = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))  # every thread has all four fields

# A block has 16 named barriers, and Triton takes the first four. Each slot gets three of the rest.
BARRIERS, FIRST_BARRIER = gl.constexpr(16), gl.constexpr(4)
SLOTS = gl.constexpr(4)
_WRITTEN = gl.constexpr(0)  # and 1: one for each consumer, so that neither waits for the other
_READ = gl.constexpr(2)


@gluon.jit
def new_notes() -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [SLOTS, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def as_note(work: Work) -> gl.tensor:
    field = gl.arange(0, 4, _NOTE)
    note = gl.where(field == 0, work.expert, work.first)
    return gl.where(field < 2, note, gl.where(field == 2, work.rows, work.column_tile))


@gluon.jit
def read_note(notes: gl.shared_memory_descriptor, slot: gl.tensor) -> Work:
    note = notes.index(slot).load(_NOTE)
    return Work(element(note, 0), element(note, 1), element(note, 2), element(note, 3))


@gluon.jit
def wait_until_read(slot: gl.tensor) -> None:
    _barrier("sync", slot, _READ, WARPGROUPS=3)


@gluon.jit
def mark_written(slot: gl.tensor) -> None:
    for consumer in gl.static_range(2):
        _barrier("arrive", slot, _WRITTEN + consumer, WARPGROUPS=2)


@gluon.jit
def wait_until_written(slot: gl.tensor, CONSUMER: gl.constexpr) -> None:
    _barrier("sync", slot, _WRITTEN + CONSUMER, WARPGROUPS=2)


@gluon.jit
def mark_read(slot: gl.tensor) -> None:
    _barrier("arrive", slot, _READ, WARPGROUPS=3)


@gluon.jit
def element(values: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    """One of some 32-bit values that every thread holds. It takes no instruction."""
    chosen = gl.arange(0, values.shape[0], values.type.layout) == INDEX
    bits = gl.sum(gl.where(chosen, values.to(gl.int32, bitcast=True), 0), axis=0)
    return bits.to(values.dtype, bitcast=True)


@gluon.jit
def _barrier(
    ACTION: gl.constexpr, slot: gl.tensor, WHICH: gl.constexpr, WARPGROUPS: gl.constexpr
) -> None:
    named_barrier(ACTION, slot * 3 + (FIRST_BARRIER + WHICH), WARPGROUPS)


@gluon.jit
def named_barrier(ACTION: gl.constexpr, number: gl.tensor, WARPGROUPS: gl.constexpr) -> None:
    """Arrive at a barrier; with "sync", wait there for the other warpgroups too."""
    PTX: gl.constexpr = f"bar.{ACTION} $1, {WARPGROUPS * THREADS};"
    gl.inline_asm_elementwise(PTX, "=r,r,~{memory}", [number], gl.int32, is_pure=False, pack=1)
