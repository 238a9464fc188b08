"""The routed experts of the twenty checkpoints, each loaded by its own model class.

Without a GPU, only one of each kind. `vllm_twenty.py` prints the table of all.
"""

import pytest
import twenty_logits
import vllm_twenty_layers
from vllm_twenty_checkpoints import TWENTY

pytestmark = pytest.mark.usefixtures("single_rank")

ROUTING = {
    "DeepSeek-V4-Flash": "vLLM, ours",  # Its first layer is routed by hash.
    "Kimi-K3": "ours",
    "MiniMax-M3": "ours",
    "Step-3.7-Flash-FP8": "ours",
    "Nemotron-3-Super-FP8": "ours",
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ROUTING else pytest.mark.gpu) for name in TWENTY],
)
def test_experts_match_the_dequantised_checkpoint(name, tmp_path):
    result = vllm_twenty_layers.check(name, tmp_path)
    assert twenty_logits.agree(name, result), result
    if name in ROUTING:
        assert result["routing"] == ROUTING[name]
