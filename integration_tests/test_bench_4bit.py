"""`metashuffle bench` on 4-bit weights, and with the activations of the models that have them."""

from dataclasses import replace

import pytest
import torch
from test_bench import CPU, bench

from metashuffle_plugin.bench import cases, layer_suite, trials
from metashuffle_plugin.bench.cases import ACTIVATIONS, PRESETS, Case
from metashuffle_plugin.bench.operands import Source
from metashuffle_plugin.bench.peers import PEERS, vllms_kernels
from metashuffle_plugin.bench.results import OURS, Results

MODELS = {name: case for name, case in PRESETS.items() if case.stored.bits == 4}
RATES = {"read_tbps": 1e-3, "bf16_tflops": 0.02, "fp8_tflops": 0.04}


def small(case):
    return replace(case, experts=4, top_k=2, hidden=256, width=128)


def measured(case, tokens=3, peers=(OURS, "padding", "slicing"), faults=None):
    layer_suite.check(case, tokens, CPU)
    return layer_suite.LayerBench(case, list(peers), faults or {}, CPU).measure(tokens, 0.0, RATES)


def test_the_models_run_on_the_cpu_and_their_results_load(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "PRESETS", {name: small(case) for name, case in MODELS.items()})
    done = bench("--cpu", "--tokens", "3", "--out", path := tmp_path / "run.json", "--markdown")
    assert done.exit_code == 0, done.output
    assert "vllm-humming is absent: it needs a GPU" in done.stdout
    assert bench("--load", path, "--markdown").stdout == done.stdout
    results = Results.load(path)
    assert [f"{case.name}-{case.precision}" for case in results.cases] == list(MODELS)
    for cell in results.cells:
        assert all(cell.us(name) for name in (OURS, "padding", "slicing")), cell


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_is_timed(activation):
    cell = measured(Case("small", "mxfp4", 4, 2, 128, 64, activation))
    assert {outcome.status for outcome in cell.outcomes.values()} == {"ok"}


@pytest.mark.parametrize(
    ("model", "dropped"),
    [
        ("gpt-oss-120b-mxfp4", "w13_bias"),
        ("gpt-oss-120b-mxfp4", "w2_bias"),
        ("qwen3-30b-awq-int4-g128-zp", "w2_zero"),
        ("gpt-oss-120b-mxfp4", "activation"),
        ("deepseek-v4-flash-tp4-mxfp4", "activation"),
    ],
)
def test_a_peer_that_drops_part_of_the_model_is_wrong(model, dropped, monkeypatch):
    def build(case, weights):
        if dropped == "activation":
            return PEERS[OURS].build(replace(case, activation="silu"), weights)
        return PEERS[OURS].build(case, replace(weights, **{dropped: None}))

    monkeypatch.setitem(PEERS, "careless", replace(PEERS[OURS], build=build))
    cell = measured(small(MODELS[model]), peers=["careless"])
    assert cell.outcomes["careless"].status == "wrong"


@pytest.mark.parametrize("model", MODELS)
def test_the_floor_counts_what_a_checkpoint_stores(model):
    """With one token, two of the four experts are read."""
    weights = Source(CPU).weights(case := small(MODELS[model]))
    tensors = {name: t for name, t in vars(weights).items() if getattr(t, "ndim", 0) > 1}
    stored = sum(t.nbytes // (2 if "zero" in name else 1) for name, t in tensors.items())
    cell = measured(case, tokens=1, peers=[OURS])
    assert cell.bytes == stored // 2 + 2 * 2 * case.hidden
    assert cell.floor_us == pytest.approx(cell.bytes / 1000, abs=0.01)


def test_many_tokens_have_the_floor_of_bf16_arithmetic():
    cell = measured(Case("small", "mxfp4", 1, 1, 128, 128), 64, peers=[])
    assert cell.floor_us == pytest.approx(cell.flops / 20_000, abs=0.01)


def test_each_4bit_peer_has_a_trial_on_the_models_that_it_takes():
    everywhere = {OURS, "vllm-humming", "vllm-humming-grouped", "vllm-marlin"}
    besides = {"mxfp4": {"vllm-openai"}, "int4": {"vllm-wna16"}, "nvfp4": set()}
    peers = [name for name in PEERS if name != "batch-invariant"]
    for case in MODELS.values():
        tried = {trial.peer for trial in trials.plan(peers, [case], [1])}
        assert tried == everywhere | besides[case.stored.format]
        assert vllms_kernels(case) in tried


def test_a_peer_that_faulted_in_its_trial_is_listed_and_not_run():
    faults = {"vllm-marlin": "a trial run died of SIGABRT"}
    cell = measured(small(MODELS["kimi-k2-tp8-int4-g32"]), 1, [OURS, *faults], faults)
    assert cell.us(OURS)
    assert cell.outcomes["vllm-marlin"].reason == faults["vllm-marlin"]


def test_the_help_names_every_peer():
    words = bench("--help").stdout.replace(",", " ").split()
    assert PEERS.keys() - {"batch-invariant"} <= set(words)


@pytest.mark.gpu
def test_the_peers_are_right_on_a_gpu(tmp_path):
    """Marlin ships as PTX, which an older driver refuses, and so may fail but not be wrong."""
    peers = [name for name in PEERS if name.startswith("vllm")]
    if absence := PEERS["vllm-humming"].absence(torch.device("cuda")):
        pytest.skip(absence)
    options = ("--tokens", "8", "--peers", ",".join(peers), "--out", path := tmp_path / "run.json")
    done = bench("gpt-oss", "qwen3-30b-awq", "qwen3-235b", *options)
    assert done.exit_code == 0, done.output
    for cell in Results.load(path).cells:
        assert cell.speedup(), cell
        for name, outcome in cell.outcomes.items():
            allowed = ("ok", "skipped", "failed") if name == "vllm-marlin" else ("ok", "skipped")
            assert outcome.status in allowed, (cell.case, name, outcome)
