"""What SGLang's LoRA and DeepEP code ask of a GPU, supplied on the CPU. All else stays SGLang's."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from unittest.mock import patch

import deep_ep_wire
import torch


@contextlib.contextmanager
def wire() -> Iterator[None]:
    """DeepEP's `Buffer`, and the kernel that quantises rows for it. DeepGEMM seems installed."""
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.moe.token_dispatcher import deepep

    def quantize(x, group, **layout):
        assert group == deep_ep_wire.GROUP
        assert not any(layout.values())
        return deep_ep_wire.quantize(x)

    library = {"Buffer": deep_ep_wire.Buffer, "Config": deep_ep_wire.Config, "use_deepep": True}
    hopper = SimpleNamespace(multi_processor_count=132)
    with (
        patch.multiple(deepep, create=True, sglang_per_token_group_quant_fp8=quantize, **library),
        patch.object(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
        patch("torch.cuda.get_device_properties", return_value=hopper),
    ):
        yield


@contextlib.contextmanager
def no_pinned_memory() -> Iterator[None]:
    def unpinned(create):
        return lambda *args, pin_memory=False, **kwargs: create(*args, **kwargs)

    with (
        patch.multiple(torch, tensor=unpinned(torch.tensor), zeros=unpinned(torch.zeros)),
        patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
    ):
        yield
