"""An engine's server as a process of our own on 127.0.0.1: start it, talk to it, and stop it."""

import contextlib
import gzip
import http.client
import itertools
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

HOST = "127.0.0.1"
START_SECONDS = float(os.environ.get("METASHUFFLE_SERVE_TIMEOUT", "600"))

# Below the range from which the system hands out ports, since the engines take many of those.
_ports = itertools.count(10000 + os.getpid() % 400 * 50)


def results_folder(tmp_path_factory) -> Path:
    """Where servers keep their logs and figures."""
    return Path(os.environ.get("METASHUFFLE_SERVE_RESULTS") or tmp_path_factory.mktemp("serve"))


def free_port() -> int:
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port := next(_ports)))
            return port


def busy_microseconds(kernels: list[dict]) -> float:
    """The time during which any kernel ran. Kernels of different streams overlap."""
    busy, reached = 0.0, float("-inf")
    for kernel in sorted(kernels, key=lambda kernel: kernel["ts"]):
        end = kernel["ts"] + kernel["dur"]
        busy += max(0.0, end - max(kernel["ts"], reached))
        reached = max(reached, end)
    return busy


class LocalServer:
    """Its log and traces go to `folder`. Each engine's subclass adds `complete`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.port = free_port()
        self._headers: dict[str, str] = {}

    def _start(self, command: list[str], variables: dict[str, str]) -> None:
        """The server can import the modules beside this one, and those in its folder."""
        paths = [str(Path(__file__).parent), str(self.folder.resolve()), os.getenv("PYTHONPATH")]
        environment = {
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            **variables,
        }
        self._started = time.monotonic()
        with open(self.folder / "server.log", "w") as log:
            self._process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self.send(signal.SIGKILL)
        self._process.wait()

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)  # The group holds its engine too.

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    def wait_until_ready(self, timeout: float) -> float:
        """Return the seconds since the start."""
        while (seconds := time.monotonic() - self._started) < timeout:
            if self.has_exited():
                raise RuntimeError(f"the server exited with status {self._process.returncode}")
            with contextlib.suppress(OSError, RuntimeError):  # SGLang first answers 503.
                self._request("GET", "/health", timeout=5)
                return seconds
            time.sleep(0.5)
        raise TimeoutError(f"the server was not ready after {timeout} s")

    def profile(self, requests: Sequence[tuple[list[list[int]], int]]) -> list[dict]:
        """The GPU kernels that ran in these `complete` calls, as events of torch's profiler."""
        self._request("POST", "/start_profile", self._profiler_options())
        for prompts, new_tokens in requests:
            self.complete(prompts, new_tokens)
        self._request("POST", "/stop_profile")
        trace = max((self.folder / "trace").rglob("*.json.gz"), key=os.path.getmtime)
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        return [event for event in events if event.get("cat") == "kernel"]

    def _profiler_options(self) -> dict | None:
        """None for an engine that takes them on its command line."""
        return None

    def _request(self, method: str, path: str, body: dict | None = None, timeout: float = 120):
        connection = http.client.HTTPConnection(HOST, self.port, timeout=timeout)
        with contextlib.closing(connection):
            if body is None:
                connection.request(method, path, headers=self._headers)
            else:
                headers = self._headers | {"Content-Type": "application/json"}
                connection.request(method, path, json.dumps(body), headers)
            response = connection.getresponse()
            content = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {content[:1000]!r}")
        is_json = "json" in response.getheader("Content-Type", "")
        return json.loads(content) if content and is_json else content.decode()
