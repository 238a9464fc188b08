"""Two ranks, each a process on vLLM's CPU platform, give the whole block's output together.

Run as a script, this file is one of the ranks.
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import two_ranks
from checkpoints import Model, write_checkpoint

FUSED, GIVEN_IDS = "MetaShuffleRoutedExperts", "MetaShuffleExperts"
TENSOR = {"tensor_parallel_size": 2}
DATA = {"data_parallel_size": 2}
EXPERT = {"enable_expert_parallel": True}
ROUND_ROBIN = {"expert_placement_strategy": "round_robin"}
QWEN3, QWEN3_FP8 = Model("qwen3"), Model("qwen3", "block")
SPLIT_BLOCKS = Model("qwen3", "block", width=384)
GPT_OSS = Model("gpt_oss", "mxfp4-native", width=96)
CUT_MXFP4, AWQ = Model("qwen3", "mxfp4-native", width=96), Model("qwen3", "awq")
BALANCED = (QWEN3_FP8, AWQ, Model("qwen3", "nvfp4", width=64))


@dataclass
class Layout:
    """A model under vLLM's options, and what must come of them."""

    model: Model
    options: dict
    experts_class: str
    width: int = 256
    experts: tuple = (range(8), range(8))  # Of each rank.


HALVES = (range(4), range(4, 8))
LAYOUTS = {
    "tensor": Layout(Model("llama4", "channel", top_k=1), TENSOR, FUSED, width=128),
    "tensor-splits-a-block": Layout(SPLIT_BLOCKS, TENSOR, FUSED, width=192),
    "expert-uneven": Layout(
        Model("qwen3", experts=7), TENSOR | EXPERT, FUSED, experts=(range(4), range(4, 7))
    ),
    "expert-round-robin": Layout(
        Model("glm", "block"),
        TENSOR | EXPERT | ROUND_ROBIN,
        FUSED,
        experts=(range(0, 8, 2), range(1, 8, 2)),
    ),
    "data": Layout(QWEN3, DATA, GIVEN_IDS, width=128),
    "data-splits-a-block": Layout(SPLIT_BLOCKS, DATA, GIVEN_IDS, width=192),
    "data-and-expert": Layout(
        Model("llama4", "channel", top_k=1), DATA | EXPERT, GIVEN_IDS, experts=HALVES
    ),
    "data-and-expert-fp8": Layout(
        Model("deepseek", "block"), DATA | EXPERT, GIVEN_IDS, experts=HALVES
    ),
    "gpt-oss-pads-a-cut-group": Layout(GPT_OSS, TENSOR, FUSED, width=64),
    "gpt-oss-expert": Layout(GPT_OSS, TENSOR | EXPERT, FUSED, width=96, experts=HALVES),
    "mxfp4-expert": Layout(CUT_MXFP4, TENSOR | EXPERT, FUSED, width=96, experts=HALVES),
    "int4-tensor": Layout(Model("qwen3", "int4-zeros"), TENSOR, FUSED, width=128),
    "nvfp4-tensor": Layout(Model("qwen3", "nvfp4-modelopt", width=96), TENSOR, FUSED, width=48),
    "awq-halves-a-cut-group": Layout(Model("qwen3", "awq", width=128), TENSOR, FUSED, width=64),
    "gptq-halves-a-cut-group": Layout(
        Model("qwen3", "gptq-int8", width=128), TENSOR, FUSED, width=64
    ),
    "gptq-tensor": Layout(Model("qwen3", "gptq-channel"), TENSOR, FUSED, width=128),
    "awq-data-and-expert": Layout(AWQ, DATA | EXPERT, GIVEN_IDS, experts=HALVES),
}
CHECKS = ("load_balancing", "biases", "zero_points", "refusals")


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Both ranks' output. One pair of processes runs all the checks, since starting is slow."""
    folder = tmp_path_factory.mktemp("ranks")
    for model in {QWEN3, *BALANCED, *(layout.model for layout in LAYOUTS.values())}:
        write_checkpoint(model, checkpoint(folder, model))
    return two_ranks.run(__file__, folder, os.environ | two_ranks.VLLM_ON_CPU, timeout=400)


@pytest.mark.parametrize("check", [*LAYOUTS, *CHECKS])
def test_both_ranks_pass(check, logs):
    for log in logs:
        assert f"passed: {check}\n" in log, log[-4000:]


def checkpoint(folder: Path, model: Model) -> Path:
    return folder / f"{model.family}-{model.precision}-{model.experts}-{model.width}"


class Rank:
    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank = folder, rank

    def configure(self, model: Model, options: dict):
        return vllm_cpu_ranks.configure(checkpoint(self.folder, model), self.rank, options)

    def layout(self, layout: Layout) -> None:
        loaded = Loaded.load(layout.model, self.configure(layout.model, layout.options))
        layer, own = loaded.routed_experts, list(layout.experts[self.rank])
        assert loaded.experts_class == layout.experts_class
        packing = 2 if layer.w2_weight.dtype == torch.uint8 else 1
        assert layer.w2_weight.shape == (len(own), 256, layout.width // packing)
        if "enable_expert_parallel" in layout.options:
            assert (layer.expert_map >= 0).nonzero()[:, 0].tolist() == own
        if "data_parallel_size" not in layout.options:
            x = loaded.tokens(20)
            return loaded.assert_right(x, loaded(x))

        experts, received = layer.quant_method.moe_kernel.fused_experts, []
        apply = experts.apply
        experts.apply = lambda **call: (received.append(call["hidden_states"]), apply(**call))[1]
        x = loaded.tokens((20, 33)[self.rank], seed=self.rank)  # Each rank has a batch of its own.
        output = loaded(x, num_tokens_across_dp=torch.tensor([20, 33], dtype=torch.int32))
        loaded.assert_right(x, output)
        dtype = torch.float8_e4m3fn if layout.model.precision == "block" else torch.bfloat16
        assert [(len(rows), rows.dtype) for rows in received] == [(53, dtype)]

    def load_balancing(self) -> None:
        for model in BALANCED:
            self.balance(model)

    def balance(self, model: Model) -> None:
        config = self.configure(model, TENSOR | EXPERT)
        # vLLM offers its balancer on GPUs only, so we switch it on after that check.
        config.parallel_config.enable_eplb = True
        config.parallel_config.eplb_config.num_redundant_experts = 2
        loaded = Loaded.load(model, config)
        router, layer = loaded.block.experts.router, loaded.routed_experts
        assert (loaded.experts_class, len(layer.w2_weight)) == (GIVEN_IDS, 5)
        router.eplb_state = None
        x = loaded.tokens(40)
        routes = loaded.routes(x)

        def assert_right_under(placement: torch.Tensor) -> None:
            vllm_cpu_ranks.route_to_replicas(router, placement)
            assert_block_matches(model, x, routes, loaded(x))

        old = torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 0, 1])
        new = torch.tensor([7, 5, 0, 6, 3, 2, 3, 4, 1, 7])
        assert_right_under(old)
        with pytest.raises(AssertionError, match="row errors"):
            assert_right_under(new)
        vllm_cpu_ranks.move_experts(layer, old, new)
        assert_right_under(new)

    def biases(self) -> None:
        """The down projection's bias must count once, however the experts are split."""
        for options in (TENSOR, TENSOR | EXPERT):
            Layer(QWEN3, self.configure(QWEN3, options), has_bias=True).assert_right(20)

    def zero_points(self) -> None:
        """Each rank holds one of the down matrix's two groups."""
        assert vllm_exact.awq_with_two_zero_points(self.configure(AWQ, TENSOR)) == 192

    def refusals(self) -> None:
        with pytest.raises(ValueError, match="48, which cuts its groups of 32; pass --enable-exp"):
            Loaded.load(CUT_MXFP4, self.configure(CUT_MXFP4, TENSOR))
        with pytest.raises(ValueError, match="drop --quantization moe_wna16"):
            Loaded.load(AWQ, self.configure(AWQ, TENSOR | EXPERT | {"quantization": "moe_wna16"}))

        config = self.configure(QWEN3, DATA | EXPERT)
        for backend, layer, message in (
            ("mooncake_ep", {}, "mooncake_ep is not supported; pass --all2all-backend deepep_low"),
            ("flashinfer_nvlink_two_sided", {"experts": 7}, "cannot split 7 experts evenly"),
            ("allgather_reducescatter", {"experts": 1, "top_k": 1}, "drop --enable-expert-par"),
        ):
            config.parallel_config.all2all_backend = backend
            with pytest.raises(ValueError, match=f"MetaShuffle cannot serve .*{message}"):
                bare_layer(config, **layer)
        config.parallel_config.all2all_backend = "flashinfer_nvlink_two_sided"
        assert bare_layer(config).routed_experts.quant_method.experts_cls.__name__ == GIVEN_IDS


if __name__ == "__main__":
    import interpreter_fixes

    interpreter_fixes.apply()  # vLLM quantises the rows that it sends with a Triton kernel.

    import vllm_cpu_ranks
    import vllm_exact
    from block_reference import assert_block_matches
    from vllm_blocks import Loaded, bare_layer
    from vllm_layers import Layer

    this = Rank(Path(sys.argv[1]), int(sys.argv[2]))
    vllm_cpu_ranks.add_collectives()
    vllm_cpu_ranks.allow_moe_wna16()
    vllm_cpu_ranks.join(this.folder, this.rank)
    for name, layout in LAYOUTS.items():
        this.layout(layout)
        print(f"passed: {name}", flush=True)
    for name in CHECKS:
        getattr(this, name)()
        print(f"passed: {name}", flush=True)
