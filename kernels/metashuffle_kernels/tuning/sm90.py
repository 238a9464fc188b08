"""The rules for Hopper, from sweeps on an H100 and an H200.

Thresholds count bytes, rows and blocks.
"""

from metashuffle_kernels.problem import Problem
from metashuffle_kernels.sizes import cdiv, ceil_pow2
from metashuffle_kernels.tuning import portable
from metashuffle_kernels.tuning.choice import GemmShape, Load, Slicing, Tiling

_SHARED_BYTES = 224 << 10  # for the pipelined kernel's ring and epilogues
_MOST_STAGES = 6  # of that ring, which takes a named barrier for each
_PAIRED_ROWS = 48
HELD_MIB = 20  # of gathered rows, in an L2 of 50 that has a copy of much in each of its halves


def spreading_pays(up: GemmShape, load: Load) -> bool:
    """Gathering slows a 16-bit GEMM where arithmetic is the limit. In FP8 no copy has paid."""
    return load.rows >= 128 and up.parts * up.channels >= 3072


def relay_pays(up: GemmShape, load: Load, spread: bool) -> bool:
    """It saves part of a wave. Spread rows then need memory of their own, so they must be few."""
    return not spread or load.busy * load.rows * up.inner * up.item_bytes <= 128 << 20


def gemv_keeps_up(problem: Problem, load: Load, sms: int) -> bool:
    return problem.format.NATIVE or portable.gemv_keeps_up(problem, load, sms)


def scouted_mib(problem: Problem, tokens: int) -> int:
    """About what memory delivers until the up kernel has its routes. 4-bit weights gain nothing."""
    return 5 if tokens <= 2 and problem.format.NATIVE else 0


def slicings(problem: Problem, tokens: int) -> tuple[Slicing, Slicing]:
    """A thread has about eight runs in flight, and channels share the conversion of its vector."""
    item_bytes = problem.format.stored.itemsize
    up_runs = cdiv(problem.hidden * item_bytes, 16)
    down_runs = cdiv(problem.top_k * problem.width * item_bytes, 16)
    up_channels = 1 if tokens == item_bytes == 1 and up_runs > 256 else 2
    tight = tokens > 2 and problem.quantizes  # arithmetic is then nearly the limit
    steps = (4, 2) if problem.format.NATIVE else (1, 1)  # decoding takes the registers
    return _slicing(up_channels, up_runs, steps[0], tight), _slicing(4, down_runs, steps[1], tight)


def _slicing(channels: int, channel_runs: int, most_steps: int, tight: bool) -> Slicing:
    """Blocks of four warps, with `channels` for each thread. If `tight`, next to none idle."""
    runs = min(max(ceil_pow2(channel_runs), 32), 128)
    while tight and runs > 32 and cdiv(channel_runs, runs) * runs > 1.1 * channel_runs:
        runs //= 2
    steps, channel_warps = cdiv(channel_runs, runs), 128 // runs
    if tight:
        depth = max(n for n in range(1, most_steps + 2) if steps % n == 0)
    else:
        depth = cdiv(steps, cdiv(steps, most_steps))
    return Slicing(channels * channel_warps, runs, channel_warps, 4 // channel_warps, depth=depth)


def block_m(load: Load, item_bytes: int) -> int:
    """An expert with more rows than a tile reads its weights again, so leave room for busy ones."""
    if load.rows <= 8.1:
        return 16
    return 32 if load.rows <= 20 and item_bytes == 1 else 128


def tiling(shape: GemmShape, load: Load, block_m: int, sms: int) -> Tiling:
    line = 128 // shape.item_bytes  # the inner values in one cache line
    if block_m < 128:
        return _streaming_tiling(shape, load, sms)
    block_k = min(line, shape.scale_inner or line)
    if not shape.regular:
        return Tiling(128 // shape.parts, block_k, stages=4, warps=8, band=8, tma=True)
    return _pipelined_tiling(shape, load, block_m, block_k, sms)


def _pipelined_tiling(shape: GemmShape, load: Load, block_m: int, block_k: int, sms: int) -> Tiling:
    # A band pays where one expert's weights would not stay in L2 from one tile to the next.
    matrix_bytes = shape.parts * shape.channels * shape.inner * shape.item_bytes
    band = 8 if matrix_bytes > 8 << 20 else 1
    halved = _halving_pays(shape, load, sms)
    panel = 64 if halved or _narrow_panels_pay(shape, load) else 128
    ring_bytes = _SHARED_BYTES - block_m * 128 * shape.out_bytes
    stages = min(ring_bytes // ((block_m + 2 * panel) * block_k * shape.item_bytes), _MOST_STAGES)
    # A claim takes longer than a tile of one stage. Fewer claims must still even out the blocks.
    tiles = load.busy * cdiv(shape.parts * shape.channels, 2 * panel)
    span = 2 if shape.inner <= block_k and tiles >= 16 * sms else 1
    # Pairs leave less of the ring loaded. They pay on long channels, while memory is the limit.
    large = 2 * panel * block_k * shape.item_bytes >= 32 << 10 and shape.inner >= 16 * block_k
    tallest = block_m if load.starved and _in_fp8_blocks(shape) else _PAIRED_ROWS
    paired_rows = tallest if (large or halved) and load.rows <= _PAIRED_ROWS else 0
    return Tiling(
        panel, block_k, stages, band=band, tma=True, blocks=sms, span=span, paired_rows=paired_rows
    )


def _in_fp8_blocks(shape: GemmShape) -> bool:
    return shape.scale_channels == shape.scale_inner == 128


def _halving_pays(shape: GemmShape, load: Load, sms: int) -> bool:
    """A down GEMM in block FP8 ends unevenly if its tiles are long and make under two waves."""
    blocks = _in_fp8_blocks(shape) and not shape.requantized
    few = load.busy * cdiv(shape.channels, 256) < 2 * sms
    return blocks and shape.parts == 1 and few and shape.inner >= 2048 and load.rows <= _PAIRED_ROWS


def _narrow_panels_pay(shape: GemmShape, load: Load) -> bool:
    """They overhang the edge by less, and spread the work more evenly while memory is the limit."""
    wide = 256 // shape.parts
    overhangs = cdiv(shape.channels, wide) * wide >= 1.25 * shape.channels
    if shape.item_bytes == 1:  # they would halve the next GEMM's steps, unless its blocks do
        return overhangs and 0 < shape.scale_channels <= 64 and shape.scale_inner > 0
    return overhangs or (load.rows <= 96 and shape.inner >= 256)


def _streaming_tiling(shape: GemmShape, load: Load, sms: int) -> Tiling:
    """For few rows, where all that counts is to keep loads in flight."""
    line = 128 // shape.item_bytes
    if shape.inner < 16 * line:
        # Small blocks, so that several are resident and hide one another's start and end.
        wide = shape.requantized or shape.inner <= 4 * line
        return Tiling(128 if wide else 64, min(line, shape.scale_inner or line), stages=3, tma=True)
    # Memory is 3% faster if two adjacent lines of a channel are requested together.
    if shape.requantized and shape.scale_inner in (0, 128):
        return Tiling(128, 2 * line, stages=3, warps=8, tma=True)
    block_k = min(2 * line, 4 * (shape.scale_inner or line))  # more products would spill registers
    blocks_per_sm = load.busy * cdiv(shape.channels, 64) / sms
    if blocks_per_sm <= 0.5:
        return Tiling(64, block_k, stages=5, tma=True)
    # An SM holds three such blocks of three stages, or two of four. Two full waves beat a thin one.
    thin_wave = shape.parts == 1 and 3 < blocks_per_sm <= 4
    return Tiling(64, block_k, stages=4 if thin_wave else 3, tma=True)


def packed_few_tokens_pay(problem: Problem, load: Load) -> bool:
    """Whether decoding an expert again for each route costs less than sorting the routes."""
    return load.busy * (load.rows - 1) * 3 * problem.hidden * problem.width <= 100_000_000


def packed_slicings(problem: Problem, tokens: int) -> tuple[Slicing, Slicing]:
    """A warp takes 16 channels of 128 inner values in a step. Few routes need more warps each."""

    def slicing(channels: int, warps: int, depth: int) -> Slicing:
        return Slicing(channels, 4 * warps, 1, warps, depth=depth, packed=True)

    few, slots = tokens * problem.top_k <= 16, ceil_pow2(problem.top_k)
    up_warps = min(8 if few else 4, ceil_pow2(cdiv(problem.hidden, 128)))
    up = slicing(16 // (1 + problem.spec.activation.gated), up_warps, depth=2 if few else 1)
    steps = slots * cdiv(problem.width, 128)  # of all warps together
    warps = min(16 if few and steps >= 32 else 8, ceil_pow2(steps))
    # In float32 the vector takes twice the registers.
    return up, slicing(16, warps, depth=4 // problem.spec.wide_dtype.itemsize)


def packed_block_m(load: Load) -> int:
    return 16 if load.rows <= 8.1 else 32 if load.rows <= 22 else 128


def fp8_pays(problem: Problem, load: Load) -> bool:
    """Arithmetic must be the limit, and worth more than quantising the rows."""
    return load.rows >= 60 and problem.width > 256


def packed_tiling(shape: GemmShape, block_m: int, sms: int) -> Tiling:
    if block_m <= 32:  # memory is quickest with long pieces of few channels
        return Tiling(32, 256, stages=3, blocks=2 * sms)
    stages = 3 if shape.out_bytes > shape.item_bytes == 2 else 4
    return Tiling(64, 128, stages, blocks=sms, span=cdiv(1024, shape.inner))
