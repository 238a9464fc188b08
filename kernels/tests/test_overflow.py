"""A float16 result that fits does not overflow on the way."""

import pytest
import torch
from cases import DEVICE, FP8_SCHEMES, on_gpu, quantize, run_experts
from tolerances import assert_exact

pytestmark = [
    pytest.mark.parametrize("provider", ["triton", "torch"]),
    pytest.mark.parametrize("precision", ["fp16", *FP8_SCHEMES]),
    pytest.mark.parametrize("tokens", [1, 8, 16, *on_gpu(80, 600)]),
]


def one_unit(precision, *downs):
    """Experts whose one hidden unit has gate = up = 320 on x = 1, and so the value 102,400."""
    w13, w2 = (torch.zeros(len(downs), rows, 128, device=DEVICE) for rows in (256, 128))
    w13[:, [0, 128], 0] = 320
    w2[:, :, 0] = torch.tensor(downs, device=DEVICE)[:, None]
    return quantize(w13, w2, precision)


def assert_gives(value, weights, slots, tokens, precision, **options):
    x = torch.ones(tokens, 128, dtype=torch.float16, device=DEVICE)
    ids = torch.arange(tokens * slots, device=DEVICE).view(tokens, slots) % len(weights.w2)
    out = run_experts(x, ids, ids * 0.0 + 1, weights, precision, dtype=x.dtype, **options)
    assert_exact(out, torch.full(x.shape, float(value), device=DEVICE))


def test_between_the_projections(tokens, precision, provider):
    assert_gives(800, one_unit(precision, *[1 / 128] * 16), 1, tokens, precision, provider=provider)


def test_in_the_result_of_one_route(tokens, precision, provider):
    assert_gives(25600, one_unit(precision, 1, -0.75), 2, tokens, precision, provider=provider)


def test_before_the_shared_expert_is_added(tokens, precision, provider):
    options = {"shared_expert": one_unit(precision, -0.75), "provider": provider}
    assert_gives(25600, one_unit(precision, 1), 1, tokens, precision, **options)
