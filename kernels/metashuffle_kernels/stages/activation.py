"""The function between an expert's two GEMMs."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from metashuffle_kernels.checks import check_choice
from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.options import ACTIVATIONS, Activation

_SILU, _GELU, _GELU_TANH, _RELU2, _SWIGLUSTEP, _SITU = constants(
    *map(ACTIVATIONS.index, ("silu", "gelu", "gelu_tanh", "relu2", "swiglustep", "situ"))
)
_LINEAR = tl.constexpr(-1)
_LOG2_E = tl.constexpr(math.log2(math.e))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_TANH_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))


class Nonlinearity(NamedTuple):
    KIND: tl.constexpr  # an index into ACTIVATIONS, or _LINEAR
    ALPHA: tl.constexpr
    BETA: tl.constexpr
    # Each is 0 for none.
    LIMIT: tl.constexpr
    GATE_CAP: tl.constexpr
    UP_CAP: tl.constexpr


LINEAR = Nonlinearity(_LINEAR, *constants(1.0, 0.0, 0.0, 0.0, 0.0))


def as_nonlinearity(activation: Activation) -> Nonlinearity:
    check_choice("activation", activation.name, ACTIVATIONS)
    bounds = (activation.limit, activation.gate_cap, activation.up_cap)
    numbers = (float(number or 0) for number in (activation.alpha, activation.beta, *bounds))
    return Nonlinearity(*constants(ACTIVATIONS.index(activation.name), *numbers))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, rule: Nonlinearity) -> tl.tensor:
    """An activation without a gate reads only `up`. Comparisons, unlike max, pass a NaN on."""
    if rule.LIMIT > 0:
        if rule.KIND != _SWIGLUSTEP:
            gate = tl.where(gate > rule.LIMIT, rule.LIMIT, gate)
        up = tl.where(up > rule.LIMIT, rule.LIMIT, tl.where(up < -rule.LIMIT, -rule.LIMIT, up))
    if rule.UP_CAP > 0:
        up = _capped(up, rule.UP_CAP)
    if rule.BETA != 0:
        up = up + rule.BETA
    if rule.KIND == _SILU:
        factor = _times_sigmoid(gate, gate if rule.ALPHA == 1 else gate * rule.ALPHA)
    elif rule.KIND == _GELU:
        factor = gate * (0.5 + 0.5 * tl.erf(gate * _SQRT_HALF))
    elif rule.KIND == _GELU_TANH:
        factor = _times_sigmoid(gate, gate * (1 + 0.044715 * gate * gate) * _TANH_SLOPE)
    elif rule.KIND == _RELU2:
        factor = tl.where(up < 0, 0.0, up)
    elif rule.KIND == _SWIGLUSTEP:
        factor = _times_sigmoid(gate, gate)
        factor = tl.where(factor > rule.LIMIT, rule.LIMIT, factor)
    elif rule.KIND == _SITU:
        factor = _times_sigmoid(_capped(gate, rule.GATE_CAP), gate)
    else:
        tl.static_assert(rule.KIND == _LINEAR, "this activation has no kernel")
        factor = 1.0
    return factor * up


@triton.jit
def _times_sigmoid(value: tl.tensor, argument: tl.tensor) -> tl.tensor:
    # A squared reciprocal root takes half the instructions of a division.
    root = tl.rsqrt(1 + tl.exp2(argument * -_LOG2_E))
    return value * root * root


@triton.jit
def _capped(value: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP · tanh(value / CAP). Near zero, 2 · sigmoid(2z) - 1 cancels, and the series serves."""
    z = value * (1 / CAP)
    square = z * z
    series = 1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 16, value * series, (_times_sigmoid(2.0, z + z) - 1) * CAP)
