"""What launch choices need to know about a GPU."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch


class Target(NamedTuple):
    architecture: int  # such as 90, if this package has rules for it; otherwise 0
    sms: int
    slow_memory: bool = False  # under 4 TB/s, like an H100's and unlike an H200's

    @property
    def rules(self) -> ModuleType:
        return import_module(_module(self.architecture))

    @property
    def chained(self) -> bool:
        return self.architecture >= 90


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def has_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or capability(device) >= (8, 9)


@cache
def target_of(device: torch.device, tuned: bool = True) -> Target:
    if device.type != "cuda":
        return Target(0, sms=16)  # for Triton's interpreter, where this only shapes the choices
    major, minor = capability(device)
    architecture = 10 * major + minor if tuned else 0
    gpu = torch.cuda.get_device_properties(device)
    bytes_per_second = 2e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8  # kHz, double rate
    architecture = architecture if find_spec(_module(architecture)) else 0
    return Target(architecture, gpu.multi_processor_count, slow_memory=bytes_per_second < 4e12)


def _module(architecture: int) -> str:
    return f"{__package__}.sm{architecture}" if architecture else f"{__package__}.portable"
