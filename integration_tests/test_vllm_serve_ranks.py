"""Real `vllm serve` on two ranks that share the one card gives one rank's log-probabilities.

All servers start together. The variables of test_vllm_serve.py apply.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import logprobs
import pytest
import torch
from checkpoints import Model, write_checkpoint
from engines import record, serve
from local_server import results_folder
from serve_runs import Run, logprobs_at
from vllm_nodes import EAGER, TwoNodes, balancer, data_nodes, logs_of_both, tensor_nodes
from vllm_server import SMALL_SERVER, Server

pytestmark = pytest.mark.gpu

# TP splits its blocks as it does Qwen3-235B's. With one layer, FP8 noise flips no later route.
MODEL = Model("qwen3", "block", hidden=512, width=384, experts=16, top_k=4)
EXPERT = "--enable-expert-parallel"

# How the two nodes are started, and the share of the layer that each must report.
LAYOUTS = {
    "tensor": (tensor_nodes, (), "E=16 K=4 D=512 F=192"),
    "expert": (tensor_nodes, (EXPERT,), "E=8 K=4 D=512 F=384"),
    "data": (data_nodes, (EXPERT,), "E=8 K=4 D=512 F=384"),
    "balanced": (tensor_nodes, (EXPERT, *balancer()), "E=9 K=4 D=512 F=384"),
}


def nccl_serves(layout: str) -> bool:
    return layout != "data" or torch.cuda.nccl.version() >= (2, 29, 7)


def one_rank(checkpoint: Path, folder: Path) -> Run:
    factors = (1, logprobs.LOW, logprobs.HIGH)
    steps = {factor: partial(logprobs_at, model=MODEL, factor=factor) for factor in factors}
    return serve("vllm", checkpoint, "metashuffle", folder, EAGER, steps)


def two_ranks(checkpoint: Path, folder: Path, nodes: list[tuple[str, ...]]) -> Run:
    placement = partial(Server.probe, method="probe_placement")
    answers = partial(logprobs_at, model=MODEL, factor=1)
    steps = {"first placement": placement, 1: answers, "last placement": placement}
    return record(TwoNodes(checkpoint, folder, [SMALL_SERVER + EAGER + n for n in nodes]), steps)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    checkpoint = write_checkpoint(MODEL, tmp_path_factory.mktemp("checkpoints") / "qwen3")
    results = results_folder(tmp_path_factory)
    items = (item for item in request.session.items if item.module is request.module)
    selected = {item.callspec.params["layout"] for item in items}
    with ThreadPoolExecutor(1 + len(selected)) as pool:
        pending = {"one": pool.submit(one_rank, checkpoint, results / "ranks-one")}
        for layout in filter(nccl_serves, selected):
            nodes, options, _ = LAYOUTS[layout]
            folder = results / f"ranks-{layout}"
            pending[layout] = pool.submit(two_ranks, checkpoint, folder, nodes(*options))
    return {name: future.result() for name, future in pending.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_match_one(layout, runs):
    if not nccl_serves(layout):
        pytest.skip("vLLM's all-gather between data-parallel ranks needs NCCL 2.29.7")
    two, one = runs[layout], runs["one"]
    answers = (two[1], one[1], one[logprobs.LOW], one[logprobs.HIGH])
    found = {p: logprobs.agreement(*(answer[p] for answer in answers)) for p in logprobs.PHASES}
    for phase, agreement in found.items():
        print(f"\n{layout} {phase:>12}: {agreement}", end="")
    assert not {phase: str(a) for phase, a in found.items() if not a.holds(MODEL.precision)}
    for log in logs_of_both(two):
        assert re.search(f"MetaShuffle: provider triton .* serves {LAYOUTS[layout][2]}", log)


@pytest.mark.parametrize("layout", ["balanced"])
def test_the_balancer_moved_experts_during_the_comparison(layout, runs):
    run = runs[layout]
    assert run["first placement"] != run["last placement"]
    assert len(re.findall(r"Rearranged experts +in", run.log)) >= 2
