"""What a provider is."""

from abc import ABC, abstractmethod

import torch

from metashuffle_kernels.problem import Batch, Problem
from metashuffle_kernels.weights import ExpertWeights


class Provider(ABC):
    """One implementation of the layer, for one problem. It keeps no tensor between calls."""

    name: str
    summary: str  # for the log

    def __init__(self, problem: Problem, max_tokens: int) -> None:
        self.problem = problem
        self.max_tokens = max_tokens
        self.router_dtypes: set[torch.dtype] = set()  # that a layer's constructor has warmed up

    @classmethod
    @abstractmethod
    def refusal(cls, problem: Problem) -> str | None:
        """Why this provider cannot serve the problem, or None if it can."""

    @abstractmethod
    def warm_up(self, weights: ExpertWeights, example: Batch) -> None:
        """Compile and load all that calls like `example` need, whatever their T."""

    @abstractmethod
    def workspace_bytes(self, tokens: int) -> int:
        """The scratch memory of any call of up to `tokens` tokens."""

    @abstractmethod
    def run(self, weights: ExpertWeights, batch: Batch) -> None:
        """Write every element of `batch.out`. The batch has at least one token."""


def example_batch(problem: Problem, router_dtype: torch.dtype) -> Batch:
    """One token of zeros, with logits or with ids according to `router_dtype`."""

    def zeros(columns: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(1, columns, dtype=dtype, device=problem.device)

    x = zeros(problem.hidden, problem.dtype)
    batch = Batch(x, torch.empty_like(x))
    if router_dtype.is_floating_point:
        return batch._replace(logits=zeros(problem.global_experts, router_dtype))
    top_k = problem.routing.top_k
    return batch._replace(ids=zeros(top_k, router_dtype), weights=zeros(top_k, torch.float32))
