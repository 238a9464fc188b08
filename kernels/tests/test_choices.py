"""Launch choices come from a model of the problem, so they must suit shapes in no list."""

import os

import pytest
import torch
from sweep import sweep

from metashuffle_kernels.tuning.target import target_of


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it needs the GPU to itself")
def test_an_unusual_shape_is_within_a_tenth_of_the_best_choice():
    if not target_of(torch.device("cuda")).architecture:
        pytest.skip("needs a Hopper GPU")
    sizes, ratios = [1, 3, 10, 40, 200, 700, 2500, 8192], {}
    for tokens, times in zip(sizes, sweep(60, 4, 2048, 704, "bf16", sizes), strict=True):
        ratios[tokens] = round(times[""] / min(times.values()), 3)
    print("our choice's time over the best, by T:", ratios)
    assert max(ratios.values()) <= 1.1
