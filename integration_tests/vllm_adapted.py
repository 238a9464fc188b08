"""A model inside vLLM under its LoRA manager, beside what merged weights would give."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import vllm_adapters
from block_reference import assert_rows_match, quantizes_rows
from checkpoints import DEEPSEEK_SCALING, expert_biases, expert_weights, stored_weights
from vllm.config import set_current_vllm_config
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.platforms import current_platform
from vllm_adapters import Factors, OnExperts
from vllm_blocks import DEVICE, Loaded

import metashuffle_kernels as ms
from metashuffle_kernels import reference

LORA = {"enable_lora": True, "max_loras": 2, "max_num_seqs": 64}


class Punica(PunicaWrapperCPU, PunicaWrapperGPU):
    """vLLM's CPU kernels for the dense layers, and its GPU wrapper's record of a batch."""

    __init__ = PunicaWrapperGPU.__init__

    def update_metadata(self, mapping: LoRAMapping, *slots: object) -> None:
        PunicaWrapperGPU.update_metadata(self, mapping, *slots)
        self._update_prefill_metadata(self.token_lora_indices)


@contextmanager
def expert_lora_on_the_cpu() -> Iterator[None]:
    ours = patch.object(current_platform, "get_punica_wrapper", lambda: f"{__name__}.Punica")
    with ours if DEVICE == "cpu" else nullcontext():
        yield


class Adapted:
    """As vLLM's model runner sets it up. Adapters are written under `folder`."""

    def __init__(self, loaded: Loaded, folder: Path) -> None:
        self.loaded, self.folder, config = loaded, folder, loaded.config
        with set_current_vllm_config(config):
            self.manager = LRUCacheWorkerLoRAManager(config, torch.device(DEVICE), {})
            self.manager.create_lora_manager(loaded.module, config)

    def request(self, number: int, factors: Factors, **options: bool) -> LoRARequest:
        path = self.folder / f"adapter-{number}"
        if not path.exists():
            vllm_adapters.write(factors, path)
        return LoRARequest(f"adapter-{number}", number, str(path), **options)

    def activate(self, requests: list[LoRARequest], numbers: list[int]) -> None:
        """`numbers` names each token's adapter, or is 0."""
        mapping = LoRAMapping(tuple(numbers), tuple(numbers[:1]), is_prefill=True)
        self.manager.set_active_adapters(set(requests), mapping)

    def add(self, number: int, form: str = "2d") -> LoRARequest:
        """Load the adapter on the experts that has this number as its seed."""
        factors = OnExperts(self.loaded.model, number, form).factors()
        request = self.request(number, factors, is_3d_lora_weight=form == "3d")
        self.manager.add_adapter(request)
        return request

    def assert_right(self, numbers: list[int], form: str = "2d", **context: object) -> None:
        """Run tokens that take the adapters of `add`, or none for 0."""
        self.activate([self.add(number, form) for number in sorted({*numbers} - {0})], numbers)
        model, x = self.loaded.model, self.loaded.tokens(len(numbers), seed=len(numbers))
        output, (scores, ids) = self.loaded(x, **context).float().cpu(), self.loaded.routes(x)
        x, base = x.float().cpu(), stored_weights(model, 0)
        if model.has_shared_expert:
            shared = _weights(*expert_weights(model, 0, shared=True))
            output -= reference.moe(x, x[:, :1], shared, ms.Routing(1))
        activation, biases = ms.Activation(), {}
        if model.family == "gpt_oss":
            activation = ms.Activation("silu", limit=7.0, alpha=1.702, beta=1.0)
            gate, up, down = expert_biases(model, 0)
            biases = {"w13_bias": torch.cat([gate, up], 1), "w2_bias": down}

        expected = torch.empty_like(x)
        for number in {*numbers}:
            rows = torch.tensor(numbers) == number
            matrices = OnExperts(model, number, form).merged(base) if number else base
            weights = _weights(*matrices, **biases)
            routed = x[rows], ids[rows], scores[rows], weights, model.family == "llama4"
            expected[rows] = reference.experts(*routed, activation)
        expected *= DEEPSEEK_SCALING if model.routes_like_deepseek else 1
        assert_rows_match(output, expected, fp8=quantizes_rows(model.precision))


def _weights(*matrices: torch.Tensor, **biases: torch.Tensor) -> ms.ExpertWeights:
    gate, up, down = matrices
    return ms.ExpertWeights(torch.cat([gate, up], 1), down, **biases)
