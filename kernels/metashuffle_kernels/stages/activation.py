"""The function between an expert's two GEMMs. A new one joins here and in options.ACTIVATIONS."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from metashuffle_kernels.options import ACTIVATIONS, Activation
from metashuffle_kernels.stages.launch import constants

_LOG2_E = tl.constexpr(math.log2(math.e))
_SILU = tl.constexpr(ACTIVATIONS.index("silu"))


class Gate(NamedTuple):
    KIND: tl.constexpr  # an index into ACTIVATIONS
    LIMIT: tl.constexpr  # 0 for none


def as_gate(activation: Activation) -> Gate:
    return Gate(*constants(ACTIVATIONS.index(activation.name), float(activation.limit or 0)))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, rule: Gate) -> tl.tensor:
    if rule.LIMIT > 0:
        # Comparisons, unlike min and max, pass a NaN on.
        gate = tl.where(gate > rule.LIMIT, rule.LIMIT, gate)
        up = tl.where(up > rule.LIMIT, rule.LIMIT, tl.where(up < -rule.LIMIT, -rule.LIMIT, up))
    tl.static_assert(rule.KIND == _SILU)
    # The sigmoid as a squared reciprocal root, which takes half the instructions of a division.
    root = tl.rsqrt(1 + tl.exp2(gate * -_LOG2_E))
    return gate * root * root * up
