"""Each checkpoint layout, converted, means the matrices that were packed."""

import pytest
import torch
from quantized_checkpoints import pack, words

import metashuffle_kernels as ms
from metashuffle_kernels.weights import format_of, projections
from metashuffle_plugin import layouts

_PACKED = {"weight_packed": layouts.PACKED_INT4, "weight_scale": None}
_GPTQ = {"qweight": layouts.GPTQ_INT4, "scales": layouts.TRANSPOSED}
CASES = {
    "int4": _PACKED,
    "int4-zeros": _PACKED | {"weight_zero_point": layouts.PACKED_ZEROS},
    "int8": _PACKED | {"weight_packed": layouts.PACKED_INT8},
    "awq": _GPTQ | {"qweight": layouts.AWQ_INT4, "qzeros": layouts.AWQ_ZEROS},
    "gptq": _GPTQ | {"qzeros": layouts.GPTQ_ZEROS},
    "gptq-channel": _GPTQ,
    "gptq-int8": _GPTQ | {"qweight": layouts.GPTQ_INT8},
}


@pytest.mark.parametrize("name", CASES)
def test_converted_tensors_mean_the_same_and_convert_back(name, monkeypatch):
    monkeypatch.setattr(layouts, "_PIECE_BYTES", 70_000)  # Two experts, and then the third.
    tensors, expected = pack(name, torch.randn(3, 256, 256))
    ours = []
    for suffix, layout in CASES[name].items():
        given = tensors[suffix].clone()
        ours.append(layouts.convert(given, layout.to_ours) if layout else given)
        assert ours[-1].is_contiguous()
        assert (ours[-1].data_ptr() == given.data_ptr()) == ("zero" not in suffix)
        if layout:
            back = layouts.convert(ours[-1].clone(), layout.to_checkpoint)
            assert torch.equal(back, tensors[suffix])

    codes, scales, zeros = (*ours, None)[:3]
    options = {"format": "int8"} if "int8" in name else {"format": "int4", "w13_zero": zeros}
    weights = ms.ExpertWeights(codes, codes, scales, scales, gated=False, **options)
    for expert, matrix in enumerate(expected):
        found = format_of(weights).dequantize(projections(weights)[0], expert, torch.float32)
        torch.testing.assert_close(found, matrix)


@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 4)])
def test_interleaved_rows_become_gate_and_then_up(shape):
    given = torch.randn(shape)
    ours = layouts.convert(given.clone(), layouts.INTERLEAVED.to_ours)
    assert torch.equal(ours, torch.cat([given[:, 0::2], given[:, 1::2]], 1))
    assert torch.equal(layouts.convert(ours, layouts.INTERLEAVED.to_checkpoint), given)


def test_our_checkpoints_are_packed_as_vllm_packs_its_own():
    from vllm.model_executor.layers.quantization.utils import quant_utils

    codes = torch.randint(16, (16, 24))
    awq = words(codes, order=(0, 2, 4, 6, 1, 3, 5, 7))
    assert torch.equal(awq, quant_utils.awq_pack(codes, 4, 16, 24))
    assert torch.equal(words(codes.T).T, quant_utils.gptq_pack(codes, 4, 16, 24))
