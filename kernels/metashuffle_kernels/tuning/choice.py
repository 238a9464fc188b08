"""The ways to launch each stage, and what a GPU's rules are told when they pick among them."""

from typing import NamedTuple


class Load(NamedTuple):
    """What a batch asks of the experts, if its tokens choose them evenly."""

    busy: float  # experts with a route
    rows: float  # of each of them
    starved: bool = False  # experts with full tiles are common, and wait for memory too


class GemmShape(NamedTuple):
    """One grouped GEMM, as far as tiling goes."""

    channels: int
    inner: int
    item_bytes: int  # of an operand
    parts: int = 1  # 2 for gate and up
    scale_inner: int = 0  # the inner values between changes of scale; 0 if there are none
    scale_channels: int = 0  # under one scale; 0 for all
    regular: bool = True  # contiguous, native weights, whose channels are 16-byte aligned
    requantized: bool = False  # block_n becomes the next GEMM's scale_inner
    out_bytes: int = 2  # at most, of one output


class Shuffling(NamedTuple):
    """How to route and sort."""

    launches: int  # 1 if one block takes the whole batch; 2; or 3 to sum the counts apart
    tokens: int  # of one block
    bins: int  # the local experts, rounded up to a power of two and to at least 32
    warps: int


class Slicing(NamedTuple):
    """How to cut a matrix-vector product."""

    channels: int  # of one block
    runs: int  # 16-byte pieces of each channel in one step
    channel_warps: int
    run_warps: int
    pinned: bool = True  # use the Gluon kernel, which pins each run to one thread
    depth: int = 1  # the steps whose loads are in flight together
    packed: bool = False  # use the kernel for 4-bit weights


class Tiling(NamedTuple):
    """How to cut a grouped GEMM. The rows of a tile belong to the plan, which both GEMMs share."""

    block_n: int  # output columns; in a persistent kernel, of one consumer in one panel
    block_k: int  # inner values in one step
    stages: int
    warps: int = 4
    band: int = 1  # see plan.in_bands
    tma: bool = False  # use Hopper's TMA and WGMMA
    blocks: int = 0  # of a persistent kernel; 0 for a block for each tile
    span: int = 1  # in a persistent kernel, the adjacent column tiles that a block claims
    held_mib: int = 0  # in the pipelined kernel, of input rows to hold in L2
    # There, a tile of at most so many rows loads its weights two stages at a time.
    # That needs an even number of stages in a tile, and a ring of three.
    paired_rows: int = 0

    @property
    def pipelined(self) -> bool:
        return self.blocks > 0


class Adapting(NamedTuple):
    """How to cut the products with adapters; see `stages.lora`."""

    rank: int  # with padding
    height: int  # the most routes in a strip
    shrink_up: Tiling
    shrink_down: Tiling
    expand: Tiling


class Direct(NamedTuple):
    """Route, then multiply route by route."""

    path: str  # a module of `paths`
    select: Shuffling
    up: Slicing
    down: Slicing
    scouted_mib: int = 0  # of weights that routing prefetches; see `scout`
    lora: Adapting | None = None  # if the call has adapters


class Sorted(NamedTuple):
    """Route and sort, then multiply expert by expert."""

    path: str
    shuffle: Shuffling
    block_m: int
    up: Tiling
    down: Tiling
    spread: bool = False  # copy the input to expert order, and do not gather it
    fp8: bool = False  # multiply 4-bit weights on the FP8 cores
    relay: bool = False  # start the down GEMM during the up GEMM's last wave
    lora: Adapting | None = None


Choice = Direct | Sorted
