"""The layer on our Triton kernels, tuned for the GPU or portable."""

from collections.abc import Callable
from functools import cache
from typing import ClassVar

import torch

from metashuffle_kernels import paths, tuning
from metashuffle_kernels.binding.launcher import Launcher
from metashuffle_kernels.limits import FP8
from metashuffle_kernels.paths import batched
from metashuffle_kernels.problem import Call, Problem, batched_example
from metashuffle_kernels.providers.base import Provider
from metashuffle_kernels.stages import launch
from metashuffle_kernels.stages.operands import tma_can_read
from metashuffle_kernels.tuning.choice import Choice, Sorted
from metashuffle_kernels.tuning.target import capability, target_of


class PortableProvider(Provider):
    name = "triton-portable"
    summary = "portable Triton kernels"
    tuned: ClassVar[bool] = False

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._target = target_of(problem.device, self.tuned)
        self._regular = False
        self._launcher = Launcher(problem.device, self._target.chained, self._launches)
        self._choice = cache(self._choose)
        self._batched_choice = cache(self._choose_batched)
        self._workspace_bytes = cache(self._largest_workspace)

    @classmethod
    def refusal(cls, problem: Problem) -> str | None:
        return kernel_refusal(problem.device, problem.format.stored == FP8)

    def _build(self, example: Call) -> None:
        matrices = (example.parameters.weights.w13, example.parameters.weights.w2)
        self._regular = all(w.is_contiguous() and tma_can_read(w) for w in matrices)
        if launch.INTERPRETED:
            return
        routed, chained = example.batch.counts is None, self._target.chained
        chains = self._routed_chains(example) if routed else [self._batched_chain(example)]
        with torch.cuda.device_of(example.out):
            launch.compile_all([step for chain in chains for step in chain], chained)
            for chain in chains:
                launch.run(chain, chained)
            self._launcher.admit([step for chain in chains for step in chain])

    def _routed_chains(self, example: Call) -> list[list[launch.Launch]]:
        """T is no part of a compiled kernel, so one padding row takes each choice everywhere."""
        out = torch.empty_like(example.out[:1])
        mask = torch.ones(1, dtype=torch.bool, device=out.device)
        batch = example.batch.rows(slice(1))._replace(padding_mask=mask)
        call, most = Call(example.parameters, batch, out), self.problem.spec.max_tokens
        adapted = batch.adapter_ids is not None
        made = (self._choice(tokens, batch.x_group, adapted) for tokens in tuning.buckets(most))
        return [paths.forward(self.problem, choice, call) for choice in dict.fromkeys(made)]

    def _batched_chain(self, example: Call) -> list[launch.Launch]:
        """Nor is M, so one uncounted row for each expert does."""
        x_scales = 0 if example.batch.x_scale is None else example.batch.x_scale.shape[2]
        call = batched_example(self.problem, example.parameters, x_scales)
        return batched.forward(self.problem, self._batched_choice(call.batch.x_group), call)

    def workspace_bytes(self, tokens: int) -> int:
        return self._workspace_bytes(tokens)

    def bind(self, call: Call) -> Callable[[Call], None]:
        self.warm_up(call)
        return self._launcher.bind(call)

    def _run(self, call: Call) -> None:
        self._launcher.run(call)

    def _launches(self, call: Call) -> list[launch.Launch]:
        x_group, adapted = call.batch.x_group, call.batch.adapter_ids is not None
        if call.batch.counts is not None:
            return batched.forward(self.problem, self._batched_choice(x_group), call)
        choice = self._choice(tuning.bucket(len(call.out)), x_group, adapted)
        return paths.forward(self.problem, choice, call)

    def _choose(self, tokens: int, x_group: int, adapted: bool) -> Choice:
        choice = tuning.choose(self.problem, self._target, tokens, self._regular, x_group)
        return tuning.with_adapters(choice, self.problem, tokens) if adapted else choice

    def _choose_batched(self, x_group: int) -> Sorted:
        return tuning.choose_batched(self.problem, self._target, self._regular, x_group)

    def _largest_workspace(self, tokens: int) -> int:
        """A smaller batch can need more, under another choice, so take the most of any."""
        problem, adapted = self.problem, self.problem.adapter_slots > 0
        return max(
            paths.workspace_bytes(problem, self._choice(size, group, adapted), min(size, tokens))
            for size in tuning.buckets(tokens)
            for group in ((0, 32) if problem.quantizes and not problem.spec.force else (0,))
        )


class TunedProvider(PortableProvider):
    name = "triton"
    summary = "Triton kernels tuned for Hopper"
    tuned = True

    @classmethod
    def refusal(cls, problem: Problem) -> str | None:
        if not target_of(problem.device).architecture or launch.INTERPRETED:
            return "it needs a Hopper GPU"
        return "it has no float32 kernels" if problem.operand_dtype == torch.float32 else None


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
