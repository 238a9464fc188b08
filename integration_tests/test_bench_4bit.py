"""`metashuffle bench` on 4-bit weights, and with the activations of the models that have them."""

import re
from dataclasses import astuple, replace

import pytest
import served_models
import torch
from cli_configs import QWEN3, compressed, group, quantized, write
from test_bench import CPU, bench

from metashuffle_plugin.bench import cases, layer_suite, trials
from metashuffle_plugin.bench.cases import ACTIVATIONS, PRESETS, Case
from metashuffle_plugin.bench.operands import Source
from metashuffle_plugin.bench.peers import PEERS, vllms_kernels
from metashuffle_plugin.bench.results import OURS, Results
from metashuffle_plugin.models.config import read

MODELS = {name: case for name, case in PRESETS.items() if case.stored.bits == 4}
MODELS = {name: case for name, case in MODELS.items() if not case.stored.a8}
RATES = {"read_tbps": 1e-3, "bf16_tflops": 0.02, "fp8_tflops": 0.04}


def small(case):
    return replace(case, experts=4, top_k=2, hidden=256, width=128)


def measured(case, tokens=3, peers=(OURS, "padding", "slicing"), faults=None):
    layer_suite.check(case, tokens, CPU)
    return layer_suite.LayerBench(case, list(peers), faults or {}, CPU).measure(tokens, 0.0, RATES)


def test_the_models_run_on_the_cpu_and_their_results_load(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "PRESETS", {name: small(case) for name, case in MODELS.items()})
    path = tmp_path / "run.json"
    done = bench(*MODELS, "--cpu", "--tokens", "3", "--out", path, "--markdown")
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


@pytest.mark.parametrize(
    "case",
    [*map(small, MODELS.values()), Case("gptq", "int4-g64-zp-act", 4, 2, 256, 128)],
    ids=lambda case: case.name,
)
def test_the_floor_counts_what_a_checkpoint_stores(case):
    """With one token, two of the four experts are read."""
    weights = Source(CPU).weights(case)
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
    besides = {"mxfp4": {"vllm-openai", "vllm-flashinfer-cutlass"}, "int4": {"vllm-wna16"}}
    peers = [name for name in PEERS if name != "batch-invariant"]
    for case in MODELS.values():
        tried = {trial.peer for trial in trials.plan(peers, [case], [1])}
        assert tried == everywhere | besides.get(case.stored.format, set())
        assert vllms_kernels(case) in tried


def test_a_peer_that_faulted_in_its_trial_is_listed_and_not_run():
    faults = {"vllm-marlin": "a trial run died of SIGABRT"}
    cell = measured(small(MODELS["kimi-k2-tp8-int4-g32"]), 1, [OURS, *faults], faults)
    assert cell.us(OURS)
    assert cell.outcomes["vllm-marlin"].reason == faults["vllm-marlin"]


def test_the_help_names_every_peer():
    words = re.split(r"[,\s]+", re.sub(r"-\n\s+", "-", bench("--help").stdout))
    assert PEERS.keys() - {"batch-invariant"} <= set(words)


@pytest.mark.parametrize(
    ("model", "tp", "expected"),
    [
        ("gpt-oss-120b", 1, ("mxfp4", 128, 4, 2880, 2880, "swigluoai")),
        ("gpt-oss-20b", 4, ("mxfp4", 32, 4, 2880, 736, "swigluoai")),
        ("DeepSeek-V4-Flash", 4, ("mxfp4", 256, 6, 4096, 512, "silu")),
        ("Kimi-K2.5", 8, ("int4-g32", 384, 8, 7168, 256, "silu")),
        ("Kimi-K3", 8, ("mxfp4", 896, 16, 3584, 384, "situ")),
        ("MiniMax-M3", 8, ("bf16", 128, 4, 6144, 384, "swigluoai_uninterleave")),
    ],
)
def test_a_real_config_gives_its_layer(model, tp, expected, tmp_path):
    case, _ = cases.stand_in(read(served_models.write(model, tmp_path), tp))
    assert astuple(case)[1:-1] == expected


@pytest.mark.parametrize(
    ("fields", "precision"),
    [
        (quantized("awq", bits=4, group_size=128, zero_point=True), "int4-g128-zp"),
        (quantized("gptq", bits=4, group_size=-1, desc_act=True), "int4-row"),
        (quantized("gptq", bits=4, group_size=64, sym=True, desc_act=True), "int4-g64-act"),
        (quantized("modelopt", quant_algo="NVFP4"), "nvfp4"),
        (quantized("mxfp4"), "mxfp4"),
    ],
)
def test_a_configs_format_is_the_one_that_is_timed(fields, precision, tmp_path):
    sizes = {"num_experts": 8, "hidden_size": 128, "moe_intermediate_size": 128}
    config = write(tmp_path, QWEN3 | sizes | fields)
    options = ("--tokens", "1", "--peers", "metashuffle", "--out", path := tmp_path / "run.json")
    done = bench("--cpu", "--config", config, *options)
    assert done.exit_code == 0, done.output
    assert Results.load(path).cases[0].precision == precision


@pytest.mark.parametrize(
    ("fields", "tp", "cause"),
    [
        (quantized("gptq", bits=4, group_size=256), 1, "INT4 in groups of 256; pass --precision"),
        (quantized("gptq", bits=8, group_size=128), 1, "INT8 in groups of 128; pass --precision"),
        (quantized("mxfp8"), 1, "MXFP8 in groups of 32; pass --precision"),
        (compressed(group(4, "int")), 1, "8 activations; pass --precision"),
        (quantized("awq", bits=4, group_size=128), 4, "multiples of 128, got 2048 and 192"),
    ],
)
def test_a_format_that_cannot_be_timed_is_not_replaced_by_another(fields, tp, cause, tmp_path):
    config = write(tmp_path, QWEN3 | fields)
    done = bench("--cpu", "--config", config, "--tp", tp, "--out", tmp_path / "run.json")
    assert done.exit_code == 2
    assert cause in done.stderr


@pytest.mark.gpu
def test_the_peers_are_right_on_a_gpu(tmp_path):
    """Marlin ships as PTX, which an older driver refuses, and so may fail but not be wrong."""
    gpu = torch.device("cuda")
    peers = [name for name in PEERS if name.startswith("vllm") and not PEERS[name].absence(gpu)]
    if absence := PEERS["vllm-humming"].absence(gpu):
        pytest.skip(absence)
    options = ("--tokens", "8", "--peers", ",".join(peers), "--out", path := tmp_path / "run.json")
    done = bench("gpt-oss", "qwen3-30b-awq", "qwen3-235b", *options)
    assert done.exit_code == 0, done.output
    for cell in Results.load(path).cells:
        assert cell.speedup(), cell
        for name, outcome in cell.outcomes.items():
            allowed = ("ok", "skipped", "failed") if name == "vllm-marlin" else ("ok", "skipped")
            assert outcome.status in allowed, (cell.case, name, outcome)


def test_fp8_activations_are_left_out_where_no_kernel_has_them(tmp_path):
    options = ("--cpu", "--shape", "4,2,128,128", "--out", tmp_path / "run.json")
    done = bench(*options, "--precision", "mxfp4-a8")
    assert (done.exit_code, "need a Hopper GPU; drop the -a8" in done.stderr) == (2, True)


@pytest.mark.parametrize("shape", ["8,2,128,64", "8,1,128,64"])
def test_every_layer_gives_one_expert_parallel_ranks_share(shape, tmp_path):
    path = tmp_path / "run.json"
    done = bench("--cpu", "--shape", shape, "--ep", "4", "--tokens", "1,40", "--out", path)
    assert done.exit_code == 0, done.output
    results = Results.load(path)
    assert [(case.experts, case.ep) for case in results.cases] == [(8, 4)]
    for cell in results.cells:
        assert all(cell.us(name) for name in (OURS, "padding", "slicing", "grouped-mm")), cell
