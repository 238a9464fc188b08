"""The form that every timed layer has."""

from collections.abc import Callable

import torch

Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
