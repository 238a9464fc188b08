"""Two ranks of an SGLang server over the stand-in for DeepEP, on the one card or on the CPU.

NCCL takes two ranks on one GPU if they seem to be on different hosts, so each rank is started as a
node of its own.
"""

import json
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from local_server import HOST, free_port
from sglang_probe import WIRE_VARIABLE
from sglang_server import Server


class TwoNodes(Server):
    """The node that answers requests, and its `second`."""

    def __init__(self, checkpoint: Path, folder: Path, options: Sequence[str]) -> None:
        options = (
            *("--tp-size", "2", "--nnodes", "2", "--dist-init-addr", f"{HOST}:{_free_ports(10)}"),
            *("--moe-a2a-backend", "deepep", "--disable-custom-all-reduce", *options),
        )

        def arguments(rank: int, own: Path) -> tuple:
            variables = {
                WIRE_VARIABLE: "1",
                "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder.resolve()}/rendezvous",
                "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "16",
                "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
                "NCCL_HOSTID": own.name,
                "NCCL_IB_DISABLE": "1",
                "MALLOC_MMAP_THRESHOLD_": "131072",  # Or rows that gloo has carried seem to leak.
            }
            return checkpoint, "metashuffle", own, (*options, "--node-rank", str(rank)), variables

        super().__init__(*arguments(0, folder))
        self.second = Server(*arguments(1, folder.with_name(f"{folder.name}-1")))

    def has_exited(self) -> bool:
        if self.second.has_exited():
            raise RuntimeError(f"the second node has exited:\n{self.second.log()[-4000:]}")
        return super().has_exited()

    def stop(self) -> None:
        self.second.send(signal.SIGKILL)
        super().stop()
        self.second.stop()

    def probe_ranks(self, method: str) -> list[dict]:
        """The first node answers the request, perhaps before the second has had it."""
        answer = self.second.ask_at_next_flush(method)
        first, deadline = self.probe(method), time.monotonic() + 30
        while not (answer.exists() and answer.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.1)
        return [first, json.loads(answer.read_text())]


def _free_ports(count: int) -> int:
    """The first of several, since SGLang takes the next ones under DP attention."""
    return min(free_port() for _ in range(count))
