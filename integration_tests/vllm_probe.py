"""Methods that `--worker-extension-cls` adds to a test server's worker. Arguments are strings."""

import faulthandler
import json
import signal
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import deep_ep_graph_wire
import deep_ep_wire
import psutil
import torch


class Probe:
    def probe_into_file(self, folder: str, method: str) -> dict:
        rank = self.vllm_config.parallel_config.data_parallel_rank
        Path(folder, f"{method}-{rank}.json").write_text(json.dumps(getattr(self, method)()))
        return {}

    def probe_scale_experts(self, factor: str) -> dict:
        """Make the routed experts' output `factor` times that of the checkpoint.

        The change is made in place, so it reaches the captured CUDA graphs too.
        """
        if not hasattr(self, "_probe_originals"):
            tensors = [_output_factor(layer).data for layer in _layers(self.get_model())]
            self._probe_originals = [(tensor, tensor.clone()) for tensor in tensors]
        with torch.inference_mode():
            for tensor, original in self._probe_originals:
                tensor.copy_(original * float(factor))
        return {"layers": len(self._probe_originals)}

    def probe_silence_draft(self) -> dict:
        """Make the routed experts of the speculative draft give zeros, in captured graphs too."""
        layers = _layers(self.get_draft_model())
        with torch.inference_mode():
            for layer in layers:
                _output_factor(layer).zero_()
        return {"layers": len(layers)}

    def probe_silence_one_expert(self) -> dict:
        """Make this rank's last expert give zeros, in the last layer alone."""
        with torch.inference_mode():
            _output_factor(_layers(self.get_model())[-1])[-1].zero_()
        return {}

    def probe_wire(self) -> dict:
        """Since the last call: the stand-in wire's tally, and the calls of the shared experts.

        One is "hidden" if it came between the sending of its own batch's results and their arrival.
        """
        if not hasattr(self, "_probe_shared"):
            self._probe_shared = calls = Counter()

            def count(*_: object) -> None:
                calls.update(shared=1, hidden=int(deep_ep_wire.results_are_on_their_way()))

            for layer in self.get_model().model.layers:
                layer.mlp.shared_experts.register_forward_pre_hook(count)
        counts = {**deep_ep_wire.tally, **self._probe_shared}
        deep_ep_wire.tally.clear()
        self._probe_shared.clear()
        return counts

    def probe_replays(self) -> dict:
        return deep_ep_graph_wire.replayed()

    def probe_memory(self) -> dict:
        """In bytes: the peak of live tensors since the last call, and the CUDA graphs' pools."""
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        segments = torch.cuda.memory_snapshot()
        graphs = sum(s["total_size"] for s in segments if any(s["segment_pool_id"]))
        return {"peak": peak, "graphs": graphs}

    def probe_held_memory(self) -> dict:
        """In bytes, now: live tensors, the allocator's pool, and the process's host memory."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return {
            "tensors": torch.cuda.memory_allocated(),
            "pool": torch.cuda.memory_reserved(),
            "host": psutil.Process().memory_info().rss,
        }

    def probe_placement(self) -> dict:
        """A number for each of this rank's experts, which tells them apart."""
        return {"sums": _layers(self.get_model())[0].w2_weight.float().sum((1, 2)).tolist()}


def _layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if hasattr(module, "w2_weight")]


def _output_factor(layer: torch.nn.Module) -> torch.Tensor:
    """The tensor that the experts' output is proportional to: w2's scale if it has one, or w2."""
    names = ("w2_weight_scale_inv", "w2_weight_scale", "w2_weight")
    return next(getattr(layer, name) for name in names if hasattr(layer, name))


def _multiply_with_torch(gate: torch.nn.Module) -> None:
    gate.allow_bf16x3_router_gemm = False


# On Hopper, vLLM imports the CuTe DSL for a router in float32, as GLM's, even where it is missing.
if find_spec("vllm") and not find_spec("cutlass"):  # SGLang's probe imports this file too.
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    GateLinear._register_sm90_bf16x3_warmup = _multiply_with_torch

faulthandler.register(signal.SIGUSR1, sys.__stderr__)  # Shows where a worker hangs.
