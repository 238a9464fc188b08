"""The queue of notes in which the producer tells the consumers which tile comes next."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from metashuffle_kernels.stages.gemm import handover
from metashuffle_kernels.stages.route.plan import Work

_SLOTS = gl.constexpr(2)  # which leaves six barriers for the ring
LAST_BARRIER = gl.constexpr(handover.FIRST_BARRIER + 3 * _SLOTS - 1)


@gluon.jit
def announce(notes: gl.shared_memory_descriptor, nth: gl.tensor, work: Work) -> None:
    """Write the block's `nth` note, once both consumers have read the one in its slot."""
    slot, note = nth & (_SLOTS - 1), handover.as_note(work)
    if nth >= _SLOTS:
        handover.wait_until_read(slot)
    notes.index(slot).store(note)
    handover.mark_written(slot)


@gluon.jit
def announced(notes: gl.shared_memory_descriptor, nth: gl.tensor, CONSUMER: gl.constexpr) -> Work:
    slot = nth & (_SLOTS - 1)
    handover.wait_until_written(slot, CONSUMER)
    work = handover.read_note(notes, slot)
    handover.mark_read(slot)
    return work
