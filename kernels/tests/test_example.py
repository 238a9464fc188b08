"""The example of the bare layer runs."""

import runpy
from pathlib import Path


def test_the_example_runs(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "layer.py"))
    assert "gave [32, 512]" in capsys.readouterr().out
    assert 0.1 < example["y"].float().std() < 1
