"""Whether each host is installed, is supported, and takes the plugin."""

import os
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple

from metashuffle_plugin.doctor.finding import Finding
from metashuffle_plugin.doctor.system import series
from metashuffle_plugin.hosts.engines import NAME, SGLANG, VLLM, installed

_TIMEOUT_SECONDS = 180


class Engine(NamedTuple):
    """A host.

    Attributes:
        name: in lower case, also its name on PyPI and that of our extra.
        refuses: whether we refuse a release of it.
        usage: how a user selects us.
        probe: a program that fails unless the host takes our name.
        group: the entry points from which it loads plugins.
        allow_list: the variable that restricts them.
    """

    name: str
    refuses: Callable[[str], object]
    usage: str
    probe: str
    group: str | None = None
    allow_list: str | None = None


_VLLM_PROBE = f"""
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.config.kernel import KernelConfig
KernelConfig(moe_backend={NAME!r})
from metashuffle_plugin.vllm.oracles import changed_internal
raise SystemExit(changed_internal(quantized=True))
"""
_SGLANG_PROBE = f"""
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.arg_groups.choices import MOE_RUNNER_BACKEND_CHOICES as names
raise SystemExit(None if {NAME!r} in names else "its MoE runners do not include ours")
"""

ENGINES = (
    Engine(
        name="vLLM",
        refuses=VLLM.refusal,
        usage=f"--moe-backend {NAME}",
        probe=_VLLM_PROBE,
        group="vllm.general_plugins",
        allow_list="VLLM_PLUGINS",
    ),
    Engine(
        name="SGLang",
        refuses=SGLANG.refusal,
        usage=f"--moe-runner-backend {NAME}",
        probe=_SGLANG_PROBE,
        group="sglang.srt.plugins",
        allow_list="SGLANG_PLUGINS",
    ),
    Engine(
        name="Transformers",
        refuses=lambda version: not (5, 19) <= series(version) < (6, 0),
        usage=f'register(), then experts_implementation="{NAME}"',
        probe="from metashuffle_plugin.transformers import register; register()",
    ),
)


def examine(engine: Engine) -> Finding:
    install = f"pip install 'metashuffle[{engine.name.lower()}]'"
    if (version := installed(engine.name.lower())) is None:
        return Finding(engine.name, "absent", "not installed", install)
    if engine.refuses(version):
        # Transformers comes with either engine, which may need another release than we do.
        detail = f"{version} is not supported"
        return Finding(engine.name, "problem" if engine.group else "absent", detail, install)
    if engine.group and not metadata.entry_points(group=engine.group, name=NAME):
        fix = f"{sys.executable} -m pip install metashuffle; PYTHONPATH alone is not enough"
        return Finding(engine.name, "problem", f"{version} finds no entry point of ours", fix)
    if engine.allow_list and not _allowed(engine):
        detail = f"{version} skips the plugin, since {engine.allow_list} leaves it out"
        return Finding(engine.name, "problem", detail, f"add {NAME} to it, or unset it")
    if failure := _probe(engine):
        fix = f"check that {engine.name} starts by itself, and reinstall it: {install}"
        return Finding(engine.name, "problem", f"{version} did not take the plugin: {failure}", fix)
    return Finding(engine.name, "ok", f"{version} takes the plugin; use {engine.usage}")


def _allowed(engine: Engine) -> bool:
    """vLLM takes its list to the letter. SGLang strips the names, and ignores an empty list."""
    value = os.environ.get(str(engine.allow_list))
    if engine.name == "SGLang":
        return not value or NAME in map(str.strip, value.split(","))
    return value is None or NAME in value.split(",")


def _probe(engine: Engine) -> str | None:
    command = [sys.executable, "-P", "-c", engine.probe]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no answer within {_TIMEOUT_SECONDS} s"
    if done.returncode == 0:
        return None
    # The lines that follow an exception's own are indented.
    lines = [line for line in done.stderr.splitlines() if line[:1].strip()]
    return lines[-1] if lines else f"exit status {done.returncode}"
