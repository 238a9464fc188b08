"""The example of the bare layer runs, and computes the layer."""

import runpy
from pathlib import Path

from cases import reference_moe
from tolerances import assert_rows_close


def test_the_example_runs(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "layer.py"))
    assert "gave [32, 512]" in capsys.readouterr().out
    want = reference_moe(*(example[name] for name in ("x", "logits", "weights", "routing")))
    assert_rows_close(example["y"], want, "bf16")
