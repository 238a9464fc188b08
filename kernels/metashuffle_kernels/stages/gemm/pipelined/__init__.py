"""The grouped GEMM for many rows on Hopper, in Gluon: persistent and warp-specialised.

Each SM runs one block of three warpgroups, which work through the plan's tiles:

    producer ── fills ──> ring of stages in shared memory ── read by ──> two consumers

The producer loads weights by TMA, and input rows by TMA or, to gather them, by cp.async. It runs
ahead across tiles, so an epilogue hides the next tile's first loads. Each consumer takes one *half*
of a tile's 128 rows, and sits out a tile that ends before it. They swap halves from tile to tile,
so with short tiles one stores while the other multiplies. The consumers never wait for each other,
so one scales its FP8 partial sums while the other has the tensor cores.

Blocks claim tiles from a counter as they come free, one or a span at a time. That evens out tiles
of different heights, and tiles that share an operand start together and find it in L2. A tile's
bits do not depend on who takes it. The producer passes each tile's description on in a note.

A stage holds two *panels* of weights: gate and up, or else adjacent columns of the output. The
producer *opens* a stage by loading them, and may open a pair at once.
"""
