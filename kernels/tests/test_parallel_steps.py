"""The expert-parallel layer's own kernels in one process, where a sanitizer can watch them."""

import pytest
import torch
from cases import DEVICE, randn

import metashuffle_kernels as ms
from metashuffle_kernels.parallel import launches, pytorch
from metashuffle_kernels.problem import Batch

RANKS, TOKENS = 3, 5


@pytest.mark.parametrize("hidden", [6, 1030])
@pytest.mark.parametrize("with_shared", [False, True], ids=["routed", "shared"])
@pytest.mark.parametrize("padded", [False, True], ids=["packed", "padded"])
def test_adding_up(padded, with_shared, hidden):
    rows = RANKS * (TOKENS + 2)
    parts = randn(rows, hidden, dtype=torch.bfloat16)
    shared = randn(TOKENS, hidden, dtype=torch.bfloat16) if with_shared else None
    positions = torch.randint(-1, rows, (RANKS, TOKENS), dtype=torch.int32, device=DEVICE)
    positions[:, 1], positions[0, 0], positions[-1, -1] = -1, 0, rows - 1
    arguments = (parts, None if padded else positions, RANKS, shared)
    got, want = (parts[:TOKENS] * torch.nan for _ in range(2))
    launches.add_up(*arguments, got)
    pytorch.add_up(*arguments, want)
    assert torch.equal(got, want)


@pytest.mark.parametrize("given", [False, True], ids=["logits", "ids"])
def test_routing(given):
    routing, experts = ms.Routing(3, renormalize=True, scaling_factor=2.5), 10
    padding = torch.arange(TOKENS, device=DEVICE) == 2
    batch = Batch(randn(TOKENS, 1), randn(TOKENS, experts), padding_mask=padding)
    if given:
        ids = torch.randint(-2, experts + 2, (TOKENS, 3), device=DEVICE)
        batch = batch._replace(logits=None, ids=ids, weights=randn(TOKENS, 3))
    arguments = (batch, routing, experts, None)
    ids, weights = launches.route(*arguments)
    want_ids, want_weights = pytorch.route(*arguments)
    assert torch.equal(ids, want_ids)
    torch.testing.assert_close(weights[ids >= 0], want_weights[ids >= 0])
