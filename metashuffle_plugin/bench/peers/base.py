"""The form that every timed layer has."""

from collections.abc import Callable

import torch

import metashuffle_kernels as ms
from metashuffle_plugin.bench.cases import Case

Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Builder = Callable[[Case, ms.ExpertWeights], Layer]
