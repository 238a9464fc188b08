import logging

import pytest


@pytest.fixture(scope="module")
def single_rank():
    """vLLM's process groups, for a world of one."""
    import vllm_blocks

    with vllm_blocks.single_rank():
        yield


@pytest.fixture
def vllm_log():
    """The messages that reach vLLM's log handlers during the test."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("vllm")
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


@pytest.fixture(autouse=True)
def _no_fallback(monkeypatch):
    monkeypatch.delenv("METASHUFFLE_FALLBACK", raising=False)
