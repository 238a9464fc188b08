"""Two ranks of `vllm serve` on the one card.

NCCL takes two ranks on one GPU if they seem to be on different hosts, so each rank is started as a
node of its own.
"""

import json
import re
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from local_server import HOST, free_port
from serve_runs import Run
from vllm_server import Server

EAGER = ("--enforce-eager",)
# After these a node may live on, waiting for its other micro-batch or for its peer.
_FATAL = re.compile(r"Microbatch \d+ failed|EngineCore (failed to start|encountered a fatal error)")


def tensor_nodes(*options: str) -> list[tuple[str, ...]]:
    options += ("--tensor-parallel-size", "2", "--nnodes", "2")
    options += ("--master-addr", HOST, "--master-port", str(free_port()))
    return [(*options, "--node-rank", "0"), (*options, "--node-rank", "1", "--headless")]


def data_nodes(*options: str) -> list[tuple[str, ...]]:
    options += ("--data-parallel-size", "2", "--data-parallel-size-local", "1")
    options += ("--data-parallel-address", HOST, "--data-parallel-rpc-port", str(free_port()))
    return [
        (*options, "--api-server-count", "1"),
        (*options, "--data-parallel-start-rank", "1", "--headless"),
    ]


def balancer(**fields: object) -> tuple[str, ...]:
    """The options under which vLLM keeps two redundant experts, and moves experts often."""
    config = {"num_redundant_experts": 2, "window_size": 20, "step_interval": 20}
    config |= {"use_async": False, "communicator": "torch_gloo", **fields}
    return ("--enable-eplb", "--eplb-config", json.dumps(config))


class TwoNodes(Server):
    """The node that answers requests, and its `second`. If either fails, both are stopped.

    Args:
        options: for each node.
        modules: the source of further modules that the nodes can import, by name.
    """

    def __init__(
        self,
        checkpoint: Path,
        folder: Path,
        options: Sequence[Sequence[str]],
        modules: Mapping[str, str] | None = None,
    ) -> None:
        def arguments(folder: Path, options: Sequence[str]) -> tuple:
            folder.mkdir(parents=True, exist_ok=True)
            for name, source in (modules or {}).items():
                (folder / f"{name}.py").write_text(source)
            variables = {
                "NCCL_HOSTID": folder.name,
                "NCCL_SOCKET_IFNAME": "lo",
                "NCCL_IB_DISABLE": "1",
                "GLOO_SOCKET_IFNAME": "lo",
                "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
                "MALLOC_MMAP_THRESHOLD_": "131072",  # Or rows that gloo has carried seem to leak.
            }
            options = ("--disable-custom-all-reduce", *options)
            return checkpoint, "metashuffle", folder, options, variables

        super().__init__(*arguments(folder, options[0]))
        self.second = Server(*arguments(_second_folder(folder), options[1]))
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()

    def stop(self) -> None:
        self._stopping.set()
        self._watcher.join()

    def abandon(self) -> None:
        """Have the workers log where their threads stand, which ends the other processes."""
        if self._watcher.is_alive():
            time.sleep(3)  # A request may fail before the node has logged why.
            for node in (self, self.second):
                node.send(signal.SIGUSR1)
            self._watcher.join(10)

    def _watch(self) -> None:
        nodes, failed = (self, self.second), False
        try:
            while not failed and not self._stopping.wait(1):
                failed = any(node.has_exited() or _FATAL.search(node.log()) for node in nodes)
            time.sleep(2 * failed)  # For the rest of the traceback.
        finally:
            for node in nodes:  # Or the second to die may log the loss of its peer as an error.
                node.send(signal.SIGSTOP)
            for node in nodes:
                Server.stop(node)
        if failed:  # A failed test shows the end of the first node's log.
            causes = [f"\nIn {node.folder.name}:\n{_cause(node.log())}\n" for node in nodes]
            with open(self.folder / "server.log", "a") as log:
                log.writelines(causes)


def logs_of_both(run: Run) -> list[str]:
    return [run.log, Run(_second_folder(run.folder)).log]


def _second_folder(first: Path) -> Path:
    return first.with_name(f"{first.name}-1")


def _cause(log: str) -> str:
    """The end of the first fatal traceback, without its lines' prefixes, or else of the log."""
    if fatal := _FATAL.search(log):
        lines = "\n".join(re.findall(r" ERROR [^\]\n]*\] (.*)", log[fatal.start() :]))
        if traceback := re.search(r"^Traceback.*\n( .*\n)*.*", lines, re.M):
            log = traceback[0]
    return log[-2800:]
