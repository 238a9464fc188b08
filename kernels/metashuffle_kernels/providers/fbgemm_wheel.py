"""Every touch of the `fbgemm-gpu-genai` wheel that is not a call of one of its kernels."""

import importlib
from contextlib import AbstractContextManager
from importlib import metadata
from typing import Any
from unittest.mock import patch

import torch

_WHEEL = "fbgemm-gpu-genai"
# Release 1.n is built for torch 2.(n + 5), and loading it into another can end the process.
_TORCH_OFFSET = 5


def refusal() -> str | None:
    """Why the wheel cannot be used, or None. It is not imported to find out."""
    wanted = f"1.{int(torch.__version__.split('.')[1]) - _TORCH_OFFSET}"
    fix = f"pip install '{_WHEEL}=={wanted}.*', if that release exists"
    try:
        installed = metadata.version(_WHEEL)
    except metadata.PackageNotFoundError:
        return f"{_WHEEL} is not installed; {fix}"
    if not installed.startswith(f"{wanted}."):
        return f"{_WHEEL} {installed} was not built for torch {torch.__version__}; {fix}"
    return None


def kernels() -> Any:
    try:
        return importlib.import_module("fbgemm_gpu.experimental.gen_ai.moe")
    except Exception as error:
        raise ImportError(f"{_WHEEL} does not load ({error}); reinstall it") from error


def brief_autotuning(fp8: bool) -> AbstractContextManager[object]:
    """Let the GEMM's autotuner try four tile shapes at most. Its whole list would take minutes."""
    gemms = importlib.import_module("fbgemm_gpu.experimental.gemm.triton_gemm.grouped_gemm")
    tuner = gemms._fbgemm_grouped_gemm_fp8_rowwise if fp8 else gemms._fbgemm_grouped_gemm
    prune = tuner.early_config_prune

    def shortlist(*args: Any, **keywords: Any) -> list[Any]:
        return [
            config
            for config in prune(*args, **keywords)
            if config.kwargs["BLOCK_SIZE_K"] == (128 if fp8 else 64)
            and config.num_warps == config.kwargs["BLOCK_SIZE_M"] // 16
            and config.num_stages == 3
        ]

    return patch.object(tuner, "early_config_prune", shortlist)
