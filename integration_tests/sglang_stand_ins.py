"""What SGLang's LoRA and DeepEP code ask of a GPU, supplied on the CPU. All else stays SGLang's."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from unittest.mock import patch

import deep_ep_wire
import torch


@contextlib.contextmanager
def wire(buffer: type = deep_ep_wire.Buffer) -> Iterator[None]:
    """DeepEP's `Buffer`, and the kernel that quantises rows for it. DeepGEMM seems installed."""
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.moe.token_dispatcher import deepep

    def quantize(x, group, **layout):
        assert group == deep_ep_wire.GROUP
        assert not any(layout.values())
        return deep_ep_wire.quantize(x)

    library = {"Buffer": buffer, "Config": deep_ep_wire.Config, "use_deepep": True}
    library["_is_mnnvl_fabric_supported"] = lambda: False
    hopper = SimpleNamespace(multi_processor_count=132)
    on_cpu = patch("torch.cuda.get_device_properties", return_value=hopper)
    with (
        patch.multiple(deepep, create=True, sglang_per_token_group_quant_fp8=quantize, **library),
        patch.object(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
        patch.object(deep_gemm_wrapper, "update_deep_gemm_config"),
        contextlib.nullcontext() if torch.cuda.is_available() else on_cpu,
    ):
        yield


@contextlib.contextmanager
def no_pinned_memory() -> Iterator[None]:
    def unpinned(create):
        return lambda *args, pin_memory=False, **kwargs: create(*args, **kwargs)

    with torch.device("meta"):  # torch notes these functions once, and must see the real ones.
        torch.empty(0)
    names = ("tensor", "zeros", "empty", "arange")
    creators = {name: unpinned(getattr(torch, name)) for name in names}
    with (
        patch.multiple(torch, **creators),
        patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
    ):
        yield


def integer_all_reduce() -> contextlib.AbstractContextManager:
    """SGLang registers this operation for GPUs alone."""
    target = "sglang.srt.distributed.parallel_state.inplace_all_reduce"
    return patch(target, lambda tensor, group_name: torch.distributed.all_reduce(tensor))
