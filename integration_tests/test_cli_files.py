"""The files that the command line reads and writes, and the text that it takes from them."""

import contextlib
import json
import os
import resource
import shutil
import stat
import subprocess
import sys
from html import unescape
from pathlib import Path

import pytest
from cli_configs import GRANITE, QWEN3, quantized, write
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from metashuffle_plugin.bench.operands import Source
from metashuffle_plugin.cli import app

# Results as version 0.1.0 saved them, and its Markdown of each.
SAVED = Path(__file__).with_name("saved_results")
SMALL_RUN = ("bench", "--cpu", "--shape", "2,1,64,64", "--tokens", "1", "--peers", "metashuffle")
# Each name, and how it must be shown.
NAMES = [
    *((name, name) for name in (r"a|b\| <b>x</b> [l](u)", "1. *a* _b_ `c` ~~d~~ &lt;")),
    *((name, name) for name in (r":smile: [/red] $\x$", "- www.example.com @name")),
    ("a\x1b[2J\nb\u202e\ud800", r"a\x1b[2J\nb\u202e\ud800"),
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def refusal(*arguments):
    """The one line with which the command ends."""
    done = run(*arguments)
    assert done.exit_code == 2, done.output
    (line,) = done.stderr.splitlines()
    return line


def edited(place, value, suite="layer"):
    """Saved results with a value at a place such as "cells/0/tokens". `...` removes it."""
    results = inner = json.loads((SAVED / f"{suite}.json").read_text())
    *way, last = (int(key) if key.isdigit() else key for key in place.split("/"))
    for key in way:
        inner = inner[key]
    if value is ...:
        del inner[last]
    else:
        inner[last] = value
    Path("edited.json").write_text(json.dumps(results))
    return "edited.json"


def named(name, suite):
    """Saved results in which the card, the command and a case, note and peer have this name."""
    results = json.loads((SAVED / f"{suite}.json").read_text())
    results |= {"card": name, "command": name, "notes": [name]}
    results["cells"][0]["case"] = name
    for cell in results["cells"]:
        cell["outcomes"][name] = {"status": "failed", "reason": name}
    Path("named.json").write_text(json.dumps(results))
    return "named.json"


@pytest.mark.parametrize("suite", ["layer", "meta"])
def test_results_of_the_first_release_open_whole(suite):
    path = SAVED / f"{suite}.json"
    assert run("bench", "--load", path, "--json").stdout == path.read_text()
    assert run("bench", "--load", path, "--markdown").stdout == path.with_suffix(".md").read_text()


def test_sorted_keys_and_a_terminal_without_unicode():
    results = json.loads((SAVED / "layer.json").read_text())
    Path("sorted.json").write_text(json.dumps(results, sort_keys=True))
    done = CliRunner(charset="ascii").invoke(app, ["bench", "--load", "sorted.json"])
    assert done.exit_code == 0
    assert done.stdout.startswith("CPU, not a GPU: 0.0482 TB/s read, 0.0723 TFLOP/s in BF16.")
    assert r"Time in \xb5s" in done.stdout


def test_outputs_follow_links_and_keep_modes():
    shutil.copy(SAVED / "layer.json", "kept.json")
    Path("kept.png").touch()
    Path("run.json.part").write_text("mine")
    for suffix in (".json", ".png"):
        Path(f"kept{suffix}").chmod(0o600)
        Path(f"run{suffix}").symlink_to(f"kept{suffix}")
    assert run(*SMALL_RUN, "--out", "run.json").exit_code == 0
    assert "E2-K1-D64-F64" in Path("kept.json").read_text()
    assert Path("kept.png").read_bytes().startswith(b"\x89PNG")
    for suffix in (".json", ".png"):
        assert Path(f"run{suffix}").is_symlink()
        assert stat.S_IMODE(os.stat(f"kept{suffix}").st_mode) == 0o600
    assert Path("run.json.part").read_text() == "mine"
    assert len(os.listdir()) == 5


@pytest.mark.parametrize(("option", "name"), [("--out", "config.json"), ("--plot", "logo.svg")])
def test_other_files_are_not_replaced(option, name):
    Path(name).write_text(json.dumps(GRANITE))
    assert "holds something other than" in refusal(*SMALL_RUN, option, name)
    assert json.loads(Path(name).read_text()) == GRANITE

    os.mkfifo(pipe := f"pipe-{name}")
    with open(pipe, "rb+", buffering=0):  # With a reader, so that a write would not block.
        assert "not a regular file" in refusal(*SMALL_RUN, option, pipe)
    assert Path(pipe).is_fifo()


@pytest.mark.parametrize("out", ["photo.json", "run.png"])
def test_the_default_plot_gives_way(out):
    Path("photo.png").write_text("mine")
    done = run(*SMALL_RUN, "--out", out)
    assert done.exit_code == 0
    assert "No plot will be drawn" in done.stderr
    assert Path("photo.png").read_text() == "mine"
    assert json.loads(Path(out).read_text())["finished"]


def test_a_plot_of_the_first_release_is_drawn_again_beside_its_results():
    from matplotlib.figure import Figure

    Figure().savefig("old.png")
    assert run("bench", "--load", SAVED / "layer.json", "--plot", "old.png").exit_code == 2
    Path("old.json").write_bytes((SAVED / "layer.json").read_bytes())
    assert run("bench", "--load", "old.json", "--plot", "old.png").exit_code == 0


@pytest.mark.parametrize("plot", ["run.png", "run.svg", "run.pdf"])
def test_our_own_plot_is_drawn_again(plot):
    drawn = set()
    for suite in ("layer", "meta"):
        assert run("bench", "--load", SAVED / f"{suite}.json", "--plot", plot).exit_code == 0
        drawn.add(Path(plot).read_bytes())
    assert len(drawn) == 2


@pytest.mark.parametrize(
    ("limit", "name"), [(1000, "bench-layer.json"), (10_000, "bench-layer.png")]
)
def test_a_write_that_fails_leaves_the_earlier_file_and_no_draft(limit, name, monkeypatch):
    assert run(*SMALL_RUN).exit_code == 0
    earlier, limits = Path(name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        done = run(*SMALL_RUN)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert done.exit_code == 2
    assert done.stderr.splitlines()[-1].startswith(f"error: cannot write {name}: File too large")
    assert Path(name).read_bytes() == earlier
    assert sorted(os.listdir()) == ["bench-layer.json", "bench-layer.png"]


def test_standard_output_on_a_full_disk():
    command = [sys.executable, "-m", "metashuffle_plugin.cli", "bench", "--load"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*command, SAVED / "layer.json"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert "No space left" in line


@pytest.mark.parametrize(("name", "shown"), NAMES, ids=range(len(NAMES)))
def test_names_in_results_stay_text(name, shown):
    terminal = run("bench", "--load", named(name, "layer"), "--plot", "layer.svg").stdout
    assert terminal.count(shown) == 8  # The card, a header, 2 rows and 4 times in the notes.
    assert f"<!-- {shown} -->" in unescape(Path("layer.svg").read_text())

    markdown = run("bench", "--load", named(name, "layer"), "--markdown").stdout
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    lines = [block.children for block in blocks if block.type == "inline"]
    texts = ["".join(span.content for span in line) for line in lines]
    assert sum(text.count(shown) for text in texts) == 9  # The command too.
    # GitHub makes emoji, mentions, links and formulas of all text that is not code.
    prose = "".join(span.content for line in lines for span in line if span.type != "code_inline")
    assert not any(mark in prose for mark in (":smile:", "@", "www.", "$"))

    run("bench", "--load", named(name, "meta"), "--plot", "meta.svg")
    assert f"<!-- {shown} -->" in unescape(Path("meta.svg").read_text())


@pytest.mark.parametrize(("name", "shown"), NAMES[2::2], ids=["markup", "controls"])
def test_a_models_name_stays_text(name, shown, tmp_path):
    write(tmp_path, GRANITE | {"model_type": name, "hidden_size": 64})
    done = run("bench", "--cpu", "--config", ".", "--tp", 8, *SMALL_RUN[4:])
    assert f"{shown} bf16, T=1" in done.stderr
    assert shown in run("check", ".").stdout
    write(tmp_path, {"model_type": name})
    assert f"this {shown} is dense" in run("check", ".").stdout


@pytest.mark.parametrize(
    ("suite", "place", "value", "cause"),
    [
        *(
            ("layer", "cells/0/outcomes/metashuffle/us", us, ".us`")
            for us in ("12.5", -1, 0, float("nan"), float("inf"))
        ),
        ("layer", "cells/0/outcomes/metashuffle/us", None, "status disagree"),
        ("layer", "cells/0/outcomes/padding/status", "wrong", "status disagree"),
        ("layer", "cells/0/outcomes/padding/status", "fine", "'fine'"),
        ("layer", "cells/1/outcomes/padding", ..., "T=8 lacks padding"),
        ("meta", "cells/1/outcomes/fbgemm", ..., "lacks fbgemm"),
        ("meta", "cells/0/outcomes/metashuffle", ..., "lacks metashuffle"),
        ("layer", "cells/1/tokens", 1, "twice"),
        ("layer", "cells/0/flops", 10**30, "flops"),
        ("layer", "cells/0/floor", 1.0, "unknown field `floor`"),
        ("layer", "cells", [], "no cells"),
        ("layer", "cases/0/provider", 3, "provider"),
        ("layer", "rates/other", 1.0, "'other'"),
        ("layer", "notes", "text", "notes"),
        ("layer", "suite", "other", "suite"),
    ],
)
def test_damaged_results_get_the_place(suite, place, value, cause):
    assert cause in refusal("bench", "--load", edited(place, value, suite))


def test_ratios_stay_under_their_token_counts_when_a_cell_is_missing():
    done = run("bench", "--load", edited("cells/1/case", "other"), "--markdown")
    assert "\n| other | - | " in done.stdout


@pytest.mark.parametrize("command", [("bench", "--load"), ("bench", "--config"), ("check",)])
def test_files_that_are_too_deep_or_too_large(command):
    Path("a.json").write_text("[" * 100_000)
    assert "not valid JSON" in refusal(*command, "a.json")
    os.truncate("a.json", 3 * 2**30)
    assert "over 64 MiB" in refusal(*command, "a.json")


@contextlib.contextmanager
def without_roots_rights():
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("command", [("check",), ("bench", "--config"), ("bench", "--load")])
@pytest.mark.parametrize("path", ["model", "model/config.json"])
def test_a_folder_without_read_permission(command, path):
    refusal(*command, "absent.json")  # Imports what is needed, while that is allowed.
    Path("model").mkdir(mode=0)
    with without_roots_rights():
        line = refusal(*command, Path(path).absolute())
    Path("model").rmdir()
    assert "Permission denied" in line or "not readable" in line


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"hidden_size": 10**400}, "hidden_size must be"),
        (quantized("fp8", weight_block_size=[-128, 128]), "two integers"),
        (quantized("fp8", weight_block_size=[0, 0]), "two integers"),
    ],
)
def test_sizes_that_no_model_has(fields, cause, tmp_path):
    assert cause in refusal("check", write(tmp_path, QWEN3 | fields))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench --tokens 1,024", "write 1024"),
        ("bench --tokens 1,8,16,384", "write 16384"),
        ("bench --shape 8,2,4,096", "write 4096"),
        ("bench --tokens " + "9" * 5000, "positive integers"),
        ("bench --cpu --shape 1024,1,1048576,1048576 --out new/run.json", "GiB"),
        ("bench --cpu --shape 1,1,8388608,16 --tokens 131072", "GiB"),
        ("bench --out run.png --plot run.png", "both the results and the plot"),
        ("bench --tp many", "'--tp'"),
        ("bench --speed", "--speed"),
        ("--speed", "--speed"),
        ("measure", "'measure'"),
        ("check", "Missing argument"),
        ("check ~no-such-user/config.json", "cannot read"),
        ("check " + "a" * 5000, "too long"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_arguments_get_one_line_and_leave_nothing(arguments, cause):
    assert cause in refusal(*arguments.split())
    assert not os.listdir()


@pytest.mark.parametrize(("tokens", "counts"), [("8, 192", [8, 192]), ("1,128", [1, 128])])
def test_two_counts_that_look_like_one(tokens, counts):
    results = json.loads(run(*SMALL_RUN, "--tokens", tokens, "--json").stdout)
    assert [cell["tokens"] for cell in results["cells"]] == counts
    assert any("two counts" in note for note in results["notes"]) == (" " not in tokens)


def test_memory_that_runs_out_in_mid_run(monkeypatch):
    allocate = Source.normal
    monkeypatch.setattr(Source, "logits", lambda source, *_: allocate(source, 2**50))
    assert "ran out of memory" in refusal(*SMALL_RUN)
