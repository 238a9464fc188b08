"""What a test server needs for LoRA adapters. Each is named by a number, and 0 stands for none."""

import copy
import functools
from pathlib import Path

from vllm_server import Server


def lora_options(folders: dict[int, Path], slots: int, in_memory: int) -> list[str]:
    return [
        *("--enable-lora", "--max-loras", str(slots), "--max-cpu-loras", str(in_memory)),
        *("--lora-modules", *(f"adapter-{number}={path}" for number, path in folders.items())),
        *("--worker-extension-cls", "vllm_lora_probe.Probe"),
    ]


def under(server: Server, number: int) -> Server:
    """The same server, whose completions ask for this adapter."""
    view = copy.copy(server)
    if number:
        view.complete = functools.partial(server.complete, model=f"adapter-{number}")
    return view
