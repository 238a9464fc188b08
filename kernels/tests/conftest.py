import pytest
import torch

pytest.register_assert_rewrite("cases", "tolerances")


@pytest.fixture(autouse=True)
def _seed_and_release_memory():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()  # several workers share one card


@pytest.fixture(autouse=True)
def _tuned_kernels_build(caplog):
    """Otherwise the portable kernels would take over, and pass the test in their place."""
    yield
    assert not [r.message for r in caplog.get_records("call") if "failed to build" in r.message]
