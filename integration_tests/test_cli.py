"""`metashuffle check` and `metashuffle doctor`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from cli_configs import (
    BLOCKS,
    DEEPSEEK,
    GRANITE,
    QWEN3,
    write,
)
from typer.testing import CliRunner

from metashuffle_plugin.bench import check, report
from metashuffle_plugin.cli import app
from metashuffle_plugin.doctor import engines
from metashuffle_plugin.models.config import read

GPU = torch.cuda.is_available()
VLLM, SGLANG, _ = engines.ENGINES

without_gpu = pytest.mark.skipif(GPU, reason="is about machines without a GPU")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def pretend_installed(folder, monkeypatch, name, version):
    """A distribution's metadata, without its code."""
    (info := folder / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)


@without_gpu
def test_check_prints_a_line_for_the_answer_and_for_each_note(tmp_path):
    done = run("check", write(tmp_path, DEEPSEEK | BLOCKS), "--tp", 8)
    assert done.exit_code == 0
    assert done.stdout.splitlines() == [
        "Would be served on a Hopper GPU, by provider triton.",
        "deepseek_v3 in vLLM: top-8 of 256 experts, silu, FP8 per block of 128 × 128. "
        "On each GPU: E=256, D=7168, F=256.",
        "Nothing ran: there is no GPU.",
    ]


@pytest.mark.parametrize(("packages", "engine"), [("sglang", "sglang"), ("sglang vllm", "vllm")])
def test_check_asks_about_the_engine_that_is_installed(packages, engine, tmp_path, monkeypatch):
    monkeypatch.setattr("metashuffle_plugin.cli.check.installed", packages.split().__contains__)
    done = run("check", write(tmp_path, QWEN3), "--lora", "--json")
    assert json.loads(done.stdout)["engine"] == engine


@pytest.mark.parametrize(
    ("model", "cause"),
    [("absent.json", "cannot read"), ("/no/such/folder", "neither a path nor a hub name")],
)
def test_with_json_an_error_is_json_too(model, cause):
    done = run("check", model, "--json")
    assert done.exit_code == 2
    assert cause in json.loads(done.stdout)["error"]
    assert len(done.stderr.splitlines()) == 1


@without_gpu
def test_a_hub_name_downloads_the_config_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    done = run("check", "ibm-granite/granite-3.1-1b-a400m-instruct", "--tp", 2, "--json")
    verdict = json.loads(done.stdout)
    assert (verdict["served"], verdict["layer"]["local_width"]) == (True, 256)
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh", "relu2"])
def test_the_measurement_runs_the_models_activation(activation, tmp_path, capsys):
    config = GRANITE | {"hidden_size": 128, "num_local_experts": 8, "hidden_act": activation}
    config |= {"model_type": "nemotron_h"} if activation == "relu2" else {}
    verdict = check.measure(read(write(tmp_path, config), tp=8), [3], cpu=True)
    assert (verdict.served, verdict.provider) == (True, "torch")
    assert verdict.results.cases[0].activation == activation.replace("_pytorch", "")
    report.show_errors_and_times(verdict.results)
    assert (
        f"{verdict.results.cells[0].outcomes['metashuffle'].error:.2%}" in capsys.readouterr().out
    )


@pytest.mark.gpu
def test_on_a_gpu_check_measures_beside_vllm(tmp_path):
    done = run("check", write(tmp_path, GRANITE), "--json")
    assert done.exit_code == 0, done.output
    cells = json.loads(done.stdout)["results"]["cells"]
    assert [[o["status"] for o in cell["outcomes"].values()] for cell in cells] == [["ok"] * 2] * 4


def test_doctor_runs_a_layer_and_names_the_fix_for_a_list_that_leaves_us_out(monkeypatch):
    monkeypatch.setattr(engines, "ENGINES", (VLLM, SGLANG))
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    done = run("doctor", "--json")
    assert done.exit_code == 1
    found = {finding["name"]: finding for finding in json.loads(done.stdout)["findings"]}
    assert [name for name in found if found[name]["status"] == "problem"] == ["vLLM"]
    assert "VLLM_PLUGINS" in found["vLLM"]["detail"]
    assert found["layer"]["status"] == "ok"
    assert found["provider triton"]["status"] == found["GPU"]["status"] == ["absent", "ok"][GPU]
    assert found["SGLang"]["fix"] == "pip install 'metashuffle[sglang]'"


@without_gpu
@pytest.mark.parametrize(
    ("variables", "exit_code", "line"),
    [
        ({}, 0, "the defaults"),
        ({"METASHUFFLE_FALLBACK": "yes"}, 1, "METASHUFFLE_FALLBACK must be"),
        ({"METASHUFFLE_PROVIDER": "fbgemm"}, 1, "fix: unset METASHUFFLE_PROVIDER"),
    ],
)
def test_doctor_without_an_engine(variables, exit_code, line, monkeypatch):
    monkeypatch.setattr(engines, "ENGINES", (SGLANG,))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    done = run("doctor")
    assert done.exit_code == exit_code
    assert line in done.stdout


def test_doctor_sees_vllm_take_the_plugin():
    finding = engines.examine(VLLM)
    assert finding.status == "ok", finding


@pytest.mark.parametrize(
    ("version", "detail"), [("0.5.9", "is not supported"), ("1.0.1", "No module named 'sglang'")]
)
def test_doctor_on_an_old_and_on_a_broken_engine(version, detail, tmp_path, monkeypatch):
    pretend_installed(tmp_path, monkeypatch, "sglang", version)
    finding = engines.examine(SGLANG)
    assert finding.status == "problem"
    assert detail in finding.detail


def test_doctor_reports_a_torch_that_does_not_load(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so is missing')")
    (tmp_path / "triton.py").write_text("__version__ = '3.1.0'")
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "VLLM_PLUGINS": ""}
    command = [sys.executable, "-m", "metashuffle_plugin.cli", "doctor"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert "libcudart.so is missing" in done.stdout
    assert "3.1.0 is too old" in done.stdout
