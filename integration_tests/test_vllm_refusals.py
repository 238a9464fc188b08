"""What we cannot serve stops start-up with a cause and a fix, or is openly left to vLLM."""

import dataclasses

import pytest
import torch
import vllm
from checkpoints import Model, write_config
from quantized_checkpoints import quantization_config
from vllm.config import LoRAConfig
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoEKernelOracle
from vllm_blocks import bare_layer, engine_config

from metashuffle_plugin.fallback import UnsupportedError

pytestmark = pytest.mark.usefixtures("single_rank")

QWEN3 = Model("qwen3")
INT8_ROWS = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}


def packed(name, inputs=None, **weights):
    config = quantization_config(name, [])
    group = config["config_groups"]["group_0"]
    group |= {"weights": group["weights"] | weights, "input_activations": inputs}
    return config


def block_fp8(*block):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}


def target_the_experts_in_float16(config):
    config.lora_config = LoRAConfig(target_modules=["experts"], lora_dtype=torch.float16)


def enable_elastic_ep(config):
    config.parallel_config.enable_elastic_ep = True


def use_weight_cache(config):
    config.load_config.load_format = "ipc_cache"


def use_sharded_state(config):
    config.load_config.load_format = "sharded_state"


def enable_eplb(config):
    config.parallel_config.enable_eplb = True


def enlarge_batches(config):
    config.scheduler_config.max_num_batched_tokens = 2_000_000


@dataclasses.dataclass
class Case:
    cause: str
    layer: dict = dataclasses.field(default_factory=dict)
    quantization: dict | None = None
    change: object = None
    precision: str = "bf16"

    def build(self, folder, backend):
        overrides = {"quantization_config": self.quantization} if self.quantization else {}
        model = dataclasses.replace(QWEN3, precision=self.precision)
        config = engine_config(write_config(model, folder, **overrides), moe_backend=backend)
        if self.change:
            self.change(config)
        return bare_layer(config, quant_config=config.quant_config, **self.layer)

    def outcome(self, folder, backend):
        """What vLLM makes of the layer. On the CPU it has no kernel for some of them either."""
        try:
            layer = self.build(folder, backend).routed_experts
        except (NotImplementedError, ValueError) as error:
            return type(error), str(error)
        shapes = {name: parameter.shape for name, parameter in layer.named_parameters()}
        return type(layer.quant_method), getattr(layer.quant_method, "experts_cls", None), shapes


CASES = {
    "w8a8-int8": Case("format other than BF16", quantization=packed("int8-channel", INT8_ROWS)),
    "int8-zeros": Case("int8 with zero points", quantization=packed("int8", symmetric=False)),
    "group": Case("256 of its weights share", quantization=packed("int4", group_size=256)),
    "width": Case("multiples of 32", {"width": 48}, precision="mxfp4"),
    "dropped-4-bit-bias": Case("drops the experts' biases", {"has_bias": True}, precision="nvfp4"),
    "interleaved-fp8": Case("interleaved", {"activation": "swigluoai"}, precision="block"),
    "interleaved-int4": Case("interleaved", {"activation": "swigluoai"}, precision="int4"),
    "interleaved-state": Case("sharded", {"activation": "swigluoai"}, change=use_sharded_state),
    "interleaved-eplb": Case("drop --enable-eplb", {"activation": "swigluoai"}, change=enable_eplb),
    "no-cap": Case("situ is not usable", {"activation": "situ"}),
    "fp8-block": Case("block_shape", quantization=block_fp8(256, 256)),
    "lora": Case("--lora-dtype, or take experts out of", change=target_the_experts_in_float16),
    "dropped-bias": Case("drops the experts' biases", {"has_bias": True}, precision="channel"),
    "gated-relu2": Case("activation is relu2,", {"activation": "relu2"}),
    "limit": Case("limit 7.0 on the activation gelu", {"activation": "gelu", "swiglu_limit": 7.0}),
    "alpha": Case("alpha 1.702", {"swiglu_alpha": 1.702}),
    "top-k": Case("top_k .*33", {"experts": 64, "top_k": 33}),
    "elastic-ep": Case("drop --enable-elastic-ep", change=enable_elastic_ep),
    "weight-cache": Case("another --load-format", change=use_weight_cache),
    "batch": Case("lower --max-num-batched-tokens", change=enlarge_batches),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_refusal_names_the_layer_the_cause_and_the_fix(case, tmp_path):
    message = (
        f"cannot serve model.layers.0.mlp.experts: .*{case.cause}.*METASHUFFLE_FALLBACK=engine"
    )
    with pytest.raises(UnsupportedError, match=message):
        case.build(tmp_path, "metashuffle")


@every_case
def test_fallback_gives_what_auto_gives_and_says_so(case, tmp_path, monkeypatch, vllm_log):
    expected = case.outcome(tmp_path, "auto")
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    assert case.outcome(tmp_path, "metashuffle") == expected
    assert any("leaves model.layers.0.mlp.experts to vLLM" in line for line in vllm_log)


def test_fallback_is_decided_layer_by_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    config = engine_config(write_config(QWEN3, tmp_path))
    left = bare_layer(config, swiglu_alpha=1.702, prefix="model.layers.0.experts")
    served = bare_layer(config, prefix="model.layers.1.experts")
    assert left.routed_experts.quant_method.experts_cls.__module__.startswith("vllm.")
    assert served.routed_experts.quant_method.experts_cls.__name__ == "MetaShuffleRoutedExperts"


def test_a_models_own_4_bit_method_is_refused(tmp_path):
    """It inherits from a method that we take over from, and adds a norm after each expert."""
    from vllm.models.muse_spark.nvidia.muse_moe_runner import MuseSparkRoutedExperts

    config = engine_config(write_config(Model("qwen3", "nvfp4-modelopt"), tmp_path))
    with pytest.raises(UnsupportedError, match=r"kernel of its own .*MuseSpark"):
        bare_layer(
            config, quant_config=config.quant_config, routed_experts_cls=MuseSparkRoutedExperts
        )


def test_an_error_of_the_model_is_not_taken_for_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    config = engine_config(write_config(QWEN3, tmp_path))
    with pytest.raises(ValueError, match="inconsistent with activation") as raised:
        bare_layer(config, ckpt_names=("gate_proj", "down_proj", None))
    assert not isinstance(raised.value, UnsupportedError)


@pytest.mark.parametrize("version", ["0.34.1", "0.36.0", "0.350.0", "dev"])
def test_other_vllm_versions(version, tmp_path, monkeypatch, vllm_log):
    folder = write_config(QWEN3, tmp_path)
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(ValueError, match=rf"vLLM {version} is not supported; install vllm==0\.35"):
        engine_config(folder)
    assert engine_config(folder, moe_backend="auto").kernel_config.moe_backend == "auto"

    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    assert engine_config(folder).kernel_config.moe_backend == "auto"
    assert any("leaves this model to vLLM" in line for line in vllm_log)


def test_a_changed_internal_is_refused(tmp_path, monkeypatch):
    config = engine_config(write_config(QWEN3, tmp_path))
    monkeypatch.setattr(
        unquantized_fused_moe_method, "select_unquantized_moe_backend", lambda renamed: None
    )
    with pytest.raises(UnsupportedError, match=r"has changed .*select_unquantized_moe_backend"):
        bare_layer(config)


def test_a_bad_setting_stops_users_only(tmp_path, monkeypatch):
    folder = write_config(QWEN3, tmp_path)
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "maybe")
    with pytest.raises(ValueError, match=r"METASHUFFLE_FALLBACK .*maybe"):
        engine_config(folder)
    layer = bare_layer(engine_config(folder, moe_backend="auto")).routed_experts
    assert layer.w13_weight.dtype == torch.bfloat16


def test_oracles_are_restored_after_a_layer_and_after_a_refusal(tmp_path):
    def oracles():
        select = unquantized_fused_moe_method.select_unquantized_moe_backend
        return select, dict(vars(Fp8MoEKernelOracle)), Fp8MoEKernelOracle.get_oot_backends()

    before = oracles()
    config = engine_config(write_config(QWEN3, tmp_path))
    bare_layer(config)
    with pytest.raises(UnsupportedError):
        bare_layer(config, swiglu_alpha=1.702, prefix="model.layers.1.experts")
    assert oracles() == before
    assert before[0].__module__.startswith("vllm.")
