"""Time `vllm serve` with MetaShuffle and with vLLM's Triton backend, on random weights.

    python scripts/serve_bench.py results/served.json --models scout --precisions fp8
    python scripts/serve_bench.py results/served.json results/more.json --show

As many servers as fit on the card start side by side. When all are ready they are timed one by one.
The models have real shapes and dummy weights, redrawn in place so that tokens spread over the
experts. In FP8 only the routed experts are quantised. Logs go to a folder beside the results.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parent
sys.path.insert(0, str(SCRIPTS.parent / "integration_tests"))

import torch  # noqa: E402
from checkpoints import HEAD_DIM, Model, write_config  # noqa: E402
from vllm_server import Server  # noqa: E402

from metashuffle_plugin.bench.machine import versions  # noqa: E402

# Llama 4 Scout's share on one of eight GPUs, and all of Qwen3-30B-A3B. Without chunked attention,
# which changes nothing up to 8,192 tokens, vLLM captures whole decode steps for Llama 4 too.
MODELS = {
    "scout": Model("llama4", "channel", 5120, 1024, 16, 1, heads=5, kv_heads=1, vocab=25256),
    "qwen3": Model("qwen3", "block", 2048, 768, 128, 8, heads=32, kv_heads=4, vocab=151936),
}
OURS, THEIRS = "metashuffle", "triton"

PREFILL_TOKENS = 8192
DECODE_TOKENS = 128
CONCURRENCY = 128
REQUEST_TOKENS = 128  # Of each concurrent request's prompt, and of its answer.
CACHE_TOKENS = CONCURRENCY * (2 * REQUEST_TOKENS + 32)
CONTEXT = PREFILL_TOKENS + 128
# What a server holds besides its weights and KV cache: its context, activations and graphs.
OVERHEAD_BYTES = 4 * 10**9
FP8_SPREAD = 64.0

# Each figure's heading, and whether more is better.
FIGURES = {
    "tpot_ms": ("ms per output token at batch 1", False),
    "ttft_ms": (f"ms to first token at {PREFILL_TOKENS:,} tokens", False),
    "tokens_per_s": (f"output tokens/s at {CONCURRENCY} requests", True),
}


class Weights:
    """Methods that `--worker-extension-cls` adds to a server's worker."""

    get_model: Callable[[], torch.nn.Module]

    def bench_redraw(self) -> dict[str, int]:
        """Give every matrix values of a trained size, in place, so that captured graphs see them.

        What attention and the experts add to the residual stream is kept small, so that a token's
        own embedding decides its route in every layer.
        """
        redrawn = 0
        with torch.inference_mode():
            for path, module in self.get_model().named_modules():
                tensors = dict(module.named_parameters(recurse=False))
                for name in tensors.keys() & {"weight", "w13_weight", "w2_weight"}:
                    scale = tensors.get(f"{name}_scale", tensors.get(f"{name}_scale_inv"))
                    _redraw(f"{path}.{name}", tensors[name], scale)
                    redrawn += 1
        return {"tensors": redrawn}

    def bench_watch_routes(self) -> dict[str, int]:
        """Count the routes of calls that run outside CUDA graphs, until `bench_spread`."""
        self._bench_counts: list[torch.Tensor] = []
        modules = self.get_model().modules()
        self._bench_runners: list[Any] = [m for m in modules if hasattr(m, "_apply_quant_method")]
        for runner in self._bench_runners:
            runner._apply_quant_method = _counting(runner, self._bench_counts)
        return {"layers": len(self._bench_runners)}

    def bench_spread(self) -> dict[str, float]:
        """In the worst layer: the share of experts in use, and the busiest one over the mean."""
        for runner in self._bench_runners:
            del runner._apply_quant_method
        counts = torch.stack(self._bench_counts).float()
        return {
            "experts_used": float((counts > 0).float().mean(1).min()),
            "busiest_over_mean": float((counts.amax(1) / counts.mean(1)).max()),
        }


def _redraw(name: str, weight: torch.Tensor, scale: torch.Tensor | None) -> None:
    if weight.dim() == 1:  # A norm.
        weight.data.fill_(1)
        return
    size = 1.0 if "embed_tokens" in name else weight.shape[-1] ** -0.5
    if any(part in name for part in ("o_proj", "down_proj", "w2_weight")):
        size *= 0.1
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    if scale is None:
        weight.data.normal_(std=size, generator=generator)
        return
    scale.data.fill_(size / FP8_SPREAD)
    for matrices in weight.data.split(16):
        values = torch.empty_like(matrices, dtype=torch.bfloat16).normal_(generator=generator)
        matrices.copy_(values.clamp_(-6, 6).mul_(FP8_SPREAD))


def _counting(runner: Any, counts: list[torch.Tensor]) -> Callable[..., object]:
    apply, top_k = runner._apply_quant_method, runner.moe_config.experts_per_token

    def counted(*, router_logits: torch.Tensor, **arguments: object) -> object:
        ids = router_logits.topk(top_k).indices.flatten()
        counts.append(ids.bincount(minlength=router_logits.shape[1]))
        return apply(router_logits=router_logits, **arguments)

    return counted


@dataclass(frozen=True)
class Job:
    """One server."""

    name: str
    model: Model
    backend: str

    @property
    def label(self) -> str:
        return f"{self.name}-{self.backend}"

    @property
    def cache_bytes(self) -> int:
        return CACHE_TOKENS * self.model.layers * self.model.kv_heads * HEAD_DIM * 4

    @property
    def memory_bytes(self) -> int:
        model = self.model
        expert = 3 * model.hidden * model.width
        routed = model.experts * expert * (2 if model.precision == "bf16" else 1)
        attention = 2 * (model.heads + model.kv_heads) * HEAD_DIM * model.hidden
        layer = routed + 2 * (attention + expert * model.has_shared_expert)
        ends = 4 * model.vocab * model.hidden
        return model.layers * layer + ends + self.cache_bytes + OVERHEAD_BYTES

    def options(self) -> list[str]:
        return [
            *("--load-format", "dummy", "--worker-extension-cls", "serve_bench.Weights"),
            # With the cache's size given, the share only has to be free when the server starts.
            *("--kv-cache-memory-bytes", str(self.cache_bytes), "--gpu-memory-utilization", "0.02"),
            *("--max-model-len", str(CONTEXT), "--max-num-batched-tokens", str(PREFILL_TOKENS)),
            *("--max-num-seqs", str(CONCURRENCY)),
            *("--cudagraph-capture-sizes", "1", "8", "32", "64", str(CONCURRENCY)),
        ]


def jobs_for(models: list[str], precisions: list[str], layers: int) -> list[Job]:
    jobs = []
    for name in dict.fromkeys(models):
        for precision in dict.fromkeys(precisions):
            model = replace(MODELS[name], layers=layers, context=CONTEXT, attention_chunk=None)
            model = replace(model, precision="bf16") if precision == "bf16" else model
            jobs += [Job(f"{name}-{precision}", model, backend) for backend in (OURS, THEIRS)]
    return jobs


def waves(jobs: list[Job], free_bytes: int) -> list[list[Job]]:
    """Groups of servers that fit on the card together."""
    groups: list[list[Job]] = []
    for job in sorted(jobs, key=lambda job: -job.memory_bytes):
        if job.memory_bytes > free_bytes:
            sys.exit(
                f"error: {job.name} needs {job.memory_bytes / 1e9:.0f} GB and "
                f"{free_bytes / 1e9:.0f} GB are free; lower --layers"
            )
        room = [g for g in groups if sum(j.memory_bytes for j in [*g, job]) <= free_bytes]
        if room:
            room[0].append(job)
        else:
            groups.append([job])
    return groups


def measure(server: Server, vocab: int, row: dict[str, Any]) -> None:
    """Fill `row`, figure by figure. Every server gets the same prompts."""
    tokens = random.Random(0)

    def prompts(count: int, length: int) -> list[list[int]]:
        return [tokens.choices(range(vocab), k=length) for _ in range(count)]

    def seconds(count: int, length: int, new_tokens: int, repeats: int) -> float:
        times = []
        for _ in range(1 + repeats):  # The first warms up.
            batch, start = prompts(count, length), time.perf_counter()
            answers = server.complete(batch, new_tokens)
            times.append(time.perf_counter() - start)
            if [len(answer["token_ids"]) for answer in answers] != [new_tokens] * count:
                raise RuntimeError(f"an answer does not have the {new_tokens} tokens asked for")
        if count > 1:  # Requests that fall into step would pick the same experts.
            row["distinct_last_tokens"] = len({answer["token_ids"][-1] for answer in answers})
        return statistics.median(times[1:])

    server.probe("bench_redraw")
    decoding = seconds(1, 16, 1 + DECODE_TOKENS, 3) - seconds(1, 16, 1, 3)
    row["tpot_ms"] = 1e3 * decoding / DECODE_TOKENS
    row["ttft_ms"] = 1e3 * seconds(1, PREFILL_TOKENS, 1, 5)
    loaded = seconds(CONCURRENCY, REQUEST_TOKENS, REQUEST_TOKENS, 2)
    row["tokens_per_s"] = CONCURRENCY * REQUEST_TOKENS / loaded
    server.probe("bench_watch_routes")
    server.complete(prompts(1, 2048), 1)
    row["spread"] = server.probe("bench_spread")


def run_wave(
    wave: list[Job], folder: Path, timeout: float, record: Callable[[dict[str, Any]], None]
) -> None:
    with ExitStack() as stack:
        # A server keeps its compilation cache beside its model, and that is too large to keep.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        started = []
        for job in wave:
            checkpoint = write_config(job.model, scratch / job.label)
            server = Server(checkpoint, job.backend, folder / job.label, job.options())
            row = {"model": job.name, "layers": job.model.layers, "backend": job.backend}
            started.append((job, stack.enter_context(server), row))
        for index, (_, server, row) in enumerate(started):
            deadline = timeout + 10 * index  # One that timed out must not use up the next's time.
            try:
                row["ready_by_s"] = round(server.wait_until_ready(deadline))
            except (RuntimeError, TimeoutError) as failure:
                server.stop()
                record(row | {"failure": f"{failure}\n{server.log()[-3000:]}"})
        for job, server, row in started:
            if "ready_by_s" in row:
                try:
                    measure(server, job.model.vocab, row)
                except Exception as failure:
                    row["failure"] = f"{failure!r}\n{server.log()[-3000:]}"
                record(row)


def summary(rows: list[dict[str, Any]]) -> str:
    """A Markdown table of ours / Triton's, with each model's geometric mean over precisions."""
    by_key = {(row["model"], row["layers"], row["backend"]): row for row in rows}
    headings = [
        f"{text} ({'higher' if up else 'lower'} is better)" for text, up in FIGURES.values()
    ]
    lines = [["ours / Triton backend", *headings], ["---"] + ["---:"] * len(FIGURES)]
    ratios: dict[str, dict[str, list[float]]] = {}
    for name, layers in dict.fromkeys(key[:2] for key in by_key):
        ours, theirs = (by_key.get((name, layers, backend), {}) for backend in (OURS, THEIRS))
        group = ratios.setdefault(f"{name.partition('-')[0]}, {layers} layers", {})
        lines.append([f"{name}, {layers} layers"])
        for figure in FIGURES:
            if figure not in ours or figure not in theirs:
                lines[-1].append("-")
                continue
            group.setdefault(figure, []).append(ratio := ours[figure] / theirs[figure])
            lines[-1].append(f"{ours[figure]:,.2f} / {theirs[figure]:,.2f} = {ratio:.3f}")
    for name, group in ratios.items():
        means = {f: f"{statistics.geometric_mean(v):.3f} of {len(v)}" for f, v in group.items()}
        lines.append([f"{name}: geometric mean", *(means.get(f, "-") for f in FIGURES)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _card() -> tuple[str, int]:
    """The GPU's name and free bytes, from another process so that this one holds none of them."""
    query = "import torch; print(torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0])"
    done = subprocess.run([sys.executable, "-c", query], capture_output=True, text=True)
    if done.returncode:
        sys.exit("error: no CUDA GPU found; use a machine with one, or --show saved results")
    name, _, free = done.stdout.strip().splitlines()[-1].rpartition(" ")
    return name, int(free)


def _run(path: Path, jobs: list[Job], timeout: float) -> list[dict[str, Any]]:
    card, free = _card()
    rows: list[dict[str, Any]] = []
    results = {"card": card, "versions": versions(), "command": sys.argv, "servers": rows}

    def record(row: dict[str, Any]) -> None:
        rows.append(row)
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps(results, indent=1) + "\n")
        draft.replace(path)
        print(json.dumps(row), flush=True)

    paths = (str(SCRIPTS), os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    groups = waves(jobs, free)
    for number, wave in enumerate(groups, 1):
        print(f"Wave {number} of {len(groups)}:", *(job.label for job in wave), flush=True)
        run_wave(wave, path.with_name(f"{path.stem}-logs"), timeout, record)
    return rows


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("json", type=Path, nargs="+", help="the file to write, or those to --show")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=("bf16", "fp8"), default=["bf16", "fp8"])
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--timeout", type=float, default=480, help="seconds for a server to start")
    parser.add_argument("--show", action="store_true", help="print saved results; needs no GPU")
    args = parser.parse_args()
    if args.layers < 1:
        parser.error(f"--layers must be 1 or more, got {args.layers}")
    if args.show:
        try:
            rows = [row for path in args.json for row in json.loads(path.read_text())["servers"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"--show needs files that this script wrote: {error!r}")
    elif len(args.json) > 1:
        parser.error("a run writes one file; give one, or add --show")
    else:
        signal.signal(
            signal.SIGTERM, lambda *_: sys.exit("error: terminated")
        )  # Stops the servers.
        rows = _run(args.json[0], jobs_for(args.models, args.precisions, args.layers), args.timeout)
    print(summary(rows))
    if failed := [f"{row['model']}-{row['backend']}" for row in rows if "failure" in row]:
        sys.exit(f"error: {', '.join(failed)} failed; the JSON has the end of each log")


if __name__ == "__main__":
    main()
