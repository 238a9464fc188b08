"""A launch's arguments as the parameters of its compiled kernel, by Triton's calling convention."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from triton.compiler import CompiledKernel

from metashuffle_kernels.binding import driver
from metashuffle_kernels.stages.launch import Launch

_INTEGER_BYTES = {"i32": 4, "i64": 8}  # any other scalar gets a size that no driver confirms


class Parameter(NamedTuple):
    size: int  # in bytes
    value: int | torch.Tensor  # an integer, or the tensor that it points at
    layout: driver.MapLayout | None = None  # if it is a tensor map


def parameters_of(launch: Launch, kernel: CompiledKernel) -> list[Parameter]:
    """Tuples are flattened, and what was compiled in is left out."""
    maps, parameters = iter(kernel.metadata.tensordesc_meta or ()), []
    for kind, path in _leaves_of(kernel):
        value: Any = launch.args
        for index in path:
            value = value[index]
        if kind.startswith("tensordesc"):
            parameters += _tensor_map(value, next(maps))
        else:
            size = 8 if kind.startswith("*") else _INTEGER_BYTES.get(kind, 0)
            parameters.append(Parameter(size, value))
    return [*parameters, Parameter(8, 0), Parameter(8, 0)]  # Triton's scratch, which none uses


def follows_convention(launch: Launch, kernel: CompiledKernel) -> bool:
    """Whether the driver expects the parameters that we would give it."""
    sizes = [parameter.size for parameter in parameters_of(launch, kernel)]
    scratch = kernel.metadata.global_scratch_size + kernel.metadata.profile_scratch_size
    return not scratch and sizes == driver.parameter_sizes(kernel.function)


@cache
def _leaves_of(kernel: CompiledKernel) -> list[tuple[str, tuple[int, ...]]]:
    """The kind of each argument that is passed at run time, and its indices in nested tuples."""

    def leaves(kinds: Any, path: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
        for index, kind in enumerate(kinds):
            if isinstance(kind, tuple):
                yield from leaves(kind, (*path, index))
            elif kind != "constexpr":
                yield kind, (*path, index)

    return [*leaves(kernel.src.signature.values(), ())]


def _tensor_map(descriptor: Any, compiled: dict[str, Any]) -> list[Parameter]:
    shape, strides = tuple(descriptor.shape), tuple(descriptor.strides)
    box = (tuple(compiled["block_size"]), compiled["elem_size"], compiled["swizzle"])
    layout = driver.MapLayout(shape, strides, *box)
    sizes = [*(Parameter(4, size) for size in shape), *(Parameter(8, n) for n in strides)]
    return [Parameter(driver.TENSOR_MAP_BYTES, descriptor.base, layout), *sizes]
