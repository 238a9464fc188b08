"""`metashuffle bench`: whole runs on the CPU, its instruments, and one run on a GPU."""

import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from metashuffle_plugin.bench import machine, meta_suite, output, plot, report, timing, trials
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.operands import Source
from metashuffle_plugin.bench.peers import Peer
from metashuffle_plugin.bench.results import INVARIANT, OURS, Cell, Outcome, Results
from metashuffle_plugin.cli import app

CPU = torch.device("cpu")


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def results_of(cells, suite="layer"):
    return Results(suite, "metashuffle bench", "a card", {}, {}, "a method", cells=cells)


@pytest.mark.parametrize(
    ("shape", "precision"),
    [
        ("4,2,128,64", "bf16"),
        ("4,1,128,64", "bf16"),
        ("4,1,256,128", "fp8-row"),
        ("4,2,128,128", "fp8-tensor"),
        ("4,2,128,192", "fp8-block"),
        ("4,1,96,48", "nvfp4"),
        ("4,2,128,72", "int4-row-zp"),
    ],
)
def test_a_run_on_the_cpu(shape, precision, tmp_path):
    path = tmp_path / "new" / "run.json"
    options = ("--precision", precision, "--tokens", "3", "--skew", "1", "--out", path)
    done = bench("--cpu", "--shape", shape, *options)
    assert done.exit_code == 0, done.output
    assert "CPU, not a GPU" in done.stdout
    assert "vllm-triton is absent" in done.stdout
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    results = Results.load(path)
    (cell,) = results.cells
    assert results.finished
    timed = {name for name, outcome in cell.outcomes.items() if outcome.status == "ok"}
    assert timed == {OURS, "padding", "slicing", *(["grouped-mm"] if precision == "bf16" else [])}
    assert all(cell.us(name) > 0 and cell.outcomes[name].error > 0 for name in timed)


def test_the_batch_invariant_mode_is_timed_beside_the_default_and_is_no_peer(tmp_path):
    path = tmp_path / "run.json"
    options = ("--tokens", "2,5", "--peers", "metashuffle", "--batch-invariant", "--out", path)
    done = bench("--cpu", "--shape", "4,2,128,64", *options, "--json")
    assert json.loads(done.stdout) == json.loads(path.read_text())
    results = Results.load(path)
    assert not results.speedups()
    ratios = " | ".join(f"{c.us(INVARIANT) / c.us(OURS):.2f}" for c in results.cells)
    assert f"| E4-K2-D128-F64 bf16 | {ratios} |" in report.markdown(results)
    assert "Our provider: torch." in report.markdown(results)


def test_a_trial_runs_in_another_process_and_its_crash_is_reported(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    trial = trials.Trial(OURS, Case("small", "bf16", 4, 1, 128, 64), [1])
    assert trials.fault_of(trial, "cpu") == "a trial run died of SIGABRT"


@pytest.fixture
def fault_of(monkeypatch, capsys):
    """Tries a peer's `build` in this process."""

    def in_this_process(command, **_):
        try:
            status = trials._main(*command[3:])
        except SystemExit as ending:
            status = ending.code
        return subprocess.CompletedProcess(command, status, capsys.readouterr().out)

    def fault_of(build, case):
        monkeypatch.setitem(trials.PEERS, "spy", Peer(build))
        return trials.fault_of(trials.Trial("spy", case, [1, 3]), "cpu")

    monkeypatch.setattr(subprocess, "run", in_this_process)
    return fault_of


def test_a_trial_reaches_its_process_whole(fault_of):
    seen, case = [], Case("small", "fp8-row", 4, 1, 128, 64, "relu2")
    assert fault_of(lambda case, _: lambda x, _: seen.append((case, len(x))) or x, case) is None
    assert seen == [(case, 1), (case, 3)]


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (SystemExit(1), "a trial run ended its process, with status 1"),
        (RuntimeError("CUDA error: no PTX\nSee…"), "a trial run faulted: CUDA error: no PTX"),
        (RuntimeError("CUDA error: out of memory"), None),
        (ValueError("the timing reports this"), None),
    ],
)
def test_a_trial_keeps_out_a_peer_that_would_harm_the_others(error, fault, fault_of):
    def build(case, weights):
        raise error

    assert fault_of(build, Case("small", "mxfp4", 4, 2, 64, 64)) == fault


def test_saved_results_give_the_means_and_the_exit_status(tmp_path):
    def cell(case, ours, peer):
        times = {OURS: ours, "fbgemm": peer, "vllm-triton": 2 * peer, "padding": 1.0}
        return Cell(case, 8, {name: Outcome("ok", us=us) for name, us in times.items()}, 1, 1, 1)

    results = results_of([cell("a", 10.0, 80.0), cell("b", 10.0, 5.0)])
    (path := tmp_path / "run.json").write_bytes(results.to_json())
    done = bench("--load", path, "--markdown", "--plot", tmp_path / "run.svg")
    assert done.exit_code == 0
    assert "| geometric mean | 2.00 |\n| worst case | 0.50 |" in done.stdout
    assert "cut off" in done.stdout
    assert "2.00×" in (tmp_path / "run.svg").read_text()

    results.cells[1].outcomes[OURS] = Outcome("wrong", "the output is not finite")
    path.write_bytes(results.to_json())
    done = bench("--load", path)
    assert done.exit_code == 1
    assert "metashuffle is WRONG: the output is not finite (b)" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("llama9", "no preset starts with 'llama9'"),
        ("scout --tp 2", "--tp goes with --config"),
        ("scout --precision bf16", "a preset names its own"),
        ("scout --shape 8,2,64,64", "exclude each other"),
        ("--shape 8,2,64", "E,K,D,F"),
        ("--shape 2,4,64,64", "more than E"),
        ("--shape 8,2,64,48 --precision fp8-block", "multiples of 32"),
        ("--shape 8,2,64,64 --precision int4", "unknown precision"),
        ("--shape 8,2,128,64 --precision int4-g128", "multiples of 128"),
        ("--shape 2000,2,64,64 --cpu", "number of experts"),
        ("--config absent.json", "cannot read absent.json"),
        ("--tokens 1,0", "positive integers"),
        ("--tokens 9999999 --cpu", "at most"),
        ("--skew nan", "--skew"),
        ("--peers flash --cpu", "unknown peer 'flash'"),
        ("--peers vllm-triton --cpu", "cannot run vllm-triton"),
        ("--suite meta --skew 0", "does not take --skew"),
        ("--suite other", "unknown suite"),
        ("--load run.json --tokens 1", "does not take --tokens"),
        ("--plot run.txt", "--plot must end in"),
        ("--out .", "cannot write"),
        ("--suite meta --batch-invariant", "does not take --batch-invariant"),
        ("--json --markdown", "does not take --markdown"),
        *([] if torch.cuda.is_available() else [("scout", "no CUDA GPU")]),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = bench(*arguments.split())
    assert done.exit_code == 2
    (line,) = done.stderr.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_only_right_results_are_timed_and_a_failure_loses_no_other():
    def refuse():
        raise timing.Skip("too large")

    builders = {
        "raises": lambda: [lambda: torch.ones(2) @ torch.ones(3)],
        "off": lambda: [lambda: torch.ones(1), lambda: torch.full((1,), 1.2)],
        "stale": lambda: [torch.ones(1).detach],
        "refuses": refuse,
        "right": lambda: [lambda: torch.ones(1)],
    }
    outcomes = timing.compare(builders, lambda _, output: abs(float(output) - 1), 0.1, CPU)
    assert [o.status for o in outcomes.values()] == ["failed", "wrong", "wrong", "skipped", "ok"]
    assert [name for name, outcome in outcomes.items() if outcome.us] == ["right"]


@pytest.mark.parametrize("skew", [0.0, 1.0])
def test_routings_follow_the_skew_and_have_no_ties(skew):
    (logits,) = Source(CPU).logits(1, 20000, 16, 8, skew)
    best = logits.topk(9).values
    assert (best[:, :-1] > best[:, 1:]).all()
    shares = logits.argmax(1).bincount().sort(descending=True).values / len(logits)
    zipf = torch.arange(1, 17) ** -skew
    torch.testing.assert_close(shares, zipf / zipf.sum(), atol=0.01, rtol=0)


def test_metas_measurements_at_a_small_size(tmp_path, monkeypatch):
    for copies in ("_COPIES", "_SHUFFLE_COPIES"):  # Triton's interpreter is slow.
        monkeypatch.setattr(meta_suite, copies, 1)
    suite = meta_suite.MetaBench(CPU, machine.measure_rates(CPU))
    scout = Case("small", "bf16", 4, 1, 128, 64)
    cells = [suite.gemm(2, 64, 32, "1 µs", 1.0), suite.layer(scout, "2 µs", 2.0, tokens=4)]
    cells.append(suite.shuffle(16, 8))
    results = results_of(cells, "meta")
    assert not results.our_failures()
    assert cells[-1].us("pytorch") > 0
    assert "| FP8 grouped GEMM, 16 × 2 rows | 32 |" in report.markdown(results)
    plot.draw(results, output.for_plot(tmp_path / "meta.svg"))
    assert "over PyTorch" in (tmp_path / "meta.svg").read_text()


def test_the_command_line_loads_without_torch():
    script = "import sys, metashuffle_plugin.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.gpu
def test_a_run_in_cuda_graphs(tmp_path):
    path = tmp_path / "run.json"
    options = ("--tokens", "1,256", "--peers", "padding,slicing", "--out", path)
    done = bench("--shape", "16,2,1024,512", *options)
    assert done.exit_code == 0, done.output
    for cell in Results.load(path).cells:
        assert {outcome.status for outcome in cell.outcomes.values()} == {"ok"}
        assert cell.us(OURS) < cell.us("slicing")
        assert cell.outcomes[OURS].peak_bytes >= cell.tokens * 1024 * 2
