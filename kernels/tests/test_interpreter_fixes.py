"""Casts and dots give torch's results: in the corrected interpreter, and so on a GPU."""

import pytest
import torch
import triton
import triton.language as tl
from cases import DEVICE, FP8, randn


@triton.jit
def _cast(source, target, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(target + i, tl.load(source + i).to(target.dtype.element_ty))


@triton.jit
def _square(a, out):
    i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + i, tl.dot(tl.load(a + i), tl.load(a + i)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_casts_round_to_nearest(dtype):
    values = randn(4096) * torch.logspace(-4, 2, 4096, device=DEVICE)
    values[0] = 124.99
    got = torch.empty_like(values, dtype=dtype)
    _cast[(1,)](values, got, 4096)
    assert torch.equal(got.float(), values.to(dtype).float())


def test_bfloat16_dot():
    a, out = randn(32, 32, dtype=torch.bfloat16), randn(32, 32)
    _square[(1,)](a, out)
    torch.testing.assert_close(out, a.float() @ a.float(), atol=1e-4, rtol=1e-4)
