"""What loading 4-bit weights refuses in each format, and the memory that it takes."""

import pytest
import torch
from cases import make_layer, random_4bit

import metashuffle_kernels as ms

every_format = pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "int4-32z"])


def checkpoint(experts, hidden, width, scheme):
    """The format's name, and the tensors that `from_4bit` takes, on the CPU."""
    weights = random_4bit(experts, hidden, width, scheme)
    tensors = {name: t.cpu() for name, t in vars(weights).items() if isinstance(t, torch.Tensor)}
    return weights.format, tensors


@every_format
@pytest.mark.parametrize("rounded_up", [False, True])
def test_a_shard_that_cuts_a_group_is_refused(scheme, rounded_up):
    format, whole = checkpoint(2, 64, 160, scheme)
    groups = whole["w2_scale"].shape[2] * 72 // 160 + rounded_up
    shard = {name: t[:, :144] for name, t in whole.items() if name[1] == "1" and t.ndim == 3}
    shard |= {"w2": whole["w2"][..., :36], "w2_scale": whole["w2_scale"][..., :groups]}
    with pytest.raises(ValueError, match=rf"w2_scale has {groups} scales for a row of 72.*cuts a"):
        ms.ExpertWeights.from_4bit(format, **whole | shard)


@every_format
def test_a_scale_of_another_dtype_is_refused(scheme):
    format, tensors = checkpoint(2, 64, 64, scheme)
    with pytest.raises(TypeError, match=r"w13_scale must have dtype .*, got torch\.float32"):
        ms.ExpertWeights.from_4bit(format, **tensors | {"w13_scale": tensors["w13_scale"].float()})


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_int4_scale_that_is_not_finite_is_refused(value):
    format, tensors = checkpoint(2, 64, 64, "int4-32z")
    tensors["w2_scale"][1, -1, -1] = value
    with pytest.raises(ValueError, match="w2_scale holds a NaN or an infinity for expert 1"):
        ms.ExpertWeights.from_4bit(format, **tensors)


@pytest.mark.gpu
@every_format
def test_a_load_keeps_one_copy_and_borrows_less_than_another(scheme, capsys):
    """A layer of gpt-oss-20b's size, from the CPU until it has served a token."""
    format, tensors = checkpoint(32, 2880, 2880, scheme)
    size, before = sum(t.nbytes for t in tensors.values()), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()

    weights = ms.ExpertWeights.from_4bit(format, **{k: t.cuda() for k, t in tensors.items()})
    layer = make_layer(weights, ms.Routing(4), "bf16", 128)
    layer(torch.ones(1, 2880, device="cuda").bfloat16(), torch.ones(1, 32, device="cuda"))

    peak = torch.cuda.max_memory_allocated() - before
    lasting = torch.cuda.memory_allocated() - before
    with capsys.disabled():
        print(
            f"\n{scheme}: checkpoint {size / 2**20:.1f} MiB, peak {peak / 2**20:.1f} MiB "
            f"({peak / size:.3f}×), lasting {lasting / 2**20:.1f} MiB ({lasting / size:.3f}×)"
        )
    assert 0.98 * size < lasting < 1.02 * size
    assert peak <= 2 * size
