"""The kernels compile for real GPUs, which needs none to be present.

METASHUFFLE_TEST_TRITONS lists folders with other Triton releases, separated like PYTHONPATH.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from metashuffle_kernels.stages.gemm.handover import FIRST_BARRIER

OTHER_TRITONS = list(filter(None, os.environ.get("METASHUFFLE_TEST_TRITONS", "").split(os.pathsep)))
# The least that any GPU of the generation gives a block: Hopper, and sm_86, sm_89 and sm_120.
HOPPER_SHARED_BYTES, PORTABLE_SHARED_BYTES = 227 * 1024, 99 * 1024


def compile_variants(architecture, triton=None):
    path = os.pathsep.join(filter(None, [triton, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": path,
    }
    command = [sys.executable, Path(__file__).with_name("compile_variants.py"), str(architecture)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    "triton", [None, *OTHER_TRITONS], ids=lambda p: Path(p or "installed").name
)
def test_hopper_kernels(triton):
    assert triton is None or Path(triton, "triton").is_dir()
    kernels = compile_variants(90, triton)
    stages = "scout select scan place shuffle quantize spread gemv grouped_gemm pipelined_gemm"
    stages += " combine clear interleave units gemv_packed packed_gemm plan_counts convert"
    stages += " split shrink expand"
    assert {k["name"].strip("_") for k in kernels} == {f"{s}_kernel" for s in stages.split()}
    for kernel in kernels:
        assert kernel["shared"] <= HOPPER_SHARED_BYTES, kernel
        assert kernel["serves_any_batch"], kernel
        assert kernel["bound"] == kernel["declared"], kernel
        assert kernel.get("lost_products", 0) <= 0, kernel  # unrolling gives more
        assert not kernel.get("narrow_loads"), kernel
        assert "griddepcontrol" in kernel["instructions"], kernel
        if "gemm" in kernel["name"]:
            assert "wgmma" in kernel["instructions"] or kernel["narrow"], kernel
            assert "cp.async.bulk.tensor" in kernel["instructions"], kernel
        if kernel["name"].startswith(("_pipelined", "_packed")):
            assert kernel["last_barrier"] == FIRST_BARRIER.value - 1, kernel


@pytest.mark.parametrize("architecture", [80, 100])
def test_portable_kernels(architecture):
    kernels = compile_variants(architecture)
    assert {"gemv_kernel", "_grouped_gemm_kernel"} <= {kernel["name"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["shared"] <= PORTABLE_SHARED_BYTES, kernel
        assert kernel["serves_any_batch"], kernel
        assert kernel["bound"] == kernel["declared"], kernel
        assert kernel["instructions"] == [], kernel
