"""Any path can be forced, its launches chain safely, and all give the layer's result."""

from functools import partial

import pytest
import torch
from cases import (
    DEVICE,
    PRECISIONS,
    assert_rows_close,
    capture,
    dtype_of,
    forced_layer,
    on_both,
    on_gpu,
    poisoned,
    randn,
    random_in,
    random_weights,
    reference_moe,
)

import metashuffle_kernels as ms
from metashuffle_kernels import paths, tuning
from metashuffle_kernels.problem import Batch, Call, Parameters, Spec, describe
from metashuffle_kernels.stages.launch import check_chain
from metashuffle_kernels.tuning import sm90
from metashuffle_kernels.tuning.choice import GemmShape, Load
from metashuffle_kernels.tuning.target import Target

HOPPER = Target(90, sms=132)
FORCES = ["path=few_tokens", "path=grouped", "path=grouped,block_m=64,up.block_n=32"]


@pytest.mark.parametrize("force", [*FORCES, *on_gpu("path=pipelined")])
@pytest.mark.parametrize("precision", ["bf16", "fp8-block"])
def test_a_forced_path_gives_the_result(precision, force):
    weights, routing = random_weights(4, 128, 128, precision), ms.Routing(2)
    x, logits = randn(5, 128, dtype=torch.bfloat16), randn(5, 4)
    layer = forced_layer(force, weights, routing, precision, len(x))
    got = layer(x, logits, **poisoned(layer, x))
    assert_rows_close(got, reference_moe(x, logits, weights, routing), precision)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "top_k", "force"),
    [
        ("bf16", 1, "up.band=1"),
        ("bf16", 2, "up.band=2,spread=1"),
        ("fp16", 2, "up.band=8"),
        ("fp8-static", 2, "up.band=2"),
        ("fp8-block", 4, "up.band=1,down.band=8"),
        ("fp8-block", 1, "up.band=8,down.band=1"),
    ],
)
def test_the_relay_changes_no_bit(precision, top_k, force):
    """Under skew, from less than one wave to several. A row that is read too soon holds NaN."""
    weights, routing = random_weights(16, 4096, 1024, precision), ms.Routing(top_k)
    forces = (f"path=pipelined,{force},relay={relay}" for relay in (0, 1))
    plain, relayed = (forced_layer(each, weights, routing, precision, 3000) for each in forces)
    for tokens in (40, 500, 3000):
        x, logits = randn(tokens, 4096, dtype=dtype_of(precision)), randn(tokens, 16)
        given = poisoned(relayed, x)
        graph, out = capture(partial(relayed, x, logits, **given))
        for _ in range(10):
            logits.normal_().add_(randn(16))
            given["workspace"].fill_(255)
            graph.replay()
            assert torch.equal(out, plain(x, logits))
        dropped = randn(tokens) > 1
        in_place = relayed(x, logits, padding_mask=dropped, out=x)
        assert torch.equal(in_place, out.masked_fill(dropped[:, None], 0))


@pytest.mark.parametrize("band", [2, 3])
def test_bands_reach_each_tile_of_each_expert(band):
    """Experts have no tile, one, whole bands, and a last band of one short tile."""
    weights, routing = random_weights(6, 96, 64, "bf16"), ms.Routing(1)
    rows = torch.tensor([16, 0, 97, 1, 96, 33], device=DEVICE)
    logits = torch.eye(6, device=DEVICE).repeat_interleave(rows, dim=0)
    x = randn(len(logits), 96, dtype=torch.bfloat16)
    force = f"path=grouped,block_m=16,{on_both(band=band, block_n=32)}"
    layer = forced_layer(force, weights, routing, "bf16", len(x))
    got = layer(x, logits, **poisoned(layer, x))
    assert_rows_close(got, reference_moe(x, logits, weights, routing), "bf16")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8-channel", "fp8-block"])
@pytest.mark.parametrize(
    ("order", "width"),
    [
        pytest.param(on_both(paired_rows=64), 768, id="pairs"),
        pytest.param(on_both(paired_rows=128), 768, id="tall-pairs"),
        pytest.param("down.paired_rows=128,down.block_n=64,down.stages=6", 2048, id="tall-halved"),
        pytest.param(on_both(paired_rows=48), 256, id="a-single-pair"),
        pytest.param("down.paired_rows=48,down.block_n=64,down.stages=6", 2048, id="halved-panels"),
        pytest.param(on_both(paired_rows=128, stages=3, band=3), 768, id="a-ring-of-three"),
        pytest.param(on_both(paired_rows=64, stages=2), 768, id="no-room-for-pairs"),
        pytest.param(on_both(paired_rows=64, span=2, band=2), 384, id="spans"),
        pytest.param(on_both(paired_rows=0, span=2), 128, id="spans-of-one-stage"),
    ],
)
def test_the_order_of_loads_changes_no_bit(order, width, precision):
    """Blocks begin on a short tile or a tall one, and then meet both, in five column tiles."""
    weights, routing = random_weights(8, 1280, width, precision), ms.Routing(1)
    rows = torch.tensor([5, 130, 48, 49, 0, 64, 65, 400], device=DEVICE)
    logits = torch.eye(8, device=DEVICE).repeat_interleave(rows, dim=0)
    x = randn(len(logits), 1280, dtype=torch.bfloat16)
    plain, layer = (
        forced_layer(f"path=pipelined,{on_both(blocks=7)},{each}", weights, routing, precision, 768)
        for each in (on_both(paired_rows=0, span=1, band=1), order)
    )
    want = plain(x, logits)
    assert_rows_close(want, reference_moe(x, logits, weights, routing), precision)
    assert torch.equal(layer(x, logits, **poisoned(layer, x)), want)


def on_hopper(force, precision="bf16", top_k=2):
    """The choice for three tokens, and the launches of a call that writes its output over x."""
    parameters = Parameters(random_in(precision, 4, 128, 128))
    problem = describe(Spec(ms.Routing(top_k), dtype_of(precision), force=force), parameters)
    x, ids = randn(3, 128, dtype=dtype_of(precision)), torch.zeros(3, top_k, device=DEVICE).int()
    choice = tuning.choose(problem, HOPPER, len(x))
    return choice, paths.forward(
        problem, choice, Call(parameters, Batch(x, None, ids, ids * 1.0), x)
    )


@pytest.mark.parametrize(("experts", "panel"), [(8, 64), (32, 128)])
def test_few_long_tiles_of_a_down_gemm_are_halved_and_stay_paired(experts, panel):
    down = GemmShape(7168, 2048, 1, scale_inner=128, scale_channels=128)  # DeepSeek-V3's
    tiling = sm90.tiling(down, Load(experts, rows=48), 128, HOPPER.sms)
    assert (tiling.block_n, tiling.paired_rows) == (panel, 48)


def test_what_is_forced_is_chosen():
    choice, _ = on_hopper("path=pipelined,down.stages=2,spread=1")
    assert (choice.path, choice.down.stages, choice.spread) == ("pipelined", 2, True)
    assert choice.up.stages > 2


@pytest.mark.parametrize(
    ("force", "message"),
    [
        ("path=fast", "forced path must be one of"),
        ("up.colour=3", "forced choice must be one of"),
        ("up.stages=many", "must be a whole number"),
        ("path=pipelined,up.blocks=253", "a relay has 252 leaders at most, got 253"),
        ("path=few_tokens,up.stages=3", "path few_tokens has no up.stages"),
    ],
)
def test_a_choice_that_cannot_be_forced_is_refused(force, message):
    with pytest.raises(ValueError, match=message):
        on_hopper(force)


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("precision", [*PRECISIONS, "fp8-static"])
@pytest.mark.parametrize("path", ["few_tokens", "grouped", "pipelined"])
def test_every_path_chains_safely(path, precision, top_k):
    choice, launches = on_hopper(f"path={path}", precision, top_k)
    assert choice.path == path
    check_chain(launches)


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize(
    "force", ["path=few_tokens", "path=packed", "block_m=128,fp8=1,path=packed"]
)
def test_4_bit_paths_chain_safely(force, top_k):
    choice, launches = on_hopper(force, "mxfp4", top_k)
    assert force.endswith(choice.path)
    assert sum("packed" in launch.kernel.__name__ for launch in launches) == 2
    check_chain(launches)


@pytest.mark.parametrize(
    ("force", "precision", "order", "message"),
    [
        ("path=grouped", "fp8-block", [1, 0], "_quantize_kernel .* an earlier call"),
        ("path=pipelined,spread=1", "bf16", [1, 0], "_spread_kernel .* an earlier call"),
        ("path=few_tokens", "bf16", [0, 2], "gemv_kernel .* _select_kernel"),
        ("path=few_tokens", "fp8-static", [0, 1, 3], "gemv_kernel .* _select_kernel"),
    ],
)
def test_an_order_that_reads_too_early_is_refused(force, precision, order, message):
    _, launches = on_hopper(force, precision)
    with pytest.raises(RuntimeError, match=message):
        check_chain([launches[index] for index in order])
