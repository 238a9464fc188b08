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
FIRST_BARRIER = gl.constexpr(4)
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
    return Work(_field(note, 0), _field(note, 1), _field(note, 2), _field(note, 3))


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
def _field(note: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, 4, _NOTE) == INDEX, note, 0), axis=0)


@gluon.jit
def _barrier(
    ACTION: gl.constexpr, slot: gl.tensor, WHICH: gl.constexpr, WARPGROUPS: gl.constexpr
) -> None:
    """Arrive at one of a slot's barriers; with "sync", wait there for the other warpgroups too."""
    gl.inline_asm_elementwise(
        f"bar.{ACTION} $1, {WARPGROUPS * THREADS};",
        "=r,r,~{memory}",
        [slot * 3 + (FIRST_BARRIER + WHICH)],
        gl.int32,
        is_pure=False,
        pack=1,
    )
