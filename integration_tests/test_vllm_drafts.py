"""Speculative drafts with experts, built by vLLM's own loaders."""

import pytest
import vllm
from checkpoints import Model, write_config
from vllm.config import replace, set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model
from vllm_blocks import bare_layer, engine_config

from metashuffle_kernels.limits import MAX_TOKENS
from metashuffle_plugin.fallback import UnsupportedError

pytestmark = pytest.mark.usefixtures("single_rank")


def mtp_config(folder, target, draft):
    vllm.ModelRegistry.register_model("DeepSeekMTPModel", DeepSeekMTP)
    write_config(Model("deepseek"), folder, num_nextn_predict_layers=1)
    speculation = {"method": "mtp", "num_speculative_tokens": 1, "moe_backend": draft}
    return engine_config(
        folder, moe_backend=target, speculative_config=speculation, load_format="dummy"
    )


def is_ours(experts):
    return experts.routed_experts.quant_method.experts_cls.__name__.startswith("MetaShuffle")


@pytest.mark.parametrize("draft_backend", [None, "metashuffle"])
def test_an_mtp_layer_follows_its_own_backend_or_else_the_targets(draft_backend, tmp_path):
    config = mtp_config(tmp_path, "auto" if draft_backend else "metashuffle", draft_backend)
    assert is_ours(bare_layer(config, prefix="target.layers.0.experts")) == (not draft_backend)
    config.kernel_config.moe_backend = "metashuffle"  # The CPU has no other kernel to load it with.
    with set_current_vllm_config(config):
        target = get_model(vllm_config=config)
        config.kernel_config.moe_backend = "auto" if draft_backend else "metashuffle"
        block = load_eagle_model(target, config).get_submodule("model.layers.1.mtp_block.mlp")
    assert is_ours(block.experts)


def test_a_draft_may_name_another_backend(tmp_path):
    config = mtp_config(tmp_path, "metashuffle", "auto")
    assert not is_ours(bare_layer(config.speculative_config.apply_draft_overrides(config)))


def test_another_vllm_is_refused_for_a_draft_before_the_target_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0")
    with pytest.raises(ValueError, match=r"vLLM 0.36.0 is not supported"):
        mtp_config(tmp_path, "auto", "metashuffle")
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    assert mtp_config(tmp_path, "auto", "metashuffle").speculative_config.moe_backend == "auto"


def test_the_rows_that_a_draft_model_adds_count_towards_the_limit(tmp_path):
    """A separate draft model gets one row more than the target for each request."""
    folder = write_config(Model("qwen3"), tmp_path)
    speculation = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 1}
    config = engine_config(
        folder, speculative_config=speculation, max_num_batched_tokens=MAX_TOKENS
    )
    assert is_ours(bare_layer(config))
    draft = replace(config, model_config=config.speculative_config.draft_model_config)
    with pytest.raises(UnsupportedError, match=f"can reach {MAX_TOKENS + 4} tokens"):
        bare_layer(draft, prefix="draft_model.layers.0.experts")
