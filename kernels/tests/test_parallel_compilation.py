"""The kernels of expert parallelism compile for Hopper, which needs none to be present."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_compilation import OTHER_TRITONS


@pytest.mark.parametrize(
    "triton", [None, *OTHER_TRITONS], ids=lambda p: Path(p or "installed").name
)
def test_parallel_kernels(triton):
    path = os.pathsep.join(filter(None, [triton, os.environ.get("PYTHONPATH")]))
    settings = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, Path(__file__).with_name("compile_parallel.py"), "90"]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    stages = "lay_out move select quantize add_up"
    assert set(result.stdout.split()) == {f"_{stage}_kernel" for stage in stages.split()}
