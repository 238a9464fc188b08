"""What a provider is."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

import torch

from metashuffle_kernels.problem import Batch, Kind, Problem
from metashuffle_kernels.weights import ExpertWeights


class Provider(ABC):
    """One implementation of the layer, for one problem. It keeps no tensor between calls."""

    name: str
    summary: str  # for the log

    def __init__(self, problem: Problem, max_tokens: int) -> None:
        self.problem = problem
        self.max_tokens = max_tokens
        self.warm: set[Kind] = set()

    @classmethod
    @abstractmethod
    def refusal(cls, problem: Problem) -> str | None:
        """Why this provider cannot serve the problem, or None if it can."""

    def warm_up(self, weights: ExpertWeights, example: Batch) -> None:
        if (kind := example.kind) not in self.warm:
            self._build(weights, example)
            self.warm.add(kind)

    def run(self, weights: ExpertWeights, batch: Batch) -> None:
        """Write every element of `batch.out`. The batch has at least one token."""
        self.warm_up(weights, batch)
        self._run(weights, batch)

    @abstractmethod
    def workspace_bytes(self, tokens: int) -> int:
        """The scratch memory of any call of up to `tokens` tokens."""

    @abstractmethod
    def _build(self, weights: ExpertWeights, example: Batch) -> None:
        """Compile and load all that calls like `example` need, whatever their T."""

    @abstractmethod
    def _run(self, weights: ExpertWeights, batch: Batch) -> None:
        """Serve a batch of a kind that has been built."""


def layout_of(weights: ExpertWeights, *tables: torch.Tensor | None) -> Hashable:
    """All that kernels are compiled for: the tensors, but for their addresses and values."""
    return tuple(
        (t.dtype, t.shape, t.stride(), t.device, t.data_ptr() % 16)
        if isinstance(t, torch.Tensor)
        else None
        for t in (*vars(weights).values(), *tables)
    )


def usual_kind(router_dtype: torch.dtype) -> Kind:
    """An unquantised input, with logits or else with ids and float32 weights."""
    return Kind(router_dtype, None if router_dtype.is_floating_point else torch.float32)


def example_batch(problem: Problem, router_dtype: torch.dtype) -> Batch:
    """One token of zeros, of the usual kind."""

    def zeros(columns: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(1, columns, dtype=dtype, device=problem.device)

    x, kind = zeros(problem.hidden, problem.dtype), usual_kind(router_dtype)
    batch = Batch(x, torch.empty_like(x, dtype=problem.out_dtype))
    if kind.weights is None:
        return batch._replace(logits=zeros(problem.global_experts, kind.router))
    top_k = problem.routing.top_k
    return batch._replace(ids=zeros(top_k, kind.router), weights=zeros(top_k, kind.weights))
