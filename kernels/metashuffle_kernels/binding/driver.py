"""What we need of the CUDA driver's API, by the declarations in cuda.h."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

TENSOR_MAP_BYTES = 128
_INVALID_VALUE = 1
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType, by size
_L2_PROMOTION_128B = 2
_RELAXED = 2  # a CUstreamCaptureMode


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint)),
        *(("stream", c_void_p), ("attributes", c_void_p), ("attribute_count", c_uint)),
    )


class KernelNode(ctypes.Structure):
    _fields_ = (
        *(("function", c_void_p), ("grid", c_uint * 3), ("block", c_uint * 3)),
        *(("shared_bytes", c_uint), ("parameters", c_void_p), ("unused", c_void_p * 3)),
    )


_CHAINED = _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))


class MapLayout(NamedTuple):
    """A tensor map but for its address. Axes run as in torch, and strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    item_bytes: int
    swizzle: int  # a CUtensorMapSwizzle


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int, what: str) -> None:
    if status:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status} in {what}: {(text.value or b'').decode()}")


def call(function: str, *arguments: object) -> None:
    check(getattr(library(), function)(*arguments), function)


def current_context() -> c_void_p:
    call("cuCtxGetCurrent", byref(context := c_void_p()))
    return context


@contextmanager
def beside_captures() -> Iterator[None]:
    """Permits calls that would otherwise spoil the capture of any stream, on any thread."""
    call("cuThreadExchangeStreamCaptureMode", byref(mode := c_int(_RELAXED)))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def launch_config(grid: tuple[int, ...], compiled: Any) -> LaunchConfig:
    """`compiled` is a Triton kernel's metadata."""
    sizes = ((*grid, 1, 1)[:3], (32 * compiled.num_warps, 1, 1), compiled.shared)
    return LaunchConfig(*sizes, None, ctypes.addressof(_CHAINED), compiled.launch_pdl)


def kernel_node(function: int, config: LaunchConfig, parameters: ctypes.Array[Any]) -> KernelNode:
    """The same launch, for a graph. It points at `parameters`, which the caller must keep."""
    sizes = (config.grid, config.block, config.shared_bytes)
    return KernelNode(function, *sizes, ctypes.addressof(parameters))


def edge(chained: bool) -> ctypes.Array[Any]:
    """A CUgraphEdgeData: its two ports and its type, where 1 is programmatic, and padding."""
    return (ctypes.c_ubyte * 8)(chained, 0, chained)


@cache
def parameter_sizes(function: int) -> list[int] | None:
    """In bytes. None from a driver older than CUDA 12.4, which does not tell."""
    if not hasattr(library(), "cuFuncGetParamInfo"):
        return None
    sizes: list[int] = []
    while True:
        place = (c_void_p(function), c_size_t(len(sizes)))
        status = library().cuFuncGetParamInfo(*place, byref(c_size_t()), byref(size := c_size_t()))
        if status == _INVALID_VALUE:  # past the last
            return sizes
        check(status, "cuFuncGetParamInfo")
        sizes.append(size.value)


class TensorMap:
    """A CUtensorMap for loads, which fill what lies outside the tensor with zeros."""

    def __init__(self, layout: MapLayout) -> None:
        self._layout, self._points_at = layout, 0
        self._memory = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        skipped = -ctypes.addressof(self._memory) % TENSOR_MAP_BYTES
        self.words = (c_uint64 * (TENSOR_MAP_BYTES // 8)).from_buffer(self._memory, skipped)
        last = sum((n - 1) * stride for n, stride in zip(layout.shape, layout.strides, strict=True))
        # Drivers up to CUDA 13.1 set a flag that is wrong for a small tensor. Triton clears it too.
        self._mends = last * layout.item_bytes + 1 < 128 << 10 and _version() <= 13010

    def point_at(self, address: int) -> None:
        if address == self._points_at:
            return
        if self._points_at:
            status = library().cuTensorMapReplaceAddress(self.words, c_void_p(address))
        else:
            status = self._encode(address)
        check(status, "a tensor map")
        self._points_at = address
        if self._mends:
            self.words[1] &= ~(1 << 21)

    def _encode(self, address: int) -> int:
        shape, strides, box, item_bytes, swizzle = self._layout
        rank, outer = len(shape), [stride * item_bytes for stride in strides[-2::-1]]
        sizes = (c_uint64 * rank)(*shape[::-1]), (c_uint64 * rank)(*outer)
        steps = (c_uint * rank)(*box[::-1]), (c_uint * rank)(*[1] * rank)
        tensor = (_UNSIGNED_TYPES[item_bytes], rank, c_void_p(address))
        options = (0, swizzle, _L2_PROMOTION_128B, 0)  # no interleave, and no NaN fill
        return library().cuTensorMapEncodeTiled(self.words, *tensor, *sizes, *steps, *options)


@cache
def _version() -> int:
    call("cuDriverGetVersion", byref(version := c_int()))
    return version.value
