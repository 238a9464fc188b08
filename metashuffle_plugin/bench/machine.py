"""The card, the software, and the measured rates from which floors follow."""

import platform
import statistics

import torch

from metashuffle_plugin.bench.operands import Source
from metashuffle_plugin.bench.results import Rate
from metashuffle_plugin.bench.timing import Call, Rotation
from metashuffle_plugin.hosts.engines import installed
from metashuffle_plugin.input_error import InputError

_PACKAGES = (
    *("metashuffle", "torch", "triton", "vllm"),
    *("flashinfer-python", "humming-kernels", "fbgemm-gpu-genai"),
)


def pick_device(cpu: bool) -> torch.device:
    if cpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("no CUDA GPU found; use a machine with one, or try a --shape with --cpu")
    return torch.device("cuda", torch.cuda.current_device())


def card(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU, not a GPU"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()} | {name: installed(name) for name in _PACKAGES}
    return {name: value for name, value in (found | {"cuda": torch.version.cuda}).items() if value}


def measure_rates(device: torch.device) -> dict[Rate, float]:
    """The read bandwidth in TB/s, and the rates of a large dense GEMM in TFLOP/s."""

    def us(call: Call) -> float:
        return statistics.median(Rotation([call] * 4, device).time(9))

    source, gpu = Source(device), device.type == "cuda"
    edge = 8192 if gpu else 128
    memory, matrix = source.normal(8 * edge, edge), source.normal(edge, edge).bfloat16()
    megaflops = 2e-6 * edge**3
    rates: dict[Rate, float] = {
        "read_tbps": 1e-6 * memory.nbytes / us(memory.sum),
        "bf16_tflops": megaflops / us(lambda: matrix @ matrix.T),
    }
    if gpu and torch.cuda.get_device_capability(device) >= (8, 9):
        fp8, scale = source.fp8(edge, edge), source.scales()
        rates["fp8_tflops"] = megaflops / us(
            lambda: torch._scaled_mm(
                fp8, fp8.T, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True
            )
        )
    return rates


def floor_us(rates: dict[Rate, float], flops: int, moved_bytes: int, fp8: bool) -> float:
    """The time to move the bytes or to do the arithmetic, whichever is longer."""
    tflops = rates["fp8_tflops" if fp8 and "fp8_tflops" in rates else "bf16_tflops"]
    return round(1e-6 * max(moved_bytes / rates["read_tbps"], flops / tflops), 2)
