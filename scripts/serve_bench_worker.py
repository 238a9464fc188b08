"""The part of serve_bench.py that runs inside a server's worker, which imports it first."""

import functools
import math
import os
import zlib
from collections.abc import Callable
from typing import Any

import torch
import wrapt

SETS_VARIABLE = "SERVE_BENCH_EXPERT_SETS"
FP8_SPREAD = 64.0
CODE_SPREAD = 4.0  # About the size of a random 4-bit code.


class Weights:
    """Methods that `--worker-extension-cls` adds to a server's worker."""

    get_model: Callable[[], torch.nn.Module]

    def bench_redraw(self) -> dict[str, int]:
        """Give every matrix values of a trained size, in place, so that captured graphs see them.

        What attention and the experts add to the residual stream is kept small, so that a token's
        own embedding decides its route in every layer.
        """
        redrawn, expert_sets = 0, set()
        with torch.inference_mode():
            for path, module in self.get_model().named_modules():
                if _is_packed(module):  # `draw_packed` has seen to these.
                    expert_sets.add(id(module))
                    continue
                tensors = dict(module.named_parameters(recurse=False))
                for name in tensors.keys() & {"weight", "w13_weight", "w2_weight"}:
                    scale = tensors.get(f"{name}_scale", tensors.get(f"{name}_scale_inv"))
                    _redraw(f"{path}.{name}", tensors[name], scale)
                    redrawn += 1
                    if name == "w2_weight":
                        expert_sets.add(tensors[name].data_ptr())
        return {"tensors": redrawn, "expert_sets": len(expert_sets)}

    def bench_watch_routes(self) -> dict[str, int]:
        """Count the routes of calls that run outside CUDA graphs, until `bench_spread`."""
        self._bench_counts: list[torch.Tensor] = []
        modules = self.get_model().modules()
        self._bench_runners: list[Any] = [m for m in modules if hasattr(m, "_apply_quant_method")]
        for runner in self._bench_runners:
            runner._apply_quant_method = _counting(runner, self._bench_counts)
        return {"layers": len(self._bench_runners)}

    def bench_spread(self) -> dict[str, float]:
        """In the worst layer: the share of experts in use, and the busiest one over the mean."""
        for runner in self._bench_runners:
            del runner._apply_quant_method
        counts = torch.stack(self._bench_counts).float()
        return {
            "experts_used": float((counts > 0).float().mean(1).min()),
            "busiest_over_mean": float((counts.amax(1) / counts.mean(1)).max()),
        }


def _redraw(name: str, weight: torch.Tensor, scale: torch.Tensor | None) -> None:
    if weight.dim() == 1:  # A norm.
        weight.data.fill_(1)
        return
    size = 1.0 if "embed" in name else weight.shape[-1] ** -0.5
    if any(part in name for part in ("o_proj", "down_proj", "w2_weight")):
        size *= 0.1
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    if scale is None:
        weight.data.normal_(std=size, generator=generator)
        return
    scale.data.fill_(size / FP8_SPREAD)
    for matrices in weight.data.split(16):
        values = torch.empty_like(matrices, dtype=torch.bfloat16).normal_(generator=generator)
        matrices.copy_(values.clamp_(-6, 6).mul_(FP8_SPREAD))


def _is_packed(module: torch.nn.Module) -> bool:
    return getattr(module, "bench_packed", False)


def draw_packed(load_weights: Callable[..., None]) -> Callable[..., None]:
    """The dummy loader, such that 4-bit experts get random codes before they are repacked."""

    def load_and_draw(loader: Any, model: torch.nn.Module, *args: object, **kwargs: object) -> None:
        load_weights(loader, model, *args, **kwargs)
        for layer in model.modules():
            for projection, gain in (("w13", 1.0), ("w2", 0.1)):
                tensors = dict(layer.named_parameters(recurse=False))
                name = f"{projection}_weight"
                codes = tensors.get(f"{name}_packed", tensors.get(name))
                if codes is not None and not codes.is_floating_point():
                    _draw_codes(codes.data.view(torch.uint8), tensors[f"{name}_scale"].data, gain)
                    layer.bench_packed = True

    return functools.wraps(load_weights)(load_and_draw)


def _draw_codes(codes: torch.Tensor, scales: torch.Tensor, gain: float) -> None:
    """Without code 0. As INT4's -8 it would bias every sum, and send all tokens to few experts."""
    for some in codes.split(16):
        low, high = (torch.randint_like(some, 1, 16) for _ in range(2))
        some.copy_(low | high << 4)
    size = gain / (CODE_SPREAD * math.sqrt(2 * codes.shape[-1]))
    scales.fill_(127 + round(math.log2(size)) if scales.dtype == torch.uint8 else size)


def _counting(runner: Any, counts: list[torch.Tensor]) -> Callable[..., object]:
    apply, top_k = runner._apply_quant_method, runner.moe_config.experts_per_token

    def counted(*, router_logits: torch.Tensor, **arguments: object) -> object:
        ids = router_logits.topk(top_k).indices.flatten()
        counts.append(ids.bincount(minlength=router_logits.shape[1]))
        return apply(router_logits=router_logits, **arguments)

    return counted


def sharing(initialize: Callable[..., None], sets: int) -> Callable[..., None]:
    """`RoutedExperts.__init__`, such that each layer takes the weights of the one `sets` before."""
    layers: list[Any] = []

    def initialize_and_share(layer: Any, *args: object, **kwargs: object) -> None:
        initialize(layer, *args, **kwargs)
        if len(layers) >= sets:
            for name in ("w13_weight", "w2_weight"):
                getattr(layer, name).data = getattr(layers[-sets], name).data
        layers.append(layer)

    return functools.wraps(initialize)(initialize_and_share)


def _share_experts(module: Any) -> None:
    experts = module.RoutedExperts
    experts.__init__ = sharing(experts.__init__, int(os.environ[SETS_VARIABLE]))


def _draw_at_load(module: Any) -> None:
    module.DummyModelLoader.load_weights = draw_packed(module.DummyModelLoader.load_weights)


if SETS_VARIABLE in os.environ:
    wrapt.when_imported("vllm.model_executor.model_loader.dummy_loader")(_draw_at_load)
    wrapt.when_imported("vllm.model_executor.layers.fused_moe.routed_experts")(_share_experts)
