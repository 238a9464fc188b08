"""Two ranks on vLLM's CPU platform give the merged weights' result under adapters on the experts.

Run as a script, this file is one of the ranks.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import two_ranks
from checkpoints import Model, write_checkpoint

TENSOR, DATA = {"tensor_parallel_size": 2}, {"data_parallel_size": 2}
EXPERT = {"enable_expert_parallel": True}
SHARED = {"enable_moe_shared_loras": True}
QWEN3, DEEPSEEK = Model("qwen3", experts=4), Model("deepseek")
FP8, GPT_OSS = replace(QWEN3, precision="block"), Model("gpt_oss", "mxfp4-native", 192, 96, 4)

# The model, vLLM's options, and the adapters' form.
LAYOUTS = {
    "tensor": (QWEN3, TENSOR, "2d"),
    "tensor-fused": (QWEN3, TENSOR, "3d"),
    "tensor-pads-gpt-oss": (GPT_OSS, TENSOR, "3d"),
    "tensor-shared-factors": (QWEN3, TENSOR | SHARED, "shared"),
    "expert": (QWEN3, TENSOR | EXPERT, "2d"),
    "expert-gpt-oss": (GPT_OSS, TENSOR | EXPERT, "3d"),
    "data": (QWEN3, DATA, "2d"),
    "data-and-expert-fp8": (FP8, DATA | EXPERT, "2d"),
}
CHECKS = (
    "reload_under_data_parallelism",
    "no_swaps_under_data_parallelism",
    "a_load_that_fails_on_one_host",
    "a_load_that_fails_on_the_only_host",
    "a_reload_keeps_its_slot",
    "a_failed_reload_holds_up_no_other",
    "ranks_refuse_alike",
    "obstacles",
    "split_sequences",
)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Both ranks' output. One pair of processes runs all the checks, since starting is slow."""
    folder = tmp_path_factory.mktemp("ranks")
    for model in (QWEN3, FP8, replace(FP8, seed=1), GPT_OSS, DEEPSEEK):
        write_checkpoint(model, checkpoint(folder, model))
    return two_ranks.run(__file__, folder, os.environ | two_ranks.VLLM_ON_CPU, timeout=400)


@pytest.mark.parametrize("check", [*LAYOUTS, *CHECKS])
def test_both_ranks_pass(check, logs):
    for log in logs:
        assert f"passed: {check}\n" in log, log[-4000:]


def checkpoint(folder: Path, model: Model) -> Path:
    return folder / f"{model.family}-{model.precision}-{model.seed}"


class Rank:
    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank = folder, rank

    def configure(self, model: Model, options: dict):
        config = vllm_cpu_ranks.configure(checkpoint(self.folder, model), self.rank, LORA | options)
        # A rank that is given its number counts as alone on its host, unlike those of one server.
        parallel = config.parallel_config
        local = options.get("data_parallel_size_local", parallel.data_parallel_size)
        parallel.data_parallel_size_local = local
        return config

    def serve(self, model: Model, options: dict, form: str = "2d"):
        """With two adapters, which a server would load on all ranks."""
        Qwen3MoeForCausalLM.is_3d_moe_weight = form == "3d"  # As Qwen3.5 has it.
        loaded = Loaded.load(model, self.configure(model, options))
        served = Adapted(loaded, Path(tempfile.mkdtemp(dir=self.folder)))
        for number in (1, 2):
            served.add(number, form)
        return served

    def assert_right(self, served, form: str = "2d") -> None:
        if served.loaded.config.parallel_config.data_parallel_size == 1:
            return served.assert_right([0, 1, 2] * 7, form)
        # In the second pair of batches, a rank without adapters still applies the other's.
        for batches in (([0, 1] * 8, [2, 0, 1] * 7), ([0] * 17, [2, 1] * 9)):
            sizes = torch.tensor([len(batch) for batch in batches], dtype=torch.int32)
            served.assert_right(batches[self.rank], form, num_tokens_across_dp=sizes)

    def reload_under_data_parallelism(self) -> None:
        """vLLM builds new experts for FP8 weights, and a new dispatcher."""
        served, second = self.serve(FP8, DATA | EXPERT), replace(FP8, seed=1)
        served.loaded.reload(second, checkpoint(self.folder, second))
        self.assert_right(served)

    def no_swaps_under_data_parallelism(self) -> None:
        served = self.serve(QWEN3, DATA)
        attention = vllm_adapters.draw(checkpoint(self.folder, QWEN3), "o_proj")
        for add in (
            lambda: served.add(3),
            lambda: served.manager.add_adapter(served.request(4, attention)),
        ):
            with pytest.raises(ValueError, match="all 2 slots are taken; raise --max-loras"):
                add()
        served.manager.add_adapter(served.request(2, {}, load_inplace=True))
        self.assert_right(served)

        served.manager.remove_all_adapters()
        # Each rank has last served another adapter, so rank 0 keeps 4 and 6, and rank 1 5 and 6.
        for number in (4, 5, 4 + self.rank, 6):
            served.manager.add_adapter(served.request(number, attention))
        on_experts = served.request(1, {}).lora_path
        swapped = r"already swapped .* restart with a --max-loras"
        with pytest.raises(ValueError, match=swapped):
            served.manager.add_adapter(LoRARequest("new", 6, on_experts, load_inplace=True))
        for number in (4, 6):
            served.manager.remove_adapter(number)
        assert served.manager.list_adapters() == [set(), {5}][self.rank]
        with pytest.raises(ValueError, match=swapped):
            served.manager.add_adapter(LoRARequest("new", 7, on_experts))

    def miss_an_adapter(self, served) -> None:
        with pytest.raises(LoRAAdapterNotFoundError):
            served.manager.add_adapter(LoRARequest("absent", 3, str(self.folder / "absent")))

    def a_load_that_fails_on_one_host(self) -> None:
        served = self.serve(QWEN3, DATA | {"data_parallel_size_local": 1, "max_loras": 4})
        if self.rank == 0:
            served.add(3)
        else:
            self.miss_an_adapter(served)
            with pytest.raises(ValueError, match=r"failed to load 'absent', .* on every host"):
                served.add(4)
        served.manager.add_adapter(served.request(2, {}, load_inplace=True))
        self.assert_right(served)

    def a_load_that_fails_on_the_only_host(self) -> None:
        served = self.serve(QWEN3, DATA)
        served.manager.remove_adapter(2)
        self.miss_an_adapter(served)
        served.add(2)
        self.assert_right(served)

    def a_reload_keeps_its_slot(self) -> None:
        served = self.serve(QWEN3, DATA)
        served.manager.remove_adapter(1)
        if self.rank == 0:  # As for a request that this rank serves.
            with pytest.raises(ValueError, match="slot of a removed adapter; remove it too"):
                served.manager.add_adapter(served.request(2, {}, load_inplace=True))
        served.add(1)
        self.assert_right(served)

    def a_failed_reload_holds_up_no_other(self) -> None:
        served = self.serve(QWEN3, DATA | {"data_parallel_size_local": 1})
        served.manager.remove_adapter(2)
        absent = LoRARequest("absent", 1, str(self.folder / "absent"), load_inplace=True)
        with pytest.raises(LoRAAdapterNotFoundError):
            served.manager.add_adapter(absent)
        served.add(2)
        self.assert_right(served)

    def ranks_refuse_alike(self) -> None:
        """Also the rank that holds none of the experts at fault."""
        served = self.serve(QWEN3, DATA | EXPERT)
        served.manager.remove_all_adapters()
        whole = vllm_adapters.OnExperts(QWEN3, 3).factors()
        narrow = vllm_adapters.OnExperts(replace(QWEN3, width=32), 3).factors()
        first = [name for name in whole if ".experts.0." in name]
        for number, factors, message in (
            (3, {name: whole[name] for name in first}, "is missing"),
            (4, whole | {name: narrow[name] for name in first}, "has factors of"),
        ):
            with pytest.raises(ValueError, match=message):
                served.manager.add_adapter(served.request(number, factors))
        for number in (1, 2):
            served.add(number)
        self.assert_right(served)

    def obstacles(self) -> None:
        groups = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
        for options, layer, fix in (
            ({"fully_sharded_loras": True}, {}, "drop --fully-sharded-loras"),
            (EXPERT | {"fully_sharded_loras": True}, {}, "drop --fully-sharded-loras"),
            (EXPERT, {"experts": 7}, "7 experts over 2 ranks; drop --enable-expert-parallel"),
            (EXPERT, {"is_sequence_parallel": True}, "splits sequences"),
            (EXPERT, {"enable_eplb": True}, "drop --enable-eplb"),
            (EXPERT | {"all2all_backend": "deepep_v2"}, {}, "backend allgather_reducescatter"),
            (EXPERT | {"expert_placement_strategy": "round_robin"}, groups, "placement-strategy"),
        ):
            config = self.configure(QWEN3, TENSOR | options)
            config.parallel_config.enable_eplb = "enable_eplb" in layer  # vLLM wants a GPU for it.
            experts = bare_layer(config, **layer).routed_experts
            assert fix in experts.metashuffle_lora_obstacle
            assert not experts.quant_method.experts_cls.supports_lora()

    def split_sequences(self) -> None:
        """vLLM splits them under tensor and data parallelism together, which takes four ranks."""

        def serve(**options: object):
            with patch.object(ParallelConfig, "use_sequence_parallel_moe", True):
                loaded = Loaded.load(DEEPSEEK, self.configure(DEEPSEEK, TENSOR | EXPERT | options))
            return Adapted(loaded, Path(tempfile.mkdtemp(dir=self.folder)))

        with pytest.raises(ValueError, match=r"LoRA on down_proj, .*gate, gate_up_proj") as refusal:
            serve()
        targets = re.search("pass --lora-target-modules (.*), or", str(refusal.value))[1].split()
        served, base = serve(lora_target_modules=targets), checkpoint(self.folder, DEEPSEEK)
        assert served.manager.add_adapter(served.request(1, vllm_adapters.draw(base, "o_proj")))
        with pytest.raises(ValueError, match=r"shared_experts.* --lora-target-modules leaves out"):
            served.manager.add_adapter(served.request(2, vllm_adapters.draw(base, "shared")))


if __name__ == "__main__":
    import re
    import tempfile
    from unittest.mock import patch

    import vllm_adapters
    import vllm_cpu_ranks
    from vllm.config import ParallelConfig
    from vllm.exceptions import LoRAAdapterNotFoundError
    from vllm.lora.request import LoRARequest
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
    from vllm_adapted import LORA, Adapted, expert_lora_on_the_cpu
    from vllm_blocks import Loaded, bare_layer

    this = Rank(Path(sys.argv[1]), int(sys.argv[2]))
    vllm_cpu_ranks.add_collectives()
    vllm_cpu_ranks.join(this.folder, this.rank)
    with expert_lora_on_the_cpu():
        for name, (model, options, form) in LAYOUTS.items():
            this.assert_right(this.serve(model, options, form), form)
            print(f"passed: {name}", flush=True)
        for name in CHECKS:
            getattr(this, name)()
            print(f"passed: {name}", flush=True)
