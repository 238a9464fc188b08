"""What launch choices need to know about a GPU."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

import torch


class Target(NamedTuple):
    hopper: bool  # use TMA, WGMMA and chained launches
    sms: int


# CPU tensors run in Triton's interpreter, where this only shapes the launch choices.
_INTERPRETER = Target(hopper=False, sms=16)


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


@cache
def target_of(device: torch.device, tuned: bool = True) -> Target:
    if device.type != "cuda":
        return _INTERPRETER
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    return Target(tuned and capability(device) == (9, 0), sms)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
