"""The flag never does nothing: experts that would not reach us cause an error or a warning."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm
from checkpoints import Model, write_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm_blocks import bare_layer, engine_config

from metashuffle_plugin.fallback import UnsupportedError

pytestmark = pytest.mark.usefixtures("single_rank")


@pytest.fixture
def config(tmp_path):
    return engine_config(write_config(Model("qwen3"), tmp_path))


def build(config, **parts):
    """A model of these parts, each made by a function, built as vLLM's loaders build one."""

    class Parts(torch.nn.Module):
        def __init__(self, vllm_config, prefix):
            super().__init__()
            for name, make in parts.items():
                setattr(self, name, make())

    return initialize_model(config, model_class=Parts)


def inkling2_block():
    from vllm.models.inkling2.configs import Inkling2ModelConfig
    from vllm.models.inkling2.nvidia.moe import Inkling2MoE

    sizes = Inkling2ModelConfig(hidden_size=256, intermediate_size=128, n_routed_experts=8)
    return Inkling2MoE(sizes, "nvfp4")


def test_inkling2_is_refused_or_openly_left_to_vllm(config, monkeypatch, vllm_log):
    cause = r"mlp\.experts \(Inkling2Experts\), do not use vLLM's MoE layer"
    with pytest.raises(UnsupportedError, match=f"{cause}.*METASHUFFLE_FALLBACK=engine"):
        build(config, mlp=inkling2_block)
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    build(config, mlp=inkling2_block)
    assert any("leaves Parts to vLLM" in line for line in vllm_log)


def test_another_backend_is_not_asked_about(tmp_path):
    config = engine_config(write_config(Model("qwen3"), tmp_path), moe_backend="auto")
    assert build(config, mlp=inkling2_block).mlp.experts is not None


def test_a_model_that_we_serve_in_part_says_which(config, vllm_log):
    build(config, experts=lambda: bare_layer(config), mlp=inkling2_block)
    assert any("such as mlp.experts (Inkling2Experts), run on the" in line for line in vllm_log)


def test_a_dense_model_gets_a_warning_unless_it_is_the_draft_of_one_that_we_serve(config, vllm_log):
    def warnings():
        return [line for line in vllm_log if "serves no part of Parts" in line]

    build(config, mlp=torch.nn.Identity)
    assert len(warnings()) == 1
    build(config, experts=lambda: bare_layer(config))
    build(config, mlp=torch.nn.Identity)
    assert len(warnings()) == 1


def test_glms_own_decode_kernels_are_refused_where_they_run_the_experts(config):
    from vllm.models.glm5next.nvidia.specialized_decode import runtime

    def parts(on_hopper):
        decode = runtime.DecodeConfig(1024, 1, (), boundary_only=on_hopper)
        return {"specialized_decode_config": lambda: decode}

    with pytest.raises(UnsupportedError, match=r'small batches.*"decode_backend": "stock"'):
        build(config, **parts(on_hopper=False))
    build(config, **parts(on_hopper=True), experts=lambda: bare_layer(config))
    fixed = SimpleNamespace(additional_config={"decode_backend": "stock"})
    assert runtime.specialized_decode_config(fixed) is None


def test_flints_own_decode_kernels_are_refused(config):
    """Its module needs FlashInfer, which is slow to import, so only its source is read."""
    source = Path(vllm.__file__).with_name("models") / "flint" / "model.py"
    assert "self.bf16_decode = FlintBf16DecodeMoE(" in source.read_text()
    with pytest.raises(UnsupportedError, match=r"small batches.*select another MoE backend"):
        build(config, bf16_decode=torch.nn.Identity)
