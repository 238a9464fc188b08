"""The instruments of the server tests, checked without a server."""

from dataclasses import replace

import logprobs
import prometheus_client
import pytest
import test_serve_model
import test_serve_speculation
import torch
from checkpoints import Model, write_checkpoint
from transformers import AutoModelForCausalLM
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.glm4_moe_mtp import Glm4MoeMTP
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.spec_decode.metrics import SpecDecodingProm, SpecDecodingStats
from vllm_blocks import DEVICE, Loaded, engine_config, forward_pass
from vllm_probe import Probe
from vllm_server import SMALL_SERVER, draft_counts, serve_arguments


def parse(folder, *options):
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    arguments = serve_arguments(folder, "MetaShuffle", 8000, folder, (*SMALL_SERVER, *options))
    return parser.parse_args(["serve", *arguments])


def test_the_command_line_selects_us(tmp_path):
    parsed = parse(tmp_path, "--jit-monitor-mode", "error", *test_serve_model.OPTIONS["vllm"])
    assert (parsed.moe_backend, parsed.profiler_config.profiler) == ("metashuffle", "torch")
    assert parsed.cudagraph_capture_sizes == [1, 8, 64]


def speculating(folder, method, model):
    options = parse(folder, *test_serve_speculation.OPTIONS["vllm"][method]).speculative_config
    ModelRegistry.register_model("Glm4MoeMTPModel", Glm4MoeMTP)
    return engine_config(write_checkpoint(model, folder), speculative_config=options)


def test_draft_counts_are_read_from_vllms_metrics(tmp_path):
    config = speculating(tmp_path, "ngram", Model("glm")).speculative_config
    stats = SpecDecodingStats.new(config.num_speculative_tokens)
    stats.observe_draft_stats_per_req(3, num_accepted_tokens=2, num_verified_tokens=3)
    SpecDecodingProm(config, ["model_name", "engine"], {0: ["/a folder", "0"]}).observe(stats)
    text = prometheus_client.generate_latest().decode()
    assert draft_counts(text) == {"proposed": 3, "accepted": 2}


@pytest.mark.usefixtures("single_rank")
@torch.no_grad()
def test_the_draft_runs_on_our_experts_and_needs_them_to_count(tmp_path):
    """vLLM's own draft class, without its attention."""
    model = replace(test_serve_speculation.MODEL, experts=16)
    config = speculating(tmp_path, "mtp", model)
    with set_current_vllm_config(config):
        draft = get_model(
            vllm_config=config, model_config=config.speculative_config.draft_model_config
        )
    (layer,) = draft.model.layers.values()
    experts = layer.mtp_block.mlp.experts.routed_experts.quant_method.moe_kernel.fused_experts
    assert type(experts).__name__.startswith("MetaShuffle")

    def share_right():
        tokens = torch.arange(1, 33, device=DEVICE)
        with forward_pass(config, len(tokens)):
            x = layer.eh_proj(torch.cat([draft.embed_input_ids(tokens - n) for n in (0, 1)], 1))
            logits = draft.compute_logits(x + layer.mtp_block.mlp(x.clone()))
        return (logits.argmax(1) == tokens + 1).float().mean()

    assert share_right() == 1
    probe = Probe()
    probe.get_draft_model = lambda: draft
    assert probe.probe_silence_draft() == {"layers": 1}
    assert share_right() < 0.1


@pytest.mark.usefixtures("single_rank")
@pytest.mark.parametrize("precision", ["bf16", "channel", "block"])
def test_the_probe_scales_the_experts_output(precision, tmp_path):
    model = Model("qwen3", precision, layers=2)
    loaded = Loaded.load(model, engine_config(write_checkpoint(model, tmp_path)))
    x = loaded.tokens(20)
    before = loaded(x)

    probe = Probe()
    probe.get_model = lambda: loaded.module
    for factor in (0.5, 2.0):
        assert probe.probe_scale_experts(str(factor)) == {"layers": 2}
        assert torch.equal(loaded(x), factor * before)


@torch.no_grad()
def test_agreement_passes_rounding_noise_and_catches_a_tenth(tmp_path):
    """On Transformers' Qwen3-MoE, with FP8 rounding of the experts' input as the noise."""
    model = Model("qwen3", hidden=1024, width=128, experts=16, top_k=4, layers=2)
    module = AutoModelForCausalLM.from_pretrained(
        write_checkpoint(model, tmp_path / "model"), dtype=torch.float32
    )
    tokens = torch.randint(model.vocab, (1, 72), generator=torch.Generator().manual_seed(0))

    def answer(factor, rounded=False):
        def change_input(_, args):
            return (args[0].to(torch.float8_e4m3fn).float(), *args[1:]) if rounded else args

        hooks = []
        for layer in module.model.layers:
            hooks.append(layer.mlp.experts.register_forward_pre_hook(change_input))
            hooks.append(layer.mlp.experts.register_forward_hook(lambda *call: factor * call[2]))
        values = module(tokens).logits[0].log_softmax(1)
        for hook in hooks:
            hook.remove()
        return values

    yardstick = (answer(1), answer(logprobs.LOW), answer(logprobs.HIGH))
    assert torch.equal(yardstick[0].argmax(1), (tokens[0] + 1) % model.vocab)

    noisy = logprobs.agreement(answer(1, rounded=True), *yardstick)
    assert noisy.holds("fp8"), noisy
    assert noisy.error > 0.01
    weak = logprobs.agreement(answer(0.9, rounded=True), *yardstick)
    assert not weak.holds("fp8")
    assert weak.gain == pytest.approx(0.9, abs=0.02)
