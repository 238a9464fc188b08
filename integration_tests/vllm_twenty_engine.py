"""Run one of the twenty in a whole vLLM engine on the GPU, and then with dequantised experts."""

import functools
import os
from pathlib import Path

import torch
import twenty_logits
import vllm_twenty_checkpoints as twenty
import vllm_twenty_layers as layers
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

LOAD_FORMAT = "experts_and_noise"


@register_model_loader(LOAD_FORMAT)
class ExpertsAndNoise(DefaultModelLoader):
    """The checkpoint's experts through the model's own loader, and noise for everything else."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config) -> None:
        twenty_logits.fill_with_noise(model, RoutedExperts)
        self.load_config.load_format = "safetensors"
        model.load_weights(self.get_all_weights(model_config, model))


def check(name: str, folder: Path, backend: str) -> dict:
    """Compare the log-probabilities, as `twenty_logits.compare` does."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    layers.register(name)
    engine = LLM(
        str(twenty.write(name, folder)),
        moe_backend=backend,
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
    (served_by,) = engine.apply_model(_experts_classes)
    assert all(each.startswith("MetaShuffle") == (backend == "metashuffle") for each in served_by)

    def use_reference(error: float) -> None:
        engine.apply_model(functools.partial(layers.use_dequantized, name=name, error=error))

    return twenty_logits.compare(functools.partial(_logprobs, engine), use_reference)


def _experts_classes(model: torch.nn.Module) -> list[str]:
    return [layers.experts_class(runner) for runner in layers.runners(model)]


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
