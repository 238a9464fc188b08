"""The twenty checkpoints that users serve, small, against their dequantised experts.

Each is loaded into SGLang's own model class, on the GPU if there is one. With a GPU, whole servers
with CUDA graphs also answer for those whose attention needs only Triton, and for other formats.
Run this file in one process, with `-s` to see the table.
"""

import contextlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import logprobs
import pytest
import sglang_blocks
import sglang_twenty
import torch
import twenty_logits
from block_reference import assert_rows_match, quantizes_rows
from checkpoints import Model
from local_server import START_SECONDS, results_folder
from served_models import CONFIGS
from sglang.srt.layers.moe.hash_topk import HashTopK
from sglang.srt.layers.moe.topk import BypassedTopKOutput, StandardTopKOutput, TopKOutputFormat
from sglang_reference import dequantized_logprobs
from sglang_server import Server, write_sglang_checkpoint
from tolerances import worst_row
from vllm_twenty_checkpoints import TWENTY, VOCAB

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WE_ROUTE = ("DeepSeek", "gpt-oss", "Kimi-K2.5", "GLM", "Qwen3-30B")

# Rows of the table, or the beginning of their names.
SERVERS = {
    "gpt-oss": (Model("gpt_oss", "mxfp4-native", 576, 576, top_k=4, layers=2), ()),
    "Kimi-K2.5": (Model("deepseek", "int4", 1024), ()),
    "Qwen3-30B-A3B": (Model("qwen3", "bf16", 1024), ()),
    "Qwen3 in AWQ": (Model("qwen3", "awq", 1024), ("--dtype", "float16")),
    "Qwen3 in GPTQ": (Model("qwen3", "gptq", 1024), ()),
    "Qwen3 in NVFP4": (Model("qwen3", "nvfp4-modelopt", 1024), ()),
}
PROMPT = torch.randint(VOCAB, (60,), generator=torch.Generator().manual_seed(0)).tolist()
STEPS = 48


@pytest.fixture(scope="module")
def found():
    """Takes the table's cells, by row and heading. In brackets: what experts 20% off would give."""
    rows, headings = defaultdict(dict), ("Worst row", "Logits: MoE blocks", "Server")
    yield rows
    print(f"\nOn {DEVICE}:\n\n| Checkpoint |", " | ".join(headings), "|\n|" + "---|" * 4)
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(cells.get(heading, "") for heading in headings), "|")


@pytest.fixture(scope="module", autouse=True)
def answers(tmp_path_factory, request):
    """The servers start first, and work beside the other tests."""
    chosen = (item for item in request.session.items if "server" in item.fixturenames)
    names = [item.callspec.params["server"] for item in chosen if DEVICE == "cuda"]
    with ThreadPoolExecutor(len(SERVERS)) as pool, contextlib.ExitStack() as stack:
        pending = {}
        for name in names:
            model, options = SERVERS[name]
            checkpoint = write_sglang_checkpoint(model, tmp_path_factory.mktemp("model"))
            folder = results_folder(tmp_path_factory) / f"sglang-{model.family}-{model.precision}"
            server = stack.enter_context(Server(checkpoint, "metashuffle", folder, options))
            pending[name] = pool.submit(ask, server)
        yield pending


def ask(server: Server) -> tuple[list[int], torch.Tensor, torch.Tensor, str]:
    """All tokens, and the log-probabilities after each but the last: at first, and reloaded."""

    def answer() -> tuple[list[int], torch.Tensor]:
        [(tokens, decoded)] = server.decode_logprobs([PROMPT], STEPS, VOCAB)
        return PROMPT + tokens, torch.tensor(server.prefill_logprobs([PROMPT], VOCAB) + decoded)

    server.wait_until_ready(START_SECONDS)
    tokens, first = answer()
    server.probe("probe_clear_experts")
    assert answer()[1].dist(first) > 1
    server.reload_weights()
    return tokens, first, answer()[1], server.log()


@pytest.fixture(scope="module")
def _single_rank():
    with sglang_blocks.single_rank(), torch.no_grad():
        yield


def routes_of(block, x):
    """What the experts are given, and the routes that it stands for."""
    experts, router = block.experts, block.topk
    logits = (torch.rand(len(x), experts.num_experts).argsort() / 8 - 2).to(x.device)  # No ties.
    if isinstance(router, HashTopK):
        router.tid2eid.copy_(torch.rand(VOCAB, experts.num_experts).topk(experts.top_k).indices)
        routes = router._forward_torch(logits, torch.randint(VOCAB, (len(x),)).to(x.device))
        return StandardTopKOutput(*routes, logits), routes
    if router.topk_config.output_format != TopKOutputFormat.BYPASSED:
        scores, ids = logits.softmax(1).topk(experts.top_k)
        return StandardTopKOutput(scores, ids.int(), logits), (scores, ids)
    if (bias := router.topk_config.correction_bias) is None:
        logits = logits.to(x.dtype)
    else:
        bias.copy_(0.1 * torch.randn(bias.shape))
    given = router.forward_cuda(x, logits)
    assert isinstance(given, BypassedTopKOutput)
    return given, sglang_twenty.native_routes(router, x, logits)


def replayed(experts, x, given):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = experts(x, given)
    graph.replay()
    return output.clone()


@pytest.mark.usefixtures("_single_rank")
@pytest.mark.parametrize("name", CONFIGS)
def test_the_experts_match_the_dequantised_ones(name, tmp_path, found):
    torch.manual_seed(0)
    small, errors = TWENTY[name], []
    blocks = sglang_twenty.load(name, tmp_path, DEVICE)
    for layer, block in zip(small.layers, blocks, strict=True):
        experts = block.experts
        for count in (2, 40):
            x = torch.randn(count, experts.hidden_size).to(DEVICE, experts.params_dtype)
            given, (scores, ids) = routes_of(block, x)
            output = experts(x, given)
            if x.is_cuda:
                assert torch.equal(replayed(experts, x, given), output)
            expected = sglang_twenty.dequantized_experts(name, layer, experts, x, scores, ids)
            assert_rows_match(output, expected, fp8=quantizes_rows(small.precision))
            errors.append(worst_row(output.cpu(), expected))
    assert isinstance(given, BypassedTopKOutput) == name.startswith(WE_ROUTE)
    found[name]["Worst row"] = f"{max(errors):.1%}"
    logits = sglang_twenty.compare_logits(name, blocks, DEVICE)
    found[name]["Logits: MoE blocks"] = "{logit_difference:.3f} ({yardstick:.3f})".format(**logits)
    assert twenty_logits.agree(name, logits), logits


@pytest.mark.gpu
@pytest.mark.parametrize("server", SERVERS)
def test_a_server_matches_transformers_before_and_after_a_reload(server, answers, tmp_path, found):
    tokens, first, reloaded, log = answers[server].result()
    model = SERVERS[server][0]
    assert f"It serves {model.layers} of {model.layers} MoE layers" in log
    yardstick = dequantized_logprobs(model, tokens[:-1], tmp_path)
    for answer in (first, reloaded):
        for rows in (slice(-STEPS), slice(-STEPS, None)):  # Prefill, and decoding.
            agreement = logprobs.agreement(answer[rows], *(each[rows] for each in yardstick))
            print(f"\n{server}: {agreement}", end="")
            assert agreement.holds("bf16")
    for name in [name for name in CONFIGS if name.startswith(server)] or [server]:
        found[name]["Server"] = f"{(first - yardstick[0]).abs().max():.3f}"
