"""The ways through the layer, each in the module that a launch choice names.

A path has two functions. `buffers` takes its scratch memory, and `launches` lists its stages.
"""

from importlib import import_module
from types import ModuleType

import torch

from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.problem import Call, Problem
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.tuning.choice import Choice


def forward(problem: Problem, choice: Choice, call: Call) -> list[Launch]:
    path, scratch = _path(choice.path), Scratch(call.out.device, call.workspace)
    buffers = path.buffers(problem, choice, len(call.out), scratch)
    return path.launches(problem, choice, call, buffers)


def workspace_bytes(problem: Problem, choice: Choice, tokens: int) -> int:
    _path(choice.path).buffers(problem, choice, tokens, scratch := Scratch(torch.device("meta")))
    return scratch.taken


def _path(name: str) -> ModuleType:
    """Gluon is experimental. If a path that uses it fails to import, the others still serve."""
    return import_module(f"{__name__}.{name}")
