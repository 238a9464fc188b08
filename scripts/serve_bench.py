"""Time `vllm serve` with MetaShuffle and with vLLM's own backends, on random weights.

    python scripts/serve_bench.py results/served.json --expert-sets 8 --precisions fp8
    python scripts/serve_bench.py results/served.json --models qwen3.6 --checkpoint FOLDER
    python scripts/serve_bench.py results/served.json --models gpt-oss kimi --layers 6 --restart
    python scripts/serve_bench.py results/served.json results/more.json --show

As many servers as fit on the card start side by side. When all are ready they are timed in turns.
The models have real shapes and dummy weights, redrawn in place so that tokens spread over the
experts. In FP8 only the routed experts are quantised. Logs go to a folder beside the results.

scout and qwen3 run in both precisions, against vLLM's Triton backend. The others run in the format
in which they are served, against its default backend, and so does a trained --checkpoint.

With --expert-sets 8, every eighth layer reads the same expert weights, under a router of its own.
They have long left the L2 cache by then, and more servers fit on the card at once.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parent
sys.path.insert(0, str(SCRIPTS.parent / "integration_tests"))

from checkpoints import Model, write_config  # noqa: E402
from serve_bench_report import CONCURRENCY, OURS, PREFILL_TOKENS, THEIRS, summary  # noqa: E402
from serve_bench_requests import REQUEST_TOKENS, Client  # noqa: E402
from serve_bench_worker import SETS_VARIABLE  # noqa: E402
from vllm_server import Server  # noqa: E402

from metashuffle_plugin.bench.machine import versions  # noqa: E402

# Llama 4 Scout's share on one of eight GPUs, and all of Qwen3-30B-A3B. Without chunked attention,
# which changes nothing up to 8,192 tokens, vLLM captures whole decode steps for Llama 4 too.
MODELS = {
    "scout": Model("llama4", "channel", 5120, 1024, 16, 1, heads=5, kv_heads=1, vocab=25256),
    "qwen3": Model("qwen3", "block", 2048, 768, 128, 8, heads=32, kv_heads=4, vocab=151936),
}
# The experts of Qwen3.6-35B-A3B, and of Qwen3.5-397B on one of eight GPUs, in Qwen3's layers.
SERVED_MODELS = {
    "qwen3.6": Model("qwen3", "bf16", 2048, 512, 256, 8, heads=16, kv_heads=2, vocab=248320),
    "qwen3.5-tp8": Model("qwen3", "block", 4096, 128, 512, 10, heads=4, kv_heads=1, vocab=31040),
}
# All of gpt-oss-120b, and Kimi K2's share on one of eight GPUs.
PACKED_MODELS = {
    "gpt-oss": Model("gpt_oss", "mxfp4-native", 2880, 2880, 128, 4, 1, 64, 8, vocab=201088),
    "kimi": Model("deepseek", "int4", 7168, 256, 384, 8, heads=8, kv_heads=8, vocab=20480),
}
ALL_MODELS = MODELS | SERVED_MODELS | PACKED_MODELS
CONFIG_CHANGES = {"deepseek": {"n_group": 1}}

ROUNDS = 3
CACHE_TOKENS = CONCURRENCY * (2 * REQUEST_TOKENS + 32)
CONTEXT = PREFILL_TOKENS + 128
# What a server holds besides its weights and KV cache: its context, activations and graphs.
OVERHEAD_BYTES = 4 * 10**9
WEIGHT_BYTES = {"bf16": 2, "mxfp4-native": 0.6, "int4": 0.6}  # With scales and padding; FP8 has 1.


@dataclass(frozen=True)
class Job:
    """One server."""

    name: str
    model: Model
    backend: str
    expert_sets: int
    trained: Path | None = None  # A checkpoint, of which `model` has only the sizes of the cache.

    @property
    def label(self) -> str:
        return f"{self.name}-{self.backend}"

    @property
    def cache_bytes(self) -> int:
        return CACHE_TOKENS * self.model.layers * self.model.kv_heads * self.model.head_dim * 4

    @property
    def memory_bytes(self) -> int:
        if self.trained:
            weights = sum(file.stat().st_size for file in self.trained.glob("*.safetensors"))
            return weights + self.cache_bytes + OVERHEAD_BYTES
        model = self.model
        expert = 3 * model.hidden * model.width
        routed = model.experts * expert * WEIGHT_BYTES.get(model.precision, 1)
        attention = 2 * (model.heads + model.kv_heads) * model.head_dim * model.hidden
        dense = 2 * (attention + expert * model.has_shared_expert)
        weights = self.expert_sets * routed + model.layers * dense + 4 * model.vocab * model.hidden
        return int(weights) + self.cache_bytes + OVERHEAD_BYTES

    def start(self, scratch: Path, logs: Path) -> Server:
        folder, variables = scratch / self.label, {}
        if not self.trained:
            write_config(self.model, folder, **CONFIG_CHANGES.get(self.model.family, {}))
            variables[SETS_VARIABLE] = str(self.expert_sets)
        elif not folder.exists():
            folder.symlink_to(self.trained.resolve())
        return Server(folder, self.backend, logs / self.label, self.options(), variables)

    def options(self) -> list[str]:
        return [
            *("--load-format", "auto" if self.trained else "dummy"),
            *("--worker-extension-cls", "serve_bench_worker.Weights"),
            # With the cache's size given, the share only has to be free when the server starts.
            *("--kv-cache-memory-bytes", str(self.cache_bytes), "--gpu-memory-utilization", "0.02"),
            *("--max-model-len", str(CONTEXT), "--max-num-batched-tokens", str(PREFILL_TOKENS)),
            *("--max-num-seqs", str(CONCURRENCY), "--max-logprobs", "20"),
            *("--cudagraph-capture-sizes", "1", "16", "64", str(CONCURRENCY)),
        ]


def jobs_for(
    models: list[str], precisions: list[str], layers: int, sets: int, against: Sequence[str] = ()
) -> list[Job]:
    jobs = []
    for name in dict.fromkeys(models):
        own = {"bf16": "bf16", "block": "fp8"}.get(ALL_MODELS[name].precision, "4bit")
        backends = dict.fromkeys([OURS, *(against or [THEIRS if name in MODELS else "auto"])])
        for precision in dict.fromkeys(precisions) if name in MODELS else [own]:
            model = replace(ALL_MODELS[name], layers=layers, context=CONTEXT, attention_chunk=None)
            model = replace(model, precision="bf16") if precision == "bf16" else model
            jobs += [Job(f"{name}-{precision}", model, backend, sets) for backend in backends]
    return jobs


def trained_jobs(folder: Path, against: Sequence[str] = ()) -> list[Job]:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder).get_text_config()
    sizes = {"layers": config.num_hidden_layers, "kv_heads": config.num_key_value_heads}
    model = Model("trained", vocab=config.vocab_size, **sizes)
    backends = dict.fromkeys([OURS, *(against or ["auto"])])
    return [Job("trained", model, backend, model.layers, folder) for backend in backends]


def waves(jobs: list[Job], free_bytes: int) -> list[list[Job]]:
    """Groups of servers that fit on the card together."""
    groups: list[list[Job]] = []
    for job in sorted(jobs, key=lambda job: -job.memory_bytes):
        if job.memory_bytes > free_bytes:
            sys.exit(
                f"error: {job.name} needs {job.memory_bytes / 1e9:.0f} GB and "
                f"{free_bytes / 1e9:.0f} GB are free; lower --expert-sets"
            )
        room = [g for g in groups if sum(j.memory_bytes for j in [*g, job]) <= free_bytes]
        if room:
            room[0].append(job)
        else:
            groups.append([job])
    return groups


def run_wave(
    wave: list[Job], folder: Path, timeout: float, restart: bool = False
) -> Iterator[list[dict[str, Any]]]:
    """Yield the servers' figures so far, after each round. None is timed while another works."""

    def prepare(job: Job, client: Client) -> None:
        client.row["start_s"] = round(client.server.wait_until_ready(timeout))
        if not job.trained:
            client.row["expert_sets"] = client.server.probe("bench_redraw")["expert_sets"]
        client.warm_up()
        client.check_spread()

    def time_restart(client: Client) -> None:
        client.row["restart_s"] = round(client.server.wait_until_ready(timeout))

    with ExitStack() as stack:
        # A server keeps its compilation cache beside its model, and that is too large to keep.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        # Entered before the servers, so that it is left once they have been stopped.
        pool = stack.enter_context(ThreadPoolExecutor(len(wave)))
        clients = []
        for job in wave:
            row = {"model": job.name, "layers": job.model.layers, "backend": job.backend}
            server = stack.enter_context(job.start(scratch, folder))
            clients.append(Client(server, job.model.vocab, row))
        list(pool.map(_attempt, [partial(prepare, job) for job in wave], clients))
        for turn in range(ROUNDS):
            for client in clients[:: -1 if turn % 2 else 1]:
                _attempt(Client.take_turn, client)
            yield [client.row for client in clients]
        for client in clients:
            _attempt(Client.profile, client)
        yield [client.row for client in clients]
        if restart:
            for client in clients:
                client.server.stop()
            for job, client in zip(wave, clients, strict=True):
                if "failure" not in client.row:
                    client.server = stack.enter_context(job.start(scratch, folder / "restart"))
            list(pool.map(partial(_attempt, time_restart), clients))
            yield [client.row for client in clients]


def _attempt(step: Callable[[Client], None], client: Client) -> None:
    """A server that fails is stopped, and the others go on."""
    if "failure" not in client.row:
        try:
            step(client)
        except Exception as failure:
            client.server.stop()
            client.row["failure"] = f"{failure!r}\n{client.server.log()[-3000:]}"


def _card() -> tuple[str, int]:
    """The GPU's name and free bytes, from another process so that this one holds none of them."""
    query = "import torch; print(torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0])"
    done = subprocess.run([sys.executable, "-c", query], capture_output=True, text=True)
    if done.returncode:
        sys.exit("error: no CUDA GPU found; use a machine with one, or --show saved results")
    name, _, free = done.stdout.strip().splitlines()[-1].rpartition(" ")
    return name, int(free)


def _run(path: Path, jobs: list[Job], timeout: float, restart: bool) -> list[dict[str, Any]]:
    card, free = _card()
    rows: list[dict[str, Any]] = []
    setting = {"card": card, "versions": versions(), "command": sys.argv}

    def save(servers: list[dict[str, Any]]) -> None:
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps({**setting, "servers": servers}, indent=1) + "\n")
        draft.replace(path)

    paths = (str(SCRIPTS), os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    groups = waves(jobs, free)
    for number, wave in enumerate(groups, 1):
        print(f"Wave {number} of {len(groups)}:", *(job.label for job in wave), flush=True)
        logs = path.with_name(f"{path.stem}-logs")
        with closing(run_wave(wave, logs, timeout, restart)) as rounds:
            for latest in rounds:
                save(rows + latest)
        rows += latest
    return rows


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("json", type=Path, nargs="+", help="the file to write, or those to --show")
    parser.add_argument("--models", nargs="*", choices=ALL_MODELS, default=list(MODELS))
    parser.add_argument("--checkpoint", type=Path, help="the folder of a trained model to add")
    parser.add_argument("--precisions", nargs="+", choices=("bf16", "fp8"), default=["bf16", "fp8"])
    parser.add_argument("--against", nargs="+", default=[], help="vLLM's backends to compare with")
    parser.add_argument("--restart", action="store_true", help="also time a start with warm caches")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--expert-sets", type=int, help="by default one for each layer")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for a server to start")
    parser.add_argument("--show", action="store_true", help="print saved results; needs no GPU")
    args = parser.parse_args()
    if args.layers < 1:
        parser.error(f"--layers must be 1 or more, got {args.layers}")
    sets = args.layers if args.expert_sets is None else args.expert_sets
    if not 1 <= sets <= args.layers:
        parser.error(f"--expert-sets must be from 1 to the {args.layers} layers, got {sets}")
    if sets < args.layers and PACKED_MODELS.keys() & args.models:
        parser.error("backends repack 4-bit experts, so layers cannot share them; lower --layers")
    if args.checkpoint and not (args.checkpoint / "config.json").is_file():
        parser.error(f"--checkpoint must be a folder with a config.json, got {args.checkpoint}")
    if not (args.models or args.checkpoint):
        parser.error("there is nothing to serve; name --models or a --checkpoint")
    if args.show:
        try:
            rows = [row for path in args.json for row in json.loads(path.read_text())["servers"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"--show needs files that this script wrote: {error!r}")
    elif len(args.json) > 1:
        parser.error("a run writes one file; give one, or add --show")
    else:
        # An exit by exception stops the servers.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: terminated"))
        jobs = jobs_for(args.models, args.precisions, args.layers, sets, args.against)
        jobs += trained_jobs(args.checkpoint, args.against) if args.checkpoint else []
        rows = _run(args.json[0], jobs, args.timeout, args.restart)
    print(summary(rows))
    if failed := [f"{row['model']}-{row['backend']}" for row in rows if "failure" in row]:
        sys.exit(f"error: {', '.join(failed)} failed; the JSON has the end of each log")


if __name__ == "__main__":
    main()
