"""What the server tests of both engines share: models, requests, and the record of the answers."""

import json
import traceback
from dataclasses import replace
from pathlib import Path

import logprobs
import pytest
from checkpoints import Model
from safetensors.torch import save_file

# Llama 4 Scout's experts on one of eight GPUs, Qwen3-30B-A3B's, and one with grouped routing.
SCOUT = Model("llama4", hidden=5120, width=1024, experts=16, top_k=1, layers=2, heads=5, kv_heads=1)
QWEN3 = Model("qwen3", hidden=2048, width=768, experts=128, top_k=8, layers=2, heads=8)
DEEPSEEK = Model("deepseek", hidden=2048, width=512, experts=64, top_k=8, layers=2, heads=16)
MODELS = {
    "llama4-bf16": SCOUT,
    "llama4-fp8": replace(SCOUT, precision="channel"),
    "qwen3-bf16": QWEN3,
    "qwen3-fp8": replace(QWEN3, precision="block"),
    "deepseek-bf16": DEEPSEEK,
}
SETTLING_SHARE = 0.2  # Of a soak's time, in which pools and caches reach their size.
GROWTH_MIB = {"tensors": 1, "pool": 128, "host": 64}


class Run:
    """What one server answered. A step that failed fails only the tests that need its result."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.results, self.failures = folder, {}, {}

    def step(self, name, function, *arguments) -> bool:
        try:
            self.results[name] = function(*arguments)
        except Exception:
            self.failures[name] = traceback.format_exc()
        return name in self.results

    def __getitem__(self, name):
        if name not in self.results:
            # A step that was left out reports the first failure.
            failure = self.failures.get(name) or next(iter(self.failures.values()))
            pytest.fail(f"{self.folder.name}: {failure}\n{self.log[-6000:]}", pytrace=False)
        return self.results[name]

    @property
    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    def save(self) -> None:
        figures = {"failures": self.failures}
        for name, result in self.results.items():
            if isinstance(name, str):
                figures[name] = result
            else:  # A shift of a row changes no comparison, and lets float16 keep the digits.
                rows = {p: (t - t.mean(1, keepdim=True)).half() for p, t in result.items()}
                save_file(rows, self.folder / f"logprobs-{name}.safetensors")
        (self.folder / "figures.json").write_text(json.dumps(figures, indent=1))


def assert_no_growth(kind: str, first: list[dict], last: list[dict]) -> None:
    """`first` and `last` are each rank's `probe_held_memory`."""
    for rank, held in enumerate(zip(first, last, strict=True)):
        before, after = (each[kind] / 2**20 for each in held)
        print(f"\nrank {rank}, {kind}: from {before:.1f} to {after:.1f} MiB", end="")
        assert after - before <= GROWTH_MIB[kind]


def selected_models(session) -> dict[str, Model]:
    """The models that the selected tests name, so that `-k` starts no server in vain."""
    names = {
        item.callspec.params.get("name") for item in session.items if hasattr(item, "callspec")
    }
    return {name: model for name, model in MODELS.items() if name in names}


def send_many_sizes(server) -> int:
    """Plain greedy requests, whose batches lie on both sides of every likely threshold."""
    lengths = (1, 2, 3, 5, 8, 9, 15, 16, 17, 33, 64, 65, 129, 255, 513, 1000, 1025, 2040)
    answers = [server.complete([[t % 256 for t in range(length)]], 2) for length in lengths]
    answers += [server.complete([[t] * 3 for t in range(n)], 6) for n in (2, 3, 5, 8, 9, 16)]
    return len(answers)


def logprobs_at(server, model, factor) -> dict:
    if factor != 1:
        assert server.probe("probe_scale_experts", factor) == {"layers": model.layers}
    return logprobs.collect(server, model.vocab)


def agreements(runs, name, factor, role="ours"):
    """Our server with its experts' output times `factor`, against the unchanged reference."""
    ours, triton = runs[name, role], runs[name, "triton"]
    answers = (ours[factor], triton[1], triton[logprobs.LOW], triton[logprobs.HIGH])
    found = {p: logprobs.agreement(*(answer[p] for answer in answers)) for p in logprobs.PHASES}
    for phase, agreement in found.items():
        print(f"\n{name} x{factor} {phase:>12}: {agreement}", end="")
    return found
