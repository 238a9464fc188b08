"""Two vLLM ranks on the CPU: their groups, and the steps that vLLM implements for GPUs only."""

from pathlib import Path
from types import SimpleNamespace

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.eplb.eplb_communicator import create_eplb_communicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace
from vllm.platforms.interface import DeviceCapability
from vllm_blocks import engine_config


def join(folder: Path, rank: int) -> None:
    torch.compiler.set_stance("force_eager")  # vLLM compiles some helpers, which takes long.
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(2, rank, f"file://{folder}/store", rank, "gloo")


def configure(checkpoint: Path, rank: int, options: dict) -> VllmConfig:
    """This rank's config under vLLM's `options`, with the groups that it asks for."""
    if "data_parallel_size" in options:
        options = options | {"data_parallel_rank": rank}
    config = engine_config(checkpoint, **options)
    distributed.destroy_model_parallel()
    with set_current_vllm_config(config):
        distributed.initialize_model_parallel(config.parallel_config.tensor_parallel_size, 1)
    return config


def add_collectives() -> None:
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv


def allow_moe_wna16() -> None:
    """Its config asks for the GPU's compute capability, though only its kernels need one."""
    from vllm.model_executor.layers.quantization import moe_wna16

    hopper = SimpleNamespace(get_device_capability=lambda: DeviceCapability(9, 0))
    moe_wna16.current_platform = hopper


def _all_gatherv(communicator, tensors, dim=0, sizes=None):
    parts = [None] * communicator.world_size
    as_bytes = [tensor.contiguous().view(torch.uint8) for tensor in tensors]
    torch.distributed.all_gather_object(parts, as_bytes, group=communicator.device_group)
    gathered = zip(tensors, zip(*parts, strict=True), strict=True)
    return [torch.cat(pieces, dim).view(tensor.dtype) for tensor, pieces in gathered]


def _reduce_scatterv(communicator, tensor, dim=0, sizes=None, **_):
    return communicator.all_reduce(tensor).split(sizes, dim)[communicator.rank_in_group]


def route_to_replicas(router, placement: torch.Tensor) -> None:
    """Have tokens take turns among an expert's replicas. `placement` names each slot's expert."""

    def to_slots(ids: torch.Tensor) -> torch.Tensor:
        slots = torch.empty_like(ids)
        for expert in placement.unique():
            replicas, chosen = (placement == expert).nonzero()[:, 0], ids == expert
            slots[chosen] = replicas[torch.arange(chosen.sum()) % len(replicas)].to(ids.dtype)
        return slots

    router.eplb_state, router._apply_eplb_mapping = None, to_slots


def move_experts(layer: torch.nn.Module, old: torch.Tensor, new: torch.Tensor) -> None:
    """vLLM's own rearrangement, which sends weights between the ranks and writes them in place."""
    group, weights = distributed.get_ep_group(), [layer.get_expert_weights()]
    buffer = [torch.empty_like(weight) for weight in weights[0]]
    # For tensors on the CPU, this communicator takes the gloo group.
    communicator = create_eplb_communicator(group, "torch_nccl", weights, buffer)
    rearrange_expert_weights_inplace(
        old[None], new[None], weights, buffer, group.cpu_group, communicator
    )
