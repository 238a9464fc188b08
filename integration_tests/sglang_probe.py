"""An SGLang plugin that lets a test call `vllm_probe.Probe`'s methods inside its server.

SGLang has no route for that. So a call waits in a file, and /flush_cache runs it.
"""

import json
import os
from pathlib import Path

import torch
import triton
from vllm_probe import Probe

from metashuffle_plugin.guard import guard
from metashuffle_plugin.import_hook import when_imported

FOLDER_VARIABLE = "METASHUFFLE_PROBE_FOLDER"


def install(folder: Path) -> None:
    """Make this a plugin of every server that has `folder` on its path."""
    info = folder / "sglang_probe-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sglang-probe\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nprobe = sglang_probe:register\n")


class SchedulerProbe(Probe):
    def __init__(self) -> None:
        self._compiled = []
        triton.knobs.compilation.listener = lambda src, **_: self._compiled.append(src.name)

    def probe_compilations(self) -> list[str]:
        """The Triton kernels that were compiled or read from disk since the last call."""
        compiled, self._compiled = self._compiled, []
        return compiled


def allow_plain_cpu() -> None:
    """Outside its CPU build, SGLang imports vLLM's rotary kernel, though it then uses torch's."""
    if not torch.cuda.is_available():
        module = "sglang.srt.layers.rotary_embedding.base"
        when_imported(module, lambda rotary: setattr(rotary, "_is_cpu", True))


def register() -> None:
    allow_plain_cpu()
    probe, folder = SchedulerProbe(), Path(os.environ[FOLDER_VARIABLE])

    def answer_first(flush_cache):
        def guarded(scheduler, *args, **kwargs):
            if (call := folder / "call.json").exists():
                method, arguments = json.loads(call.read_text())
                call.unlink()
                probe.get_model = lambda: scheduler.tp_worker.model_runner.model
                (folder / "answer.json").write_text(json.dumps(getattr(probe, method)(*arguments)))
            return flush_cache(scheduler, *args, **kwargs)

        return guarded

    module = "sglang.srt.managers.scheduler"
    guard(module, "Scheduler.flush_cache", answer_first, engine="SGLang", fix="update the probe")
