"""Corrections to the narrow floats of Triton's interpreter.

Its bfloat16 dot multiplies bit patterns, its cast to bfloat16 truncates, and its cast to e4m3
loses a carry into the exponent. Here torch does those conversions instead.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_TORCH = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}
_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def _convert(data, source, target, _rounding=None):
    raw = torch.from_numpy(np.array(data, order="C").reshape(-1).view(np.uint8))
    values = raw.view(_TORCH[source]).float()
    if target == tl.float8e4nv:
        values = values.clamp(-448, 448)  # the GPU's cast saturates
    values = values.to(_TORCH[target])
    return values.view(_BITS[values.itemsize]).numpy().reshape(data.shape)


def _dot(_builder, a, b, acc, *_precision):
    a, b = (_convert(t.data, t.dtype.scalar, tl.float32).view(np.float32) for t in (a, b))
    return interpreter.TensorHandle(a @ b + acc.data, acc.dtype.scalar)


def _skip_repatching(call):
    """Most of the interpreter's time goes into patching triton.language anew for each helper."""

    def fast_call(function, *args, **kwargs):
        if function.fn.__module__.startswith("metashuffle_kernels"):
            return function.rewrite()(*args, **kwargs)
        return call(function, *args, **kwargs)

    return fast_call


def apply():
    function = interpreter.InterpretedFunction
    function.__call__ = _skip_repatching(function.__call__)
    interpreter._convert_float = _convert
    interpreter.InterpreterBuilder.create_dot = _dot
