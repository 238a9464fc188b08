"""The instruments of scripts/serve_bench.py, checked without a server."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checkpoints import write_config
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_blocks import DEVICE, Loaded, engine_config
from vllm_server import serve_arguments

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))

import serve_bench
import serve_bench_requests
import serve_bench_worker

JOBS = serve_bench.jobs_for(["scout", "qwen3"], ["bf16", "fp8"], 48, 48)


def test_vllm_takes_the_options(tmp_path):
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    arguments = serve_arguments(tmp_path, "metashuffle", 8000, tmp_path, JOBS[0].options())
    parsed = parser.parse_args(["serve", *arguments])
    assert parsed.worker_extension_cls == "serve_bench_worker.Weights"
    assert parsed.load_format == "dummy"
    assert max(parsed.cudagraph_capture_sizes) == parsed.max_num_seqs == 128


@pytest.mark.usefixtures("single_rank")
@pytest.mark.parametrize("job", JOBS[::2], ids=lambda job: job.name)
def test_redrawn_weights_are_of_a_real_size_and_spread_the_tokens(job, tmp_path, monkeypatch):
    model = replace(job.model, hidden=256, width=128, experts=8, layers=3, heads=4, vocab=256)
    model = replace(model, top_k=min(model.top_k, 2))
    config = engine_config(write_config(model, tmp_path), load_format="dummy")
    sharing = serve_bench_worker.sharing(RoutedExperts.__init__, sets=2)
    monkeypatch.setattr(RoutedExperts, "__init__", sharing)
    loaded, worker = Loaded.load(model, config), serve_bench_worker.Weights()
    worker.get_model = lambda: loaded.module
    assert worker.bench_redraw()["expert_sets"] == 2

    assert worker.bench_watch_routes() == {"layers": 3}
    x = loaded.module.model.embed_tokens.weight[:128].detach()
    assert 0.02 < loaded(x).float().std() < 0.2
    spread = worker.bench_spread()
    assert spread["experts_used"] == 1
    assert spread["busiest_over_mean"] < 2
    assert torch.all(loaded.module.model.norm.weight == 1)


@pytest.mark.usefixtures("single_rank")
@pytest.mark.parametrize("name", serve_bench.PACKED_MODELS)
def test_4_bit_experts_are_drawn_before_they_are_converted(name, tmp_path, monkeypatch):
    ours, theirs = serve_bench.jobs_for([name], ["bf16", "fp8"], 2, 2)
    assert theirs.backend == "auto"
    model = replace(ours.model, hidden=256, width=128, experts=8, top_k=2, heads=8, vocab=256)
    changes = serve_bench.CONFIG_CHANGES.get(model.family, {})
    config = engine_config(write_config(model, tmp_path, **changes), load_format="dummy")
    draw = serve_bench_worker.draw_packed(DummyModelLoader.load_weights)
    monkeypatch.setattr(DummyModelLoader, "load_weights", draw)
    loaded, worker = Loaded.load(model, config), serve_bench_worker.Weights()
    worker.get_model = lambda: loaded.module
    assert worker.bench_redraw()["expert_sets"] == 2

    worker.bench_watch_routes()
    x = loaded.module.embed_input_ids(torch.arange(128, device=DEVICE))
    assert 0.02 < loaded(x).float().std() < 0.3
    assert worker.bench_spread()["busiest_over_mean"] < 2


@pytest.mark.parametrize("free", [84 * 10**9, 149 * 10**9])
def test_waves_hold_every_server_once_and_fit(free):
    waves = serve_bench.waves(JOBS, free)
    assert sorted(job.label for wave in waves for job in wave) == sorted(j.label for j in JOBS)
    assert all(sum(job.memory_bytes for job in wave) <= free for wave in waves)
    assert len(waves) < len(JOBS)


def test_with_shared_weights_all_servers_fit_an_h200_at_once():
    jobs = [replace(job, expert_sets=8) for job in JOBS]
    assert len(serve_bench.waves(jobs, 149 * 10**9)) == 1


def test_the_summary_takes_the_mean_over_precisions():
    times = {"bf16": (1.0, 4.0), "fp8": (3.0, 3.0)}
    rows = [
        {"model": f"scout-{precision}", "layers": 48, "backend": backend, "tpot_ms": time}
        for precision, pair in times.items()
        for backend, time in zip(("metashuffle", "triton"), pair, strict=True)
    ]
    assert "geometric mean | 0.500 of 2 | - | - | - | - |" in serve_bench.summary(rows)


def test_the_summary_names_each_other_backend_and_the_start_up_times():
    rows = [
        {"model": "gpt-oss-4bit", "layers": 6, "backend": backend, "tpot_ms": time}
        | {"start_s": 90, "restart_s": 40}
        for backend, time in (("metashuffle", 1.0), ("auto", 2.0), ("humming", 4.0))
    ]
    summary = serve_bench.summary(rows)
    assert "| gpt-oss-4bit, 6 layers, against humming | 1.00 / 4.00 = 0.250 |" in summary
    assert "- gpt-oss-4bit, auto: 90 s, then 40 s" in summary


def test_todays_models_run_in_their_own_format_against_the_default():
    jobs = serve_bench.jobs_for(list(serve_bench.SERVED_MODELS), ["bf16", "fp8"], 40, 4)
    assert [(job.label, job.model.precision) for job in jobs] == [
        ("qwen3.6-bf16-metashuffle", "bf16"),
        ("qwen3.6-bf16-auto", "bf16"),
        ("qwen3.5-tp8-fp8-metashuffle", "block"),
        ("qwen3.5-tp8-fp8-auto", "block"),
    ]


def test_a_trained_checkpoint_keeps_its_weights(tmp_path):
    folder = write_config(replace(JOBS[-1].model, layers=5), tmp_path)
    (folder / "model.safetensors").write_bytes(bytes(1000))
    ours, theirs = serve_bench.trained_jobs(folder)
    assert (ours.backend, theirs.backend, ours.model.layers) == ("metashuffle", "auto", 5)
    assert "dummy" not in ours.options()
    assert ours.memory_bytes == 1000 + ours.cache_bytes + serve_bench.OVERHEAD_BYTES


def test_the_summary_gives_the_range_over_the_rounds():
    def seconds(decode, prefill):
        return {"first token": [0.04], "decode": [decode], "prefill": prefill, "concurrent": [2]}

    turns = [seconds(1.0, [0.3, 0.1]), seconds(0.52, [0.2, 0.4])]
    row = {"model": "trained", "layers": 24, "backend": "auto"}
    summary = serve_bench.summary([row | {"turns": [*map(serve_bench_requests._figures, turns)]}])
    assert (
        "trained, auto: 5.00 to 10.00 ms per output token at batch 1; 100.00 to 200.00" in summary
    )
