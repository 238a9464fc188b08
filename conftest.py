"""Without a GPU, the tests run the real kernels in Triton's interpreter and vLLM on the CPU."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ.update(TRITON_INTERPRET="1", VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="")

    import interpreter_fixes

    interpreter_fixes.apply()


def is_integration(item):
    return item.path.parent.name == "integration_tests"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests of an integration file share costly fixtures, so one worker takes them all."""
    for item in items:
        if is_integration(item):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    # The longest go first, so that the workers end together.
    items.sort(key=lambda item: (item.path.stem != "test_compilation", not is_integration(item)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
