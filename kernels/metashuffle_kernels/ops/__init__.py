"""The layer's building blocks, with the names, arguments and results of FBGEMM GenAI's."""

from metashuffle_kernels.ops.gemm import grouped_gemm, grouped_gemm_fp8_rowwise
from metashuffle_kernels.ops.regrouping import combine_shuffling, split_shuffling
from metashuffle_kernels.ops.rows import (
    gather_along_first_dim,
    gather_scale_dense_tokens,
    gather_scale_quant_dense_tokens,
    quantize_fp8_row,
    silu_mul,
    silu_mul_quant,
)
from metashuffle_kernels.ops.scattering import (
    scatter_add_along_first_dim,
    scatter_add_dense_tokens,
    scatter_add_padded_tokens,
)
from metashuffle_kernels.ops.shuffling import index_shuffling

__all__ = [
    "combine_shuffling",
    "gather_along_first_dim",
    "gather_scale_dense_tokens",
    "gather_scale_quant_dense_tokens",
    "grouped_gemm",
    "grouped_gemm_fp8_rowwise",
    "index_shuffling",
    "quantize_fp8_row",
    "scatter_add_along_first_dim",
    "scatter_add_dense_tokens",
    "scatter_add_padded_tokens",
    "silu_mul",
    "silu_mul_quant",
    "split_shuffling",
]
