"""Run one of the twenty in a whole vLLM engine on the GPU, and then with dequantised experts."""

import functools
import os
from pathlib import Path

import torch
import vllm_twenty_checkpoints as twenty
import vllm_twenty_layers as layers
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

LOAD_FORMAT = "experts_and_noise"
_OF_THE_KV_CACHE = (".q_scale", ".k_scale", ".v_scale", ".prob_scale", "_zero_point")


@register_model_loader(LOAD_FORMAT)
class ExpertsAndNoise(DefaultModelLoader):
    """The checkpoint's experts through the model's own loader, and noise for everything else."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config) -> None:
        torch.manual_seed(0)
        for path, module in model.named_modules():
            if not isinstance(module, RoutedExperts):
                for name, parameter in module.named_parameters(path, recurse=False):
                    parameter.copy_(_noise(name, parameter))
        self.load_config.load_format = "safetensors"
        model.load_weights(self.get_all_weights(model_config, model))


def _noise(name: str, parameter: torch.Tensor) -> torch.Tensor:
    """Each layer keeps its input's size, given that FP8 matrices have about 256 columns."""
    values = torch.randn(parameter.shape)
    if not parameter.is_floating_point() or name.endswith(_OF_THE_KV_CACHE):
        return parameter
    if "weight_scale" in name or "input_scale" in name:
        return torch.full_like(values, 1 / 16)
    if parameter.ndim < 2:
        return 0.1 * values if name.endswith(("bias", "sinks")) else torch.ones_like(values)
    unscaled = parameter.dtype == torch.float8_e4m3fn or "embed" in name
    return values if unscaled else values / parameter.shape[-1] ** 0.5


def use_dequantized_experts(model: torch.nn.Module, name: str, error: float) -> None:
    """From now on vLLM's router picks, and the float32 reference follows, off by `error`.

    Its sign alternates by column: Gemma normalises the experts' output, which would undo a gain.
    """
    for index, runner in zip(twenty.TWENTY[name].layers, layers.runners(model), strict=True):
        layer, weights = runner.routed_experts, twenty.dequantized(name, index)
        assert type(layer.quant_method.moe_kernel.fused_experts).__name__.startswith("MetaShuffle")

        def given(x, topk_weights, topk_ids, weights=weights, **_):
            gain = 1 + error * (-1) ** torch.arange(x.shape[1], device=x.device)
            return (gain * layers.expected(name, weights, x, topk_weights, topk_ids)).to(x)

        def routed(x, router_logits, given=given, router=runner.router, **_):
            return given(x, *router.select_experts(x, router_logits))

        layer.forward_modular, layer.forward_monolithic = given, routed


def check(name: str, folder: Path) -> dict:
    """The largest difference of a log-probability, and what experts 20% off make it."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    layers.register(name)
    engine = LLM(
        str(twenty.write(name, folder)),
        moe_backend="metashuffle",
        load_format=LOAD_FORMAT,
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_batched_tokens=128,
        max_num_seqs=8,
        max_logprobs=-1,
        kv_cache_memory_bytes=200_000_000,
        gpu_memory_utilization=0.05,
        **layers.OPTIONS,
    )
    ours = _logprobs(engine)
    references = []
    for error in (0.0, 0.2):
        engine.apply_model(functools.partial(use_dequantized_experts, name=name, error=error))
        references.append(_logprobs(engine))
    right, wrong = references
    return {
        "logit_difference": float((ours - right).abs().max()),
        "yardstick": float((wrong - right).abs().max()),
    }


def _logprobs(engine: LLM) -> torch.Tensor:
    """Of every token after each prompt. They run one by one, in batches of many sizes."""
    sampling = SamplingParams(max_tokens=1, logprobs=twenty.VOCAB, temperature=0, detokenize=False)
    generator, rows = torch.Generator().manual_seed(0), []
    for length in (1, 1, 2, 3, 4, 8, 16, 17, 33, 64, 100):
        prompt = torch.randint(1, twenty.VOCAB, (length,), generator=generator).tolist()
        (answer,) = engine.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        (found,) = answer.outputs[0].logprobs
        rows.append([found[token].logprob for token in range(twenty.VOCAB)])
    return torch.tensor(rows)
