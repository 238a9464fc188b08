"""The layer on our Triton kernels, tuned for Hopper or portable."""

from collections.abc import Hashable
from functools import cache
from typing import ClassVar

import torch
from triton.compiler import CompiledKernel

from metashuffle_kernels import choices, pipeline, scratch
from metashuffle_kernels.problem import Batch, Problem, scale_group
from metashuffle_kernels.providers.base import Provider, layout_of
from metashuffle_kernels.stages import launch
from metashuffle_kernels.stages.gemm import tma_can_read
from metashuffle_kernels.target import capability, on_device, target_of
from metashuffle_kernels.tiling import Choice
from metashuffle_kernels.weights import ExpertWeights


class PortableProvider(Provider):
    name = "triton-portable"
    summary = "portable Triton kernels"
    tuned: ClassVar[bool] = False

    def __init__(self, problem: Problem, max_tokens: int) -> None:
        super().__init__(problem, max_tokens)
        self._target = target_of(problem.device, self.tuned)
        self._buckets = [t for t in choices.BUCKETS if t <= choices.bucket(max_tokens)]
        self._regular = False
        self._kernels: dict[Hashable, list[CompiledKernel]] = {}
        self._choice = cache(self._choose)
        self._workspace_bytes = cache(self._largest_workspace)

    @classmethod
    def refusal(cls, problem: Problem) -> str | None:
        return kernel_refusal(problem.device, problem.fp8)

    def _build(self, weights: ExpertWeights, example: Batch) -> None:
        self._regular = all(
            w.is_contiguous() and tma_can_read(w) for w in (weights.w13, weights.w2)
        )
        if launch.INTERPRETED:
            return
        # T is no part of a compiled kernel, so one padding row takes each choice everywhere.
        out = torch.empty_like(example.out[:1])
        mask = torch.ones(1, dtype=torch.bool, device=out.device)
        batch = example.rows(slice(1))._replace(out=out, padding_mask=mask, workspace=None)
        made = (self._choice(tokens, self._x_group(batch)) for tokens in self._buckets)
        launches = [
            step
            for choice in dict.fromkeys(made)
            for step in pipeline.forward(self.problem, self._target, choice, weights, batch)
        ]
        with on_device(out.device):
            launch.compile_all(launches)
            launch.run(launches)

    def workspace_bytes(self, tokens: int) -> int:
        return self._workspace_bytes(tokens)

    def _run(self, weights: ExpertWeights, batch: Batch) -> None:
        x_group = self._x_group(batch)
        choice = self._choice(choices.bucket(len(batch.x)), x_group)
        # All that Triton specialises on. T is not, and inputs reach the kernels in one layout.
        dtypes = tuple(None if t is None else t.dtype for t in batch)
        in_place = layout_of(weights, batch.expert_map, batch.correction_bias)
        form = (choice, x_group, dtypes, in_place)
        with on_device(batch.x.device):
            launches = pipeline.forward(self.problem, self._target, choice, weights, batch)
            if form in self._kernels and not launch.INTERPRETED:
                launch.run_again(launches, self._kernels[form])
            else:
                self._kernels[form] = launch.run(launches)

    def _x_group(self, batch: Batch) -> int:
        return 0 if batch.x_scale is None else scale_group(self.problem.hidden, batch.x_scale)

    def _choose(self, tokens: int, x_group: int) -> Choice:
        return choices.choose(self.problem, self._target, tokens, self._regular, x_group)

    def _largest_workspace(self, tokens: int) -> int:
        """A smaller batch can need more, under another choice, so take the most of any."""
        return max(
            scratch.workspace_bytes(self.problem, self._choice(size, group), min(size, tokens))
            for size in self._buckets[: self._buckets.index(choices.bucket(tokens)) + 1]
            for group in ((0, 32) if self.problem.fp8 else (0,))
        )


class HopperProvider(PortableProvider):
    name = "triton"
    summary = "Triton kernels tuned for Hopper"
    tuned = True

    @classmethod
    def refusal(cls, problem: Problem) -> str | None:
        if not target_of(problem.device).hopper or launch.INTERPRETED:
            return "it needs a Hopper GPU"
        return "it has no float32 kernels" if problem.weight_dtype == torch.float32 else None


def kernel_refusal(device: torch.device, fp8: bool) -> str | None:
    """Why no Triton kernel of ours can run on the device, or None."""
    if launch.INTERPRETED:
        return None
    if device.type != "cuda" or torch.version.hip:
        return (
            f"its kernels need an NVIDIA GPU, and the tensors are on {device}; "
            "use provider 'torch', or set TRITON_INTERPRET=1 before Python starts"
        )
    major, minor = capability(device)
    if (major, minor) < (8, 0):
        return f"it needs compute capability 8.0, and this GPU has {major}.{minor}"
    if fp8 and (major, minor) < (8, 9):
        return (
            f"FP8 needs compute capability 8.9, and this GPU has {major}.{minor}; use BF16 weights"
        )
    return None
