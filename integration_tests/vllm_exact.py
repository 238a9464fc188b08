"""One expert of hand-written codes and scales, loaded by vLLM, whose output is a known number."""

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm_blocks import DEVICE, bare_layer, forward_pass

HIDDEN = 256
Tensors = dict[str, torch.Tensor]


def first_output(config: VllmConfig, width: int, ones: int, **shards: Tensors) -> float:
    """`shards` are w1, w3 and w2. The input is 1 in its first `ones` columns, and 0 elsewhere."""
    options = {"experts": 1, "top_k": 1, "width": width, "quant_config": config.quant_config}
    runner = bare_layer(config, **options)
    layer = runner.routed_experts
    with torch.no_grad(), set_current_vllm_config(config):
        for shard, tensors in shards.items():
            for suffix, tensor in tensors.items():
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, name, shard, 0)
        layer.quant_method.process_weights_after_loading(layer)
    x = (torch.arange(HIDDEN, device=DEVICE) < ones).bfloat16()[None]
    with torch.inference_mode(), forward_pass(config, 1):
        return float(runner(x, x.new_zeros(1, 1))[0, 0])


def nibbles(code: int, rows: int, columns: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.full((rows, columns // 2), 17 * code, dtype=torch.uint8).view(dtype)


def awq_with_two_zero_points(config: VllmConfig) -> float:
    """Each hidden value is 1. The down matrix has codes 9, zeros 3 and 12, and scales ½."""

    def matrix(code: int, zeros: tuple[int, int], scale: float) -> Tensors:
        return {
            "qweight": nibbles(code, 256, 256),
            "qzeros": torch.cat([nibbles(zero, 1, 256) for zero in zeros]),
            "scales": torch.full((2, 256), scale),
        }

    gate, up, down = matrix(1, (0, 0), 32.0), matrix(1, (0, 0), 1 / 32), matrix(9, (3, 12), 0.5)
    return first_output(config, 256, 1, w1=gate, w3=up, w2=down)
