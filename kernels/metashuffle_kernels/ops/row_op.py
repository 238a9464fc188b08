"""The one operator behind every building block that makes rows."""

from typing import Any

import torch
from torch.nn.functional import pad, silu

from metashuffle_kernels.inference import without_backward
from metashuffle_kernels.limits import FP8, FP8_MAX

# FBGEMM takes no row's largest magnitude to be less, so a row of zeros gets the same scale here.
_MIN_PEAK = 1e-12


def make_rows(
    x: torch.Tensor, tokens: torch.Tensor | None, width: int, **steps: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """[rows, width], and with `fp8` the scales [rows]. `stages.rows.make_rows` has the steps."""
    with torch.no_grad():
        out, scale = _make_rows(x, tokens, width, **steps)
    inputs = (x, *steps.values())
    return without_backward(out, inputs), without_backward(scale, inputs)


@torch.library.custom_op("metashuffle::make_rows", mutates_args=())
def _make_rows(
    x: torch.Tensor,
    tokens: torch.Tensor | None,
    width: int,
    fp8: bool = False,
    experts: torch.Tensor | None = None,
    scores: torch.Tensor | None = None,
    up: torch.Tensor | None = None,
    ceiling: torch.Tensor | None = None,
    counts: torch.Tensor | None = None,
    clear: bool = False,
    use_triton: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    from metashuffle_kernels.ops import launches  # loads Triton

    out, scale = _empty(x, tokens, width, fp8)
    if out.numel() == 0:
        return out, scale.fill_(_MIN_PEAK / FP8_MAX)
    if use_triton and launches.uses_kernels(x.device, fp8):
        rows, padding = out.tensor_split([x.shape[1]], dim=1)
        padding.zero_()  # not in the kernel: ptxas packs FP8 values wrongly if it knows them equal
        routes, peaks = (tokens, experts, scores), (_MIN_PEAK, ceiling)
        launches.make(x, up, routes, counts, clear, peaks, rows, scale if fp8 else None)
        return out, scale

    values = x.float() if tokens is None else _gather(x, tokens, experts, scores)
    if up is not None:
        values = silu(values) * up
    if counts is not None:
        place = torch.arange(len(out) // len(counts), device=x.device)
        values = values.where((place < counts[:, None]).view(-1, 1), 0)
    if fp8:
        peak = values.abs().amax(1)
        peak = peak if ceiling is None else peak.minimum(ceiling)
        factor = FP8_MAX / peak.clamp(min=_MIN_PEAK)
        values = (values * factor[:, None]).clamp(-FP8_MAX, FP8_MAX)
        scale.copy_(1 / factor)
    return out.copy_(pad(values, (0, width - x.shape[1]))), scale


def _empty(
    x: torch.Tensor, tokens: torch.Tensor | None, width: int, fp8: bool = False, *_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    rows = (x if tokens is None else tokens).shape[0]
    out = x.new_empty((rows, width), dtype=FP8 if fp8 else x.dtype)
    return out, x.new_empty(rows if fp8 else 0, dtype=torch.float32)


_make_rows.register_fake(_empty)


def _gather(
    x: torch.Tensor, tokens: torch.Tensor, experts: torch.Tensor | None, scores: torch.Tensor | None
) -> torch.Tensor:
    values = x.new_zeros((len(tokens), x.shape[1]), dtype=torch.float32)
    live = (tokens >= 0) & (tokens < len(x))
    if experts is None or scores is None:
        values[live] = x[tokens[live]].float()
    else:
        live &= (experts >= 0) & (experts < scores.shape[1])
        values[live] = x[tokens[live]].float() * scores[tokens[live], experts[live], None]
    return values
