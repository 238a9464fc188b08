"""An SGLang plugin that lets a test call `vllm_probe.Probe`'s methods inside its server.

SGLang has no route for that. So a call waits in a file, and /flush_cache runs it.
"""

import json
import os
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import torch
import triton
import wrapt
from vllm_probe import Probe

from metashuffle_plugin.hosts.engines import SGLANG
from metashuffle_plugin.hosts.guard import guard

FOLDER_VARIABLE = "METASHUFFLE_PROBE_FOLDER"
WIRE_VARIABLE = "METASHUFFLE_PROBE_WIRE"  # If set, the stand-in takes DeepEP's place.


def install(folder: Path) -> None:
    """Make this a plugin of every server that has `folder` on its path."""
    info = folder / "sglang_probe-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sglang-probe\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nprobe = sglang_probe:register\n")


class SchedulerProbe(Probe):
    def __init__(self) -> None:
        self._compiled, self.events, self.stand_ins = [], Counter(), ExitStack()
        triton.knobs.compilation.listener = lambda src, **_: self._compiled.append(src.name)

    def probe_compilations(self) -> list[str]:
        """The Triton kernels that were compiled or read from disk since the last call."""
        compiled, self._compiled = self._compiled, []
        return compiled

    def probe_events(self) -> dict[str, int]:
        """So far: the steps that were "split" or "whole", and the "swaps" of an adapter's slot."""
        return self.events

    def probe_clear_experts(self) -> list[str]:
        """Zero all that the down projections hold, in any format."""
        tensors = {n: p for n, p in self.get_model().named_parameters() if ".experts.w2_" in n}
        for tensor in tensors.values():
            tensor.data.zero_()
        return list(tensors)


def without_nccl(create):
    return lambda *args, **kwargs: create(*args, **kwargs | {"use_pynccl": False})


def allow_plain_cpu() -> None:
    """Outside its CPU build, SGLang asks for vLLM's rotary kernel, NCCL and a GPU."""
    if torch.cuda.is_available():
        return

    def replace(module: str, name: str, change) -> None:
        wrapt.when_imported(f"sglang.srt.{module}")(
            lambda m: setattr(m, name, change(getattr(m, name)))
        )

    def able_to_pad(attention):  # DP attention pads batches with requests of this length.
        attention.get_cuda_graph_seq_len_fill_value = lambda _: 1
        return attention

    replace("layers.attention.torch_native_backend", "TorchNativeAttnBackend", able_to_pad)
    replace("layers.rotary_embedding.base", "_is_cpu", lambda _: True)
    replace("distributed.parallel_state", "_is_cpu", lambda _: True)
    replace("distributed.parallel_state", "init_model_parallel_group", without_nccl)
    replace("layers.moe.token_dispatcher.standard", "get_device", lambda _: lambda: "cpu")

    def with_mxfp4(methods):
        return methods | {"mxfp4": sys.modules["sglang.srt.layers.quantization"].Mxfp4Config}

    def on_hopper(config):
        config._check_scheme_supported = lambda _, least, error=True: least <= 90
        return config

    # It admits the 4-bit formats only on a GPU, so it is told of a Hopper.
    replace("layers.quantization", "QUANTIZATION_METHODS", with_mxfp4)
    compressed = "layers.quantization.compressed_tensors.compressed_tensors"
    replace(compressed, "CompressedTensorsConfig", on_hopper)
    for module in ("awq.awq", "marlin_utils"):
        replace(f"layers.quantization.{module}", "_is_cuda", lambda _: True)
    for module in ("marlin_utils", "moe_wna16"):
        replace(f"layers.quantization.{module}", "get_device_capability", lambda _: lambda: (9, 0))


def register() -> None:
    allow_plain_cpu()
    probe, folder = SchedulerProbe(), Path(os.environ[FOLDER_VARIABLE])

    def answer_first(flush_cache, scheduler, *args, **kwargs):
        if (call := folder / "call.json").exists():
            method, arguments = json.loads(call.read_text())
            call.unlink()
            probe.get_model = lambda: scheduler.tp_worker.model_runner.model
            worker = scheduler.draft_worker
            probe.get_draft_model = lambda: worker.draft_worker.draft_runner.model
            (folder / "answer.json").write_text(json.dumps(getattr(probe, method)(*arguments)))
        return flush_cache(scheduler, *args, **kwargs)

    guard(SGLANG, "sglang.srt.managers.scheduler", "Scheduler.flush_cache", answer_first)
    if WIRE_VARIABLE in os.environ:
        _watch_a_wide_server(probe)


def _watch_a_wide_server(probe: SchedulerProbe) -> None:
    import sglang_stand_ins
    from deep_ep_graph_wire import GraphBuffer

    def count_step(run, scheduler, batch, *args, **kwargs):
        probe.events["whole" if batch.tbo_split_seq_index is None else "split"] += 1
        return run(scheduler, batch, *args, **kwargs)

    def count_swap(load, *args, **kwargs):
        probe.events["swaps"] += 1
        return load(*args, **kwargs)

    guard(SGLANG, "sglang.srt.managers.scheduler", "Scheduler.run_batch", count_step)
    pool = "sglang.srt.lora.mem_pool"
    guard(SGLANG, pool, "LoRAMemoryPool.load_lora_weight_to_buffer", count_swap)
    # Under DP attention every node asks that the first one's ports be free, on what is one host.
    guard(SGLANG, "sglang.srt.server_args", "wait_port_available", lambda *_: True)
    probe.stand_ins.enter_context(sglang_stand_ins.wire(GraphBuffer))
    if not torch.cuda.is_available():
        probe.stand_ins.enter_context(sglang_stand_ins.no_pinned_memory())
