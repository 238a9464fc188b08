"""The function between an expert's two GEMMs."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from metashuffle_kernels.checks import check_choice
from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.options import ACTIVATIONS, Activation

_SILU, _GELU, _GELU_TANH, _RELU2 = constants(
    *map(ACTIVATIONS.index, ("silu", "gelu", "gelu_tanh", "relu2"))
)
_LINEAR = tl.constexpr(-1)
_LOG2_E = tl.constexpr(math.log2(math.e))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_TANH_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))


class Nonlinearity(NamedTuple):
    KIND: tl.constexpr  # an index into ACTIVATIONS, or _LINEAR
    LIMIT: tl.constexpr  # 0 for none


LINEAR = Nonlinearity(_LINEAR, tl.constexpr(0.0))


def as_nonlinearity(activation: Activation) -> Nonlinearity:
    check_choice("activation", activation.name, ACTIVATIONS)
    return Nonlinearity(
        *constants(ACTIVATIONS.index(activation.name), float(activation.limit or 0))
    )


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, rule: Nonlinearity) -> tl.tensor:
    """An activation without a gate reads only `up`. Comparisons, unlike max, pass a NaN on."""
    if rule.LIMIT > 0:
        gate = tl.where(gate > rule.LIMIT, rule.LIMIT, gate)
        up = tl.where(up > rule.LIMIT, rule.LIMIT, tl.where(up < -rule.LIMIT, -rule.LIMIT, up))
    if rule.KIND == _SILU:
        factor = _times_sigmoid(gate, gate)
    elif rule.KIND == _GELU:
        factor = gate * (0.5 + 0.5 * tl.erf(gate * _SQRT_HALF))
    elif rule.KIND == _GELU_TANH:
        factor = _times_sigmoid(gate, gate * (1 + 0.044715 * gate * gate) * _TANH_SLOPE)
    elif rule.KIND == _RELU2:
        factor = tl.where(up < 0, 0.0, up)
    else:
        tl.static_assert(rule.KIND == _LINEAR, "this activation has no kernel")
        factor = 1.0
    return factor * up


@triton.jit
def _times_sigmoid(value: tl.tensor, argument: tl.tensor) -> tl.tensor:
    # A squared reciprocal root takes half the instructions of a division.
    root = tl.rsqrt(1 + tl.exp2(argument * -_LOG2_E))
    return value * root * root
