"""What the server tests of vLLM's all-to-all modes share, over a real wire or a stand-in."""

import json
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from functools import partial
from pathlib import Path

import logprobs
import torch
from checkpoints import Model
from engines import serve
from serve_runs import Run, logprobs_at
from vllm_nodes import balancer
from vllm_server import Server

# The low-latency kernels take no smaller hidden size. No route flips, so every position must agree.
MODEL = Model(
    "glm", "block", hidden=2048, experts=16, top_k=4, layers=2, draft=True, pinned_routes=True
)
# Of one position's log-probabilities: between FP8's noise, and the loss of one expert in one layer.
LARGEST_SPREAD = 0.12

EXPERTS = ("--enable-expert-parallel", "--max-num-batched-tokens", "256")
# A step is split only if both ranks have this many tokens.
OVERLAP = ("--enable-dbo", "--dbo-decode-token-threshold=4", "--dbo-prefill-token-threshold=4")
LOW_LATENCY = ("--all2all-backend", "deepep_low_latency")
MTP = ("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2}))
MODES = {
    "low-latency": LOW_LATENCY,
    # vLLM loads no weights into the redundant experts of this draft, so it gets none.
    "balanced-mtp": (*LOW_LATENCY, *balancer(draft_num_redundant_experts=0), *MTP),
    "high-throughput": ("--all2all-backend", "deepep_high_throughput"),
    "nixl": ("--all2all-backend", "nixl_ep"),
}
BACKGROUND_CLIENTS = 12

# The steps of a `Run` that give log-probabilities.
Rows = IntEnum("Rows", "ALONE BUSY SOAK")


def one_rank(checkpoint: Path, folder: Path, first_steps: Mapping | None = None) -> Run:
    """The reference: vLLM's own experts, without an all-to-all."""
    factors = (1, logprobs.LOW, logprobs.HIGH)
    steps = {factor: partial(logprobs_at, model=MODEL, factor=factor) for factor in factors}
    options = ("--enforce-eager",)
    return serve("vllm", checkpoint, "triton", folder, options, {**(first_steps or {}), **steps})


def counting(start: int, length: int) -> list[int]:
    return [(start + step) % MODEL.vocab for step in range(length)]


def alone(server: Server) -> dict[str, torch.Tensor]:
    """Most of these requests leave one rank idle, which then runs dummy batches."""
    return logprobs.collect(server, MODEL.vocab)


def busy(server: Server) -> dict[str, torch.Tensor]:
    """The same requests while both ranks decode others, so that steps can be split."""
    done = threading.Event()

    def decode(client: int) -> None:
        while not done.is_set():
            (choice,) = server.complete([[20 * client]], new_tokens := 40 + client)
            assert choice["token_ids"] == counting(20 * client + 1, new_tokens)

    with ThreadPoolExecutor(BACKGROUND_CLIENTS) as pool:
        clients = pool.map(decode, range(BACKGROUND_CLIENTS))
        try:
            rows = alone(server)
        finally:
            done.set()
        list(clients)
    return rows


def spreads(differences: torch.Tensor) -> torch.Tensor:
    """For each position of [positions, tokens]. A shift that all its tokens share does not count.

    The likeliest token's logit is large, hence coarse in BF16, and it shifts all the others.
    """
    return differences.std(1).nan_to_num(torch.inf)


def assert_same_logprobs(run: Run, step: Rows, reference: Run) -> None:
    answers = (run[step], reference[1], reference[logprobs.LOW], reference[logprobs.HIGH])
    found = {p: logprobs.agreement(*(answer[p] for answer in answers)) for p in logprobs.PHASES}
    name = f"{run.folder.name} {step.name.lower()}"
    for phase, agreement in found.items():
        print(f"\n{name} {phase:>12}: {agreement}", end="")

    ours, theirs = (torch.cat([answer[p] for p in logprobs.PHASES]) for answer in answers[:2])
    differences = (ours - theirs).gather(1, theirs.argsort(1)[:, :-1])  # Without the likeliest.
    worst = spreads(differences).max()
    print(
        f"\n{name}: {len(ours)} positions, largest difference {differences.abs().max():.3f}, "
        f"mean {differences.abs().mean():.3f}, largest spread {worst:.3f}"
    )
    assert not {phase: str(a) for phase, a in found.items() if not a.holds(MODEL.precision)}
    assert worst < LARGEST_SPREAD
