"""The figures that serve_bench.py takes, and their table."""

import statistics
from math import inf
from typing import Any

OURS, THEIRS = "metashuffle", "triton"
PREFILL_TOKENS = 8192
CONCURRENCY = 128

# Each figure's heading, and whether more is better.
FIGURES = {
    "tpot_ms": ("ms per output token at batch 1", False),
    "decode_gpu_ms": ("ms of that with the GPU busy", False),
    "ttft_ms": (f"ms to first token at {PREFILL_TOKENS:,} tokens", False),
    "prefill_gpu_ms": ("ms of that with the GPU busy", False),
    "tokens_per_s": (f"output tokens/s at {CONCURRENCY} requests", True),
}


def summary(rows: list[dict[str, Any]]) -> str:
    """A Markdown table of ours / theirs, with each model's geometric mean over precisions."""
    by_key = {(row["model"], row["layers"], row["backend"]): row for row in rows}
    headings = [
        f"{text} ({'higher' if up else 'lower'} is better)" for text, up in FIGURES.values()
    ]
    others = list(dict.fromkeys(key[2] for key in by_key if key[2] != OURS)) or [THEIRS]
    title = "ours / Triton backend" if others == [THEIRS] else "ours / theirs"
    lines = [[title, *headings], ["---"] + ["---:"] * len(FIGURES)]
    ratios: dict[str, dict[str, list[float]]] = {}
    for name, layers in dict.fromkeys(key[:2] for key in by_key):
        for other in [each for each in others if (name, layers, each) in by_key] or others[:1]:
            ours, theirs = (by_key.get((name, layers, backend), {}) for backend in (OURS, other))
            setting = f"{layers} layers" + ("" if others == [THEIRS] else f", against {other}")
            group = ratios.setdefault(f"{name.rpartition('-')[0] or name}, {setting}", {})
            lines.append([f"{name}, {setting}"])
            for figure in FIGURES:
                if figure not in ours or figure not in theirs:
                    lines[-1].append("-")
                    continue
                group.setdefault(figure, []).append(ratio := ours[figure] / theirs[figure])
                lines[-1].append(f"{ours[figure]:,.2f} / {theirs[figure]:,.2f} = {ratio:.3f}")
    for name, group in ratios.items():
        means = {f: f"{statistics.geometric_mean(v):.3f} of {len(v)}" for f, v in group.items()}
        lines.append([f"{name}: geometric mean", *(means.get(f, "-") for f in FIGURES)])
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    shared = {row["expert_sets"] for row in rows if row.get("expert_sets", inf) < row["layers"]}
    notes = [f"The layers share {sets} sets of expert weights." for sets in sorted(shared)]
    starts = [
        f"- {row['model']}, {row['backend']}: {row['start_s']} s, then {row['restart_s']} s"
        for row in rows
        if "restart_s" in row
    ]
    notes += ["Start-up, cold and with warm caches:", "\n".join(starts)] if starts else []
    spreads = [_spread(row) for row in rows if "turns" in row]
    notes += ["The range over the rounds:", "\n".join(spreads)] if spreads else []
    return "\n\n".join([table, *notes])


def _spread(row: dict[str, Any]) -> str:
    series = {FIGURES[name][0]: [turn[name] for turn in row["turns"]] for name in row["turns"][0]}
    ranges = [f"{min(each):,.2f} to {max(each):,.2f} {text}" for text, each in series.items()]
    return f"- {row['model']}, {row['backend']}: {'; '.join(ranges)}"
