"""Argument checks whose errors name the argument, its value and what was expected."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")


def check_int(name: str, value: int, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_tensor(
    name: str,
    tensor: Any,
    shape: Sequence[int | str] | None,
    dtypes: Collection[torch.dtype] | None,
    device: torch.device | None = None,
    count: int | None = None,
) -> None:
    """A letter in `shape` is any size. None is any shape, dtype, device or count of values."""
    check_type(name, tensor, torch.Tensor)
    if type(tensor) is not torch.Tensor and not torch.compiler.is_compiling():
        _check_plain(name, tensor)
    if shape is not None and not _fits(tensor.shape, shape):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")
    if dtypes is not None and tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must have dtype {wanted}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; move it to {device}")
    if count is not None and tensor.numel() != count:
        wanted = "one value" if count == 1 else f"{count} values"
        raise ValueError(f"{name} must hold {wanted}, got shape {list(tensor.shape)}")


def flat_values(
    name: str,
    tensor: torch.Tensor | None,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    count: int = 1,
) -> torch.Tensor | None:
    """Check an optional argument of any shape, and return it as [count]."""
    if tensor is None:
        return None
    check_tensor(name, tensor, None, dtypes, device, count)
    return tensor.reshape(count)


def check_dense_rows(name: str, tensor: torch.Tensor) -> None:
    if tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
        raise ValueError(
            f"{name} is used in place and needs stride 1 in its last dimension, got strides "
            f"{tensor.stride()}; pass {name}.contiguous()"
        )


def check_buffer(name: str, buffer: torch.Tensor) -> None:
    if not buffer.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {buffer.stride()}")
    if buffer.data_ptr() % 16:
        raise ValueError(f"{name} must start on a 16-byte boundary, got {buffer.data_ptr():#x}")


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the spans of memory of two tensors meet."""
    return meets(a, b.data_ptr(), _span(b))


def meets(tensor: torch.Tensor, address: int, size: int) -> bool:
    """Whether a tensor's span of memory meets the `size` bytes at `address`."""
    if (distance := tensor.data_ptr() - address) >= size or size == 0:
        return False
    return _span(tensor) > max(-distance, 0)


def _span(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():  # as is any empty one
        return tensor.nbytes
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return (sum((size - 1) * stride for size, stride in sizes) + 1) * tensor.itemsize


def _check_plain(name: str, tensor: torch.Tensor) -> None:
    """A subclass that dispatches for itself reports a dtype and an address that hold no values."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not is_fake(
        tensor
    ):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, whose values the kernels cannot read; pass a "
            "plain tensor, dequantised or local to this rank"
        )


def _fits(actual: Sequence[int], wanted: Sequence[int | str]) -> bool:
    if len(actual) != len(wanted):
        return False
    return all(isinstance(w, str) or a == w for a, w in zip(actual, wanted, strict=True))
