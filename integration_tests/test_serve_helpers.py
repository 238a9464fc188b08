"""The instruments of test_vllm_serve.py, checked without a server."""

import logprobs
import pytest
import torch
from checkpoints import Model, write_checkpoint
from transformers import AutoModelForCausalLM
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_blocks import Loaded, engine_config
from vllm_probe import Probe
from vllm_server import SMALL_SERVER, serve_arguments


def test_the_command_line_selects_us(tmp_path):
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    options = (*SMALL_SERVER, "--jit-monitor-mode", "error")
    arguments = serve_arguments(tmp_path, "MetaShuffle", 8000, tmp_path, options)
    parsed = parser.parse_args(["serve", *arguments])
    assert (parsed.moe_backend, parsed.profiler_config.profiler) == ("metashuffle", "torch")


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
