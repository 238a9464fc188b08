"""Weight formats, each in the module of its name, where it is called FORMAT."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

import torch

from metashuffle_kernels.checks import check_choice
from metashuffle_kernels.formats.base import Format
from metashuffle_kernels.limits import FLOAT_DTYPES, FP8

_BY_DTYPE = dict.fromkeys(FLOAT_DTYPES, "plain") | {FP8: "fp8"}


@cache
def find(name: str | None, stored: torch.dtype) -> type[Format]:
    """The format of this name, or else the one that weights of this dtype have by default.

    Importing a jitted function fixes whether it is interpreted, so formats load when first used.
    """
    if name is None and stored not in _BY_DTYPE:
        raise TypeError(f"w2 must have dtype {' or '.join(map(str, _BY_DTYPE))}, got {stored}")
    name = name or _BY_DTYPE[stored]
    modules = {
        each.name: import_module(f"{__name__}.{each.name}") for each in iter_modules(__path__)
    }
    check_choice("format", name, [key for key in modules if hasattr(modules[key], "FORMAT")])
    return modules[name].FORMAT
