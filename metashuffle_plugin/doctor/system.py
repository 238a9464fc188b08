"""The packages that the kernels stand on, and the GPU."""

import importlib
import os
import platform
import re
import shutil

from metashuffle_plugin.doctor.finding import Finding
from metashuffle_plugin.hosts.engines import installed
from metashuffle_plugin.plain_text import one_line

_OLDEST = {"torch": (2, 11), "triton": (3, 6)}


def series(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def packages() -> list[Finding]:
    detail = f"{installed('metashuffle') or 'not installed'}, on Python {platform.python_version()}"
    return [Finding("metashuffle", "ok", detail), *map(_package, _OLDEST)]


def gpu() -> Finding:
    import torch

    if torch.version.hip:
        return Finding("GPU", "problem", "torch is built for ROCm", "use an NVIDIA GPU")
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        detail = (
            f"{torch.cuda.device_count()} × {card.name}, compute capability {card.major}."
            f"{card.minor}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
        )
        return Finding("GPU", "ok", detail)
    if shutil.which("nvidia-smi") is None:
        fix = "use a machine with an NVIDIA GPU and its driver; in Docker, pass --gpus all"
        return Finding("GPU", "absent", "no NVIDIA driver found", fix)
    if torch.version.cuda is None:
        return Finding("GPU", "problem", "torch is built without CUDA", "install a CUDA build")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return Finding("GPU", "absent", f"none in CUDA_VISIBLE_DEVICES={visible}", "unset it")
    fix = f"run nvidia-smi, and install a driver for CUDA {torch.version.cuda} if it shows less"
    return Finding("GPU", "problem", "there is a driver, but torch finds no GPU", fix)


def _package(name: str) -> Finding:
    fix = "pip install '{}>={}.{}'".format(name, *_OLDEST[name])
    try:
        version = str(importlib.import_module(name).__version__)
    except Exception as error:
        return Finding(name, "problem", f"it does not load ({one_line(error)})", fix)
    if series(version) < _OLDEST[name]:
        return Finding(name, "problem", f"{version} is too old", fix)
    return Finding(name, "ok", version)
