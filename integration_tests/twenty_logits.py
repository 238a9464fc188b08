"""Logits through a model's own MoE blocks, for the models whose attention cannot run.

A random embedding goes through the blocks, with their routers, shared experts and projections, and
then through a norm and a random head. The same blocks with dequantised experts are the reference.
"""

from collections.abc import Callable

import torch
from block_reference import quantizes_rows
from vllm_twenty_checkpoints import EXPERTS, TWENTY, VOCAB

# The yardstick is what experts this far off do to the logits. Ours must stay under a share of it.
ERROR, SHARE, SHARE_IN_FP8 = 0.2, 0.1, 0.6
_ROUNDING = 0.02  # A step of a BF16 logit from 2 to 4 is 1/64.
_OF_THE_KV_CACHE = (".q_scale", ".k_scale", ".v_scale", ".prob_scale", "_zero_point")


@torch.no_grad()
def fill_with_noise(model: torch.nn.Module, experts_class: type) -> None:
    """All parameters but the routed experts'."""
    torch.manual_seed(0)
    for path, module in model.named_modules():
        if not isinstance(module, experts_class):
            for name, parameter in module.named_parameters(path, recurse=False):
                parameter.copy_(_noise(name, parameter))


def _noise(name: str, parameter: torch.Tensor) -> torch.Tensor:
    """Each layer keeps its input's size, given that FP8 matrices have about 256 columns."""
    values = torch.randn(parameter.shape)
    if name.endswith("tid2eid"):  # DeepSeek V4's experts for each token.
        return torch.rand(len(values), EXPERTS).topk(values.shape[1]).indices
    if not parameter.is_floating_point() or name.endswith(_OF_THE_KV_CACHE):
        return parameter
    if "weight_scale" in name or "input_scale" in name:
        return torch.full_like(values, 1 / 16)
    if parameter.ndim < 2:
        return 0.1 * values if name.endswith(("bias", "sinks")) else torch.ones_like(values)
    unscaled = parameter.dtype == torch.float8_e4m3fn or "embed" in name
    return values if unscaled else values / parameter.shape[-1] ** 0.5


def off_by(error: float, output: torch.Tensor) -> torch.Tensor:
    """The sign alternates by column: Gemma normalises the experts' output, which undoes a gain."""
    return output * (1 + error * (-1) ** torch.arange(output.shape[1], device=output.device))


@torch.no_grad()
def through(blocks: Callable, hidden: int, device: str) -> torch.Tensor:
    """`blocks` takes BF16 rows and their token ids, and returns what each block adds."""
    generator = torch.Generator().manual_seed(0)
    embedding, head = torch.randn(2, VOCAB, hidden, generator=generator)
    rows = []
    for count in (1, 48):
        tokens = torch.randint(VOCAB, (count,), generator=generator)
        x = embedding[tokens].bfloat16()
        added = blocks(x.to(device), tokens.to(device, torch.int32))
        stream = x + sum(each.float().cpu() for each in added)
        rows.append(torch.nn.functional.rms_norm(stream, (hidden,)) @ head.T / hidden**0.5)
    return torch.cat(rows)


def compare(logits: Callable[[], torch.Tensor], use_reference: Callable[[float], None]) -> dict:
    """The largest difference from the reference, and that of a reference which is `ERROR` off."""
    ours = logits()
    use_reference(0.0)
    right = logits()
    use_reference(ERROR)
    return {
        "logit_difference": float((ours - right).abs().max()),
        "yardstick": float((logits() - right).abs().max()),
    }


def agree(name: str, found: dict) -> bool:
    """Where the experts hardly move the logits, as in a whole Gemma, BF16's own steps remain."""
    share = SHARE_IN_FP8 if quantizes_rows(TWENTY[name].precision) else SHARE
    rounding = min(_ROUNDING, SHARE_IN_FP8 * found["yardstick"])
    return found["logit_difference"] < max(share * found["yardstick"], rounding)
