"""The grouped GEMM for 4-bit weights on Hopper, in Gluon: persistent and warp-specialised.

As in the `pipelined` GEMM, a producer warpgroup claims work and fills a ring of stages for two
consumers, and a stage holds two *panels* of weights. But a product takes only its left operand from
registers, so the weights go there, and the sums are [channels, rows]. Both consumers have all of a
tile's rows, and each its *share* of each panel.

Codes are read as the checkpoint stores them. A thread's 32-bit word decodes to its own fragments,
if the rows' columns are in the order that `interleave` gives them. Scales are rarely aligned for
TMA, so the producer loads them itself, and leaves them in the stage ready to multiply.

A *wide* tile has shares of 64 channels, for WGMMA. At few rows, where memory is the limit, a
*narrow* one has shares of 32, twice as long, for MMA. The tensor cores' time grows with a tile's
rows, so there is a loop for each of several *heights*. A block claims a *span* of adjacent column
tiles at a time, which hides the claim where tiles are short.
"""
