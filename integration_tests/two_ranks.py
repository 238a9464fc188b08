"""Run a test file as the two ranks of one job."""

import os
import subprocess
import sys
import time
from pathlib import Path

VLLM_ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "METASHUFFLE_PROVIDER": "torch",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


def run(script: str, folder: Path, environment: dict[str, str], timeout: float) -> list[str]:
    """Each rank gets `folder` and its number as arguments. Returns both ranks' output."""
    ranks, environment = [], environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        for rank in range(2):
            with open(folder / f"{rank}.log", "w") as log:
                command = [sys.executable, script, str(folder), str(rank)]
                ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        # A rank whose peer has failed would wait for it.
        deadline = time.monotonic() + timeout
        while None in (codes := [process.poll() for process in ranks]) and not any(codes):
            assert time.monotonic() < deadline, f"the ranks did not end in {timeout} s"
            time.sleep(0.2)
    finally:
        for process in ranks:
            process.kill()
    return [(folder / f"{rank}.log").read_text() for rank in range(2)]
