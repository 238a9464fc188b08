"""The requests that serve_bench.py sends to one server, and the figures that come of them."""

import random
import time
from collections import Counter
from typing import Any

from local_server import busy_microseconds
from serve_bench_report import CONCURRENCY, PREFILL_TOKENS
from vllm_server import Server

DECODE_TOKENS = 96
REQUEST_TOKENS = 128  # Of each concurrent request's prompt, and of its answer.

# The prompts of a request, their length, the new tokens, and how often a turn sends it.
_WORKLOADS = {
    "first token": (1, 16, 1, 2),
    "decode": (1, 16, 1 + DECODE_TOKENS, 1),
    "prefill": (1, PREFILL_TOKENS, 1, 4),
    "concurrent": (CONCURRENCY, REQUEST_TOKENS, REQUEST_TOKENS, 1),
}


def _figures(seconds: dict[str, list[float]]) -> dict[str, float]:
    best = {name: min(times) for name, times in seconds.items()}
    return {
        "tpot_ms": 1e3 * (best["decode"] - best["first token"]) / DECODE_TOKENS,
        "ttft_ms": 1e3 * best["prefill"],
        "tokens_per_s": CONCURRENCY * REQUEST_TOKENS / best["concurrent"],
    }


def _timeline(kernels: list[dict[str, Any]], layers: int) -> list[tuple[str, float, float]]:
    """The name, start and end in µs of about two layers' kernels, from the middle of a step."""
    kernels, per_step = sorted(kernels, key=lambda k: k["ts"]), len(kernels) // DECODE_TOKENS
    first = len(kernels) // 2 + per_step // 2
    some = kernels[first : first + 2 * per_step // layers]
    starts = [kernel["ts"] - some[0]["ts"] for kernel in some]
    return [(k["name"][:80], t, t + k["dur"]) for k, t in zip(some, starts, strict=True)]


class Client:
    """Fills `row`, figure by figure. Every server gets the same prompts."""

    def __init__(self, server: Server, vocab: int, row: dict[str, Any]) -> None:
        self.server, self.row = server, row
        self._vocab, self._tokens = vocab, random.Random(0)

    def warm_up(self) -> None:
        """vLLM's own MoE kernels compile under traffic, once for each range of batch sizes."""
        for power in range(3, PREFILL_TOKENS.bit_length()):
            for length in (2**power, 3 * 2**power // 4, 2**power - 1):
                self.server.complete(self._prompts(1, length), 2)
        self.server.complete(self._prompts(CONCURRENCY, REQUEST_TOKENS), 4)

    def take_turn(self) -> None:
        """The figures are from the best times so far, since a busy host only ever adds to one."""
        seconds = self.row.setdefault("seconds", {name: [] for name in _WORKLOADS})
        turn = {
            name: [self._seconds(*request) for _ in range(repeats)]
            for name, (*request, repeats) in _WORKLOADS.items()
        }
        for name, times in turn.items():
            seconds[name] += times
        self.row.setdefault("turns", []).append(_figures(turn))
        self.row |= _figures(seconds)

    def check_spread(self) -> None:
        self.server.probe("bench_watch_routes")
        self.server.complete(self._prompts(1, 2048), 1)
        self.row["spread"] = self.server.probe("bench_spread")

    def profile(self) -> None:
        """The profiler slows later launches, so this comes last."""
        prefill = self._kernels(PREFILL_TOKENS, 1)
        self.row["prefill_gpu_ms"] = busy_microseconds(prefill) / 1e3
        decode = self._kernels(1, DECODE_TOKENS)  # With a prompt of one token, all steps are alike.
        self.row["decode_gpu_ms"] = busy_microseconds(decode) / 1e3 / DECODE_TOKENS
        by_kernel: Counter[str] = Counter()
        for kernel in decode:
            by_kernel[kernel["name"][:80]] += kernel["dur"] / DECODE_TOKENS
        self.row["decode_us_by_kernel"] = dict(by_kernel.most_common())
        self.row["decode_timeline"] = _timeline(decode, self.row["layers"])

    def _kernels(self, length: int, new_tokens: int) -> list[dict[str, Any]]:
        kernels = self.server.profile([(self._prompts(1, length), new_tokens)])
        if not kernels:
            raise RuntimeError("the profile shows no GPU kernel; check that torch can load CUPTI")
        return kernels

    def _prompts(self, count: int, length: int) -> list[list[int]]:
        return [self._tokens.choices(range(self._vocab), k=length) for _ in range(count)]

    def _seconds(self, count: int, length: int, new_tokens: int) -> float:
        prompts, start = self._prompts(count, length), time.perf_counter()
        answers = self.server.complete(prompts, new_tokens)
        seconds = time.perf_counter() - start
        if [len(answer["token_ids"]) for answer in answers] != [new_tokens] * count:
            raise RuntimeError(f"an answer does not have the {new_tokens} tokens asked for")
        if count > 1:  # Requests that fall into step would pick the same experts.
            self.row["distinct_last_tokens"] = len({answer["token_ids"][-1] for answer in answers})
        return seconds
