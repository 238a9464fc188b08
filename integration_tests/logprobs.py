"""Collect log-probabilities from a server, and measure how well two servers agree.

A plain difference would drown in two kinds of noise: FP8 rounding, and the few positions where
rounding flips a choice of experts. So the reference server also answers with its experts' output
scaled down and up. That gives, for each position, the direction in which the experts move the
log-probabilities, and their size. Differences are measured along and against that yardstick.
"""

import random
from dataclasses import dataclass

import torch
from tolerances import SERVED_ERROR, SERVED_GAIN, SERVED_STRAYS

# The factors on the experts' output under which the reference answers again.
LOW, HIGH = 0.9, 1.1

# Name: prompt length, prompts in one request, requests.
PREFILLS = {
    "prefill-7": (7, 1, 12),
    "prefill-40": (40, 1, 2),
    "prefill-300": (300, 1, 1),
    "prefill-1500": (1500, 1, 1),
}
DECODES = {"decode-1": (12, 1, 3), "decode-16": (12, 16, 1)}
DECODE_STEPS = 24
PHASES = (*PREFILLS, *DECODES)


def collect(server, vocab: int) -> dict[str, torch.Tensor]:
    """For each phase, the log-probabilities [positions, vocab] of every token."""
    generator = random.Random(0)
    rows: dict[str, list[list[float]]] = {phase: [] for phase in PHASES}
    for phase, (length, together, requests) in (PREFILLS | DECODES).items():
        for _ in range(requests):
            prompts = [generator.choices(range(vocab), k=length) for _ in range(together)]
            if phase in PREFILLS:
                rows[phase] += server.prefill_logprobs(prompts, vocab)
                continue
            answers = server.decode_logprobs(prompts, 1 + DECODE_STEPS, vocab)
            for prompt, (tokens, positions) in zip(prompts, answers, strict=True):
                # The checkpoints count upwards, so every server decodes from the same tokens.
                counted = [(prompt[-1] + 1 + step) % vocab for step in range(1 + DECODE_STEPS)]
                assert tokens == counted, f"{phase}: decoded {tokens}"
                rows[phase] += positions[1:]  # The first is prefill's.
    return {phase: torch.tensor(values) for phase, values in rows.items()}


@dataclass(frozen=True)
class Agreement:
    """Errors are in units of the experts' own effect on the log-probabilities."""

    gain: float  # The size of the experts' output, next to the reference's; median of positions.
    error: float  # The median error of a position.
    strays: float  # The share of positions with an error above one half.
    mean_difference: float  # In nats, over all tokens but the likeliest.

    def holds(self, precision: str) -> bool:
        largest_error = SERVED_ERROR["bf16" if precision == "bf16" else "fp8"]
        return (
            abs(self.gain - 1) <= SERVED_GAIN
            and self.error <= largest_error
            and self.strays <= SERVED_STRAYS
        )

    def __str__(self) -> str:
        return (
            f"gain {self.gain:.3f}  error {self.error:.3f}  strays {self.strays:.1%}  "
            f"mean difference {self.mean_difference:.4f}"
        )


def agreement(
    candidate: torch.Tensor, reference: torch.Tensor, low: torch.Tensor, high: torch.Tensor
) -> Agreement:
    """All four are [positions, vocab]. `low` and `high` are the reference's, at LOW and HIGH."""
    # The likeliest token's logit is large, hence coarse in BF16, and it shifts all the others.
    others = reference != reference.amax(1, keepdim=True)

    def centred(values: torch.Tensor) -> torch.Tensor:
        mean = (values * others).sum(1, keepdim=True) / others.sum(1, keepdim=True)
        return (values - mean) * others

    effect = centred(high - low) / (HIGH - LOW)
    difference = centred(candidate - reference)
    errors = difference.norm(dim=1) / effect.norm(dim=1)
    return Agreement(
        gain=1 + ((difference * effect).sum(1) / effect.square().sum(1)).median().item(),
        error=errors.median().item(),
        strays=(errors > 0.5).float().mean().item(),
        mean_difference=difference[others].abs().mean().item(),
    )
