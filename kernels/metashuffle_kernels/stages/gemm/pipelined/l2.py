"""Hold the input rows in L2. A token's K experts come far apart, with many weights between them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from metashuffle_kernels.stages.gemm.handover import THREADS
from metashuffle_kernels.stages.operands import Rows

_LINE = gl.constexpr(128)  # bytes


def lines_of(a: Rows, mebibytes: int) -> int:
    """At most so much of the contiguous `a`, in whole lines wherever it starts."""
    return min(a.data.nbytes, mebibytes << 20) // _LINE.value - 1


@gluon.jit
def hold(a: Rows, lines: gl.tensor) -> None:
    """Each block has its share of the first `lines` evicted last, until it lets go."""
    _for_lines("prefetch.global.L2::evict_last [$1];", a, lines)


@gluon.jit
def let_go(a: Rows, lines: gl.tensor) -> None:
    _for_lines("applypriority.global.L2::evict_normal [$1], 128;", a, lines)


@gluon.jit
def _for_lines(HINT: gl.constexpr, a: Rows, lines: gl.tensor) -> None:
    PTX: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p " + HINT + " }"
    start = (a.data.to(gl.int64) + (_LINE - 1)) & -_LINE
    thread = gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [4], [0]))
    for first in range(gl.program_id(0) * THREADS, lines, gl.num_programs(0) * THREADS):
        operands = [start + (first + thread) * _LINE, (first + thread < lines).to(gl.int32)]
        gl.inline_asm_elementwise(PTX, "=r,l,r", operands, gl.int32, is_pure=False, pack=1)
