"""How far a result may lie from the float32 reference, for every test of the layer's output."""

from typing import NamedTuple

import torch


class Tolerance(NamedTuple):
    worst: float  # relative L2 error of any row
    mean: float  # of those errors
    gain: float  # error in the size of the whole output, once the noise has averaged out


# In FP8 the reference leaves activations unquantised, which costs a row about 0.05. That would hide
# a wrong scale, which the gain shows: noise is not correlated with the result.
TOLERANCE = {
    "fp32": Tolerance(1e-5, 5e-6, 1e-6),
    "fp16": Tolerance(2e-3, 1e-3, 2e-4),
    "bf16": Tolerance(1.2e-2, 6e-3, 2e-3),
    "fp8": Tolerance(0.2, 0.075, 0.01),
}
# Of each element, on inputs that are exact in every precision: a few roundings to bfloat16.
EXACT = 1e-2
# Of a sum that stays clear of the tensor cores' short accumulator.
PRECISE = 5e-3
# An engine's block, against weights that were never quantised: its worst row, and its gain.
BLOCK, BLOCK_GAIN = {"bf16": 0.02, "fp8": 0.13}, 0.02
# Two servers' log-probabilities, in the terms of `logprobs.Agreement`. Two FP8 backends round
# activations differently.
SERVED_ERROR, SERVED_GAIN, SERVED_STRAYS = {"bf16": 0.04, "fp8": 0.15}, 0.02, 0.1


def row_errors(got, want):
    """NaN where any value is. A row that should be zero must be exactly zero."""
    assert got.shape == want.shape
    return (got.float() - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)


def worst_row(got, want):
    return row_errors(got, want).max().item()


def assert_gain_close(got, want, precision, slack=1):
    """Rows count equally. A few of them leave some of their noise, so the bound grows."""
    tolerance, lengths = TOLERANCE[precision.split("-")[0]], want.square().sum(dim=1)
    counted = lengths > lengths.mean() / 100
    if counted.any():
        gains = (got.float() * want).sum(dim=1)[counted] / lengths[counted]
        bound = tolerance.gain + tolerance.mean / len(gains.unique()) ** 0.5
        assert abs(gains.mean().item() - 1) < slack * bound, f"a gain of {gains.mean():.4f}"


def assert_rows_close(got, want, precision, slack=1):
    """`slack` is for a side that has errors of its own, such as a host's shared expert."""
    errors, tolerance = row_errors(got, want), TOLERANCE[precision.split("-")[0]]
    assert errors.max().item() < slack * tolerance.worst
    assert errors.mean().item() < slack * tolerance.mean
    assert_gain_close(got, want, precision, slack)


def assert_exact(got, want):
    torch.testing.assert_close(got.float(), want, rtol=EXACT, atol=0)
