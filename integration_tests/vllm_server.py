"""Start a real `vllm serve` on 127.0.0.1, talk to it, and stop it."""

import contextlib
import gzip
import http.client
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

HOST = "127.0.0.1"

# Enough for the small models of the tests. A fixed KV cache spares vLLM its memory profiling,
# which assumes that no other process uses the card.
SMALL_SERVER = (
    *("--kv-cache-memory-bytes", "300000000", "--gpu-memory-utilization", "0.1"),
    *("--max-model-len", "2048", "--max-num-batched-tokens", "2048", "--max-num-seqs", "16"),
)


# Below the range from which the system hands out ports, since vLLM takes many of those.
_ports = itertools.count(10000 + os.getpid() % 100 * 50)


def _free_port() -> int:
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port := next(_ports)))
            return port


def serve_arguments(
    checkpoint: Path, backend: str, port: int, folder: Path, options: Sequence[str]
) -> list[str]:
    """What follows `vllm serve`. Compilation and CUDA graphs stay at vLLM's defaults."""
    profiler = {
        "profiler": "torch",
        "torch_profiler_dir": str(folder.resolve() / "trace"),
        "torch_profiler_with_stack": False,
        "torch_profiler_dump_cuda_time_total": False,
        "ignore_frontend": True,
    }
    return [
        str(checkpoint),
        *("--moe-backend", backend, "--host", HOST, "--port", str(port)),
        *("--skip-tokenizer-init", "--no-enable-prefix-caching", "--max-logprobs", "-1"),
        *("--profiler-config", json.dumps(profiler)),
        *("--worker-extension-cls", "vllm_probe.Probe"),
        *options,
    ]


class Server:
    """One server, which starts at once. Its log and traces go to `folder`."""

    def __init__(
        self, checkpoint: Path, backend: str, folder: Path, options: Sequence[str] = SMALL_SERVER
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.port = _free_port()

        paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
        environment = {
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "VLLM_CACHE_ROOT": str(checkpoint.parent / f"cache-{folder.name}"),
            "VLLM_SERVER_DEV_MODE": "1",  # Opens /collective_rpc, the way to the probe.
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": HOST,
        }
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
        command += serve_arguments(checkpoint, backend, self.port, folder, options)
        self._started = time.monotonic()
        with open(folder / "server.log", "w") as log:
            self._process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # The group holds its engine too.
        self._process.wait()

    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    def wait_until_ready(self, timeout: float) -> float:
        """Return the seconds since the start."""
        while (seconds := time.monotonic() - self._started) < timeout:
            if self._process.poll() is not None:
                raise RuntimeError(f"the server exited with status {self._process.returncode}")
            with contextlib.suppress(OSError):
                self._request("GET", "/health", timeout=2)
                return seconds
            time.sleep(0.5)
        raise TimeoutError(f"the server was not ready after {timeout} s")

    def complete(self, prompts: list[list[int]], new_tokens: int, **fields: object) -> list[dict]:
        """Decode greedily from prompts of token ids, all at once. Returns one choice for each."""
        body = {
            "prompt": prompts,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        return self._request("POST", "/v1/completions", body | fields)["choices"]

    def probe(self, method: str, *arguments: object) -> dict:
        """Call a method of `vllm_probe.Probe` inside the server's worker."""
        body = {"method": method, "args": [str(argument) for argument in arguments]}
        return self._request("POST", "/collective_rpc", body)["results"][0]

    def kernels_run_by(self, requests: Sequence[tuple[list[list[int]], int]]) -> dict[str, int]:
        """How often each GPU kernel ran in these `complete` calls, from torch's profiler."""
        self._request("POST", "/start_profile")
        for prompts, new_tokens in requests:
            self.complete(prompts, new_tokens)
        self._request("POST", "/stop_profile")
        trace = max((self.folder / "trace").rglob("*.json.gz"), key=os.path.getmtime)
        counts: dict[str, int] = {}
        for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]:
            if event.get("cat") == "kernel":
                counts[event["name"]] = counts.get(event["name"], 0) + 1
        return counts

    def _request(self, method: str, path: str, body: dict | None = None, timeout: float = 120):
        connection = http.client.HTTPConnection(HOST, self.port, timeout=timeout)
        with contextlib.closing(connection):
            if body is None:
                connection.request(method, path)
            else:
                headers = {"Content-Type": "application/json"}
                connection.request(method, path, json.dumps(body), headers)
            response = connection.getresponse()
            content = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {content[:1000]!r}")
        return json.loads(content) if content else None
