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
        for name, (*request, repeats) in _WORKLOADS.items():
            seconds[name] += [self._seconds(*request) for _ in range(repeats)]
        best = {name: min(times) for name, times in seconds.items()}
        self.row["tpot_ms"] = 1e3 * (best["decode"] - best["first token"]) / DECODE_TOKENS
        self.row["ttft_ms"] = 1e3 * best["prefill"]
        self.row["tokens_per_s"] = CONCURRENCY * REQUEST_TOKENS / best["concurrent"]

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
