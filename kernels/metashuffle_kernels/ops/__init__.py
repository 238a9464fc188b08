"""The layer's building blocks, with the names, arguments and results of FBGEMM GenAI's."""

from metashuffle_kernels.ops.gemm import grouped_gemm, grouped_gemm_fp8_rowwise
from metashuffle_kernels.ops.regrouping import combine_shuffling, split_shuffling
from metashuffle_kernels.ops.shuffling import index_shuffling

__all__ = [
    "combine_shuffling",
    "grouped_gemm",
    "grouped_gemm_fp8_rowwise",
    "index_shuffling",
    "split_shuffling",
]
