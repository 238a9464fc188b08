"""Real `vllm serve` with an all-to-all and dual-batch overlap, on two ranks that share the card.

Only the wire is a stand-in. The servers that `-k` selects start together, and all but one are
eager. The soak goes on in the low-latency one, for METASHUFFLE_SOAK_SECONDS, 300 by default. The
variables of test_vllm_serve.py apply too.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import vllm_checked_traffic
import vllm_wide
from checkpoints import write_checkpoint
from local_server import START_SECONDS, results_folder
from serve_runs import GROWTH_MIB, SETTLING_SHARE, Run, assert_no_growth
from vllm_nodes import EAGER, TwoNodes, data_nodes, logs_of_both
from vllm_server import SMALL_SERVER
from vllm_wide import EXPERTS, LOW_LATENCY, MODEL, MODES, OVERLAP, Rows, counting

pytestmark = pytest.mark.gpu

WIRE = dict.fromkeys(("deep_ep", "nixl_ep"), "import deep_ep_wire\n\ndeep_ep_wire.install()\n")
GRAPH_WIRE = {"deep_ep": "import deep_ep_graph_wire\n\ndeep_ep_graph_wire.install()\n"}
DECODE_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
GRAPHS = (*LOW_LATENCY, "--compilation-config", json.dumps(DECODE_GRAPHS))
DRAFTED_PROMPTS, DRAFTED_TOKENS = [counting(15 * n, 6) for n in range(16)], 25
Steps = dict[object, Callable[[TwoNodes], object]]

every_mode = pytest.mark.parametrize("mode", [*MODES, "graphs"])
balanced = pytest.mark.parametrize("mode", ["balanced-mtp"])
soaked = pytest.mark.parametrize("mode", ["low-latency"])


def probe(method: str) -> Callable[[TwoNodes], list[dict]]:
    return partial(TwoNodes.probe_ranks, method=f"probe_{method}")


def comparison(mode: str) -> Steps:
    steps = {
        "start-up log": lambda server: [len(node.log()) for node in (server, server.second)],
        Rows.ALONE: vllm_wide.alone,
        "first placement": probe("placement"),
        "first wire": probe("wire"),
        Rows.BUSY: vllm_wide.busy,
        "busy wire": probe("wire"),
        "last placement": probe("placement"),
    }
    if mode == "graphs":
        steps["replays"] = probe("replays")
    if mode == "balanced-mtp":
        steps["drafts"] = lambda server: server.speculate(DRAFTED_PROMPTS, DRAFTED_TOKENS)
    return steps


def soak(reference: Future[Run]) -> Steps:
    def traffic(server: TwoNodes, seconds: float, seed: int) -> dict:
        expected = reference.result().results[Rows.SOAK]
        return vllm_checked_traffic.traffic(server, expected, seconds, seed)

    seconds = float(os.environ.get("METASHUFFLE_SOAK_SECONDS", "300"))
    return {
        "settling": partial(traffic, seconds=SETTLING_SHARE * seconds, seed=0),
        "first memory": probe("held_memory"),
        "soak": partial(traffic, seconds=(1 - SETTLING_SHARE) * seconds, seed=1),
        "last memory": probe("held_memory"),
        "soak wire": probe("wire"),
        "silencing": probe("silence_one_expert"),
        "silenced": partial(traffic, seconds=3, seed=2),
    }


def two_ranks(checkpoint: Path, folder: Path, mode: str, steps: Steps) -> Run:
    """The first failure ends the run, since later steps would wait for ranks that hang."""
    options, wire = (GRAPHS, GRAPH_WIRE) if mode == "graphs" else ((*EAGER, *MODES[mode]), WIRE)
    run, nodes = Run(folder), data_nodes(*SMALL_SERVER, *EXPERTS, *OVERLAP, *options)
    steps = {"start": lambda server: server.wait_until_ready(START_SECONDS), **steps}
    with TwoNodes(checkpoint, folder, nodes, wire) as server:
        if not all(run.step(name, step, server) for name, step in steps.items()):
            server.abandon()
    run.save()
    print(f"\n{folder.name}: start-up {run.results.get('start')} s, failed: {[*run.failures][:1]}")
    return run


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    checkpoint = write_checkpoint(MODEL, tmp_path_factory.mktemp("checkpoints") / "glm")
    results = results_folder(tmp_path_factory)
    items = [item for item in request.session.items if item.module is request.module]
    soaking = any("soak" in item.name for item in items)
    with ThreadPoolExecutor(2 + len(MODES)) as pool:
        first = {Rows.SOAK: vllm_checked_traffic.expected_rows} if soaking else {}
        pending = {"one": pool.submit(vllm_wide.one_rank, checkpoint, results / "wire-one", first)}
        for mode in {item.callspec.params["mode"] for item in items}:
            steps = comparison(mode)
            if soaking and mode == "low-latency":
                steps |= soak(pending["one"])
            folder = results / f"wire-{mode}"
            pending[mode] = pool.submit(two_ranks, checkpoint, folder, mode, steps)
    return {name: future.result() for name, future in pending.items()}


def wire_counts(run: Run, step: str) -> list[Counter]:
    """Each rank's. A layer of a split step makes two dispatches, of which the second overlaps."""
    print(f"\n{run.folder.name} {step}: {run[step]}")
    first, second = map(Counter, run[step])
    return [first, second]


@every_mode
@pytest.mark.parametrize("load", ["alone", "busy"])
def test_two_ranks_match_one(mode, load, runs):
    vllm_wide.assert_same_logprobs(runs[mode], Rows[load.upper()], runs["one"])


@every_mode
def test_our_experts_serve_both_ranks_and_nothing_goes_wrong(mode, runs):
    run, experts = runs[mode], 9 if mode == "balanced-mtp" else 8
    for log, start in zip(logs_of_both(run), run["start-up log"], strict=True):
        assert re.search(f"MetaShuffle: provider triton.* serves E={experts} .*D=2048 F=256", log)
        assert not re.findall(".*MetaShuffle(?: leaves|.* failed to build).*", log)
        assert not re.findall(r".*(?:ERROR|Traceback).*", log[start:])


@pytest.mark.parametrize("mode", MODES)
def test_two_micro_batches_were_in_flight(mode, runs):
    for counts in wire_counts(runs[mode], "busy wire"):
        assert 2 * counts["overlapped"] > counts["shared"] / 2 > 50


@pytest.mark.parametrize("mode", ["graphs"])
def test_graphs_replayed_two_micro_batches_in_flight(mode, runs):
    for counts in wire_counts(runs[mode], "replays"):
        assert counts["overlapped"] > 50


@pytest.mark.parametrize("mode", ["low-latency", "nixl"])
def test_the_shared_expert_ran_while_results_travelled(mode, runs):
    """vLLM runs it beforehand under its balancer, and behind a stream in the other mode."""
    for counts in wire_counts(runs[mode], "busy wire"):
        assert counts["hidden"] == counts["shared"] > 100


@balanced
def test_the_balancer_moved_experts_during_the_comparison(mode, runs):
    run = runs[mode]
    assert run["first placement"] != run["last placement"]
    assert len(re.findall(r"Rearranged experts +in", run.log)) >= 2


@balanced
def test_the_draft_is_right_after_its_experts_have_moved(mode, runs):
    """Without working experts it is not: see test_serve_speculation.py."""
    found = runs[mode]["drafts"]
    print(f"\n{found['accepted']} of {found['proposed']} drafted tokens accepted")
    assert found["tokens"] == [counting(p[-1] + 1, DRAFTED_TOKENS) for p in DRAFTED_PROMPTS]
    assert found["accepted"] > 0.8 * found["proposed"]


@soaked
def test_the_soak_gives_no_wrong_token(mode, runs):
    phases = [runs[mode][phase] for phase in ("settling", "soak")]
    counts = phases[0]["counts"] + phases[1]["counts"]
    print(f"\n{dict(counts)}, largest spread {max(p['largest spread'] for p in phases):.3f}")
    assert min(counts["completed"], counts["cancelled"]) >= vllm_checked_traffic.CLIENTS
    assert counts["wrong tokens"] == counts["wrong positions"] == 0


@soaked
def test_the_soak_would_notice_one_lost_expert(mode, runs):
    counts = runs[mode]["silenced"]["counts"]
    print(f"\nwith one expert silenced on each rank: {dict(counts)}")
    assert counts["wrong positions"] > counts["positions"] / 4


@soaked
def test_the_soak_overlapped_most_steps(mode, runs):
    for counts in wire_counts(runs[mode], "soak wire"):
        split = counts["overlapped"] // MODEL.layers
        steps = counts["dispatches"] // MODEL.layers - split
        print(f"{split} of {steps} steps overlapped")
        assert split > steps / 2


@soaked
@pytest.mark.parametrize("kind", GROWTH_MIB)
def test_memory_does_not_grow_in_the_soak(mode, kind, runs):
    assert_no_growth(kind, runs[mode]["first memory"], runs[mode]["last memory"])
