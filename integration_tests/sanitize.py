"""Run kernel tests under compute-sanitizer, and fail unless they reach every kernel of ours.

    python integration_tests/sanitize.py memcheck|racecheck [--all] [--list]

The tools are slow, so they watch our kernels alone, on a choice of tests that is dealt to several
processes. Those are not pytest's workers, over which the sanitizer can crash.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton
from our_kernels import OUR_KERNELS

ROOT = Path(__file__).resolve().parents[1]
PROCESSES = 4
FILES = ["faults", "spread", "ops", "regrouping", "parallel_steps", "row_ops", "4bit", "batched"]
FILES += ["scales", "lora", "paths"]

# Patterns of test ids. With 1, 12 and 600 copies, a batch takes each of the three GEMMs.
RACECHECK = [
    r"test_dropped_routes.*-(bf16|fp8-block)\]",
    r"test_the_weight_on_the_input.*-(bf16|fp8-channel)\]",
    r"test_widths_that_tiles.*\[400-704-(bf16|fp8-block)\]",  # The ring of buffers goes round.
    r"test_each_scale_meets_its_weights\[fp8-block32-(1|256)\]",
    r"test_the_order_of_loads.*\[((spans|tall-halved|halved-panels)-fp8-block|a-ring-of-three-bf16)\]",
    r"test_both_ways_agree\[bf16-3-1500-208\]",
    # The largest batch needs the scan, and 256 experts are counted on the tensor cores.
    r"test_index_shuffling\[(60-3|256-8)-dtype0\]",
    r"test_grouped_gemm\[kernels-144-272-(too many|\[3,)",
    r"test_there_and_back\[kernels-[234]-",
    r"test_parallel_steps.py",
    r"test_blocks_that_take_a_span.*\[(16-mxfp4|128-int4)",
    r"test_fp8_activations\[int4-32z|test_few_tokens_with_dropped_routes\[6",
    r"test_widths_that_no_tile_divides\[352-96-(mxfp4|nvfp4)\]",
    r"test_batched.py::test_(fp8_rows\[(fp8-block|mxfp4)-2-triton|forced_tiles.*16)",
    r"test_paired_loads_change_no_bit\[128",
    r"test_each_token.*\[(bf16-(few_tokens|grouped|pipelined)|mxfp4-(few_tokens|packed))\]",
    r"test_row_ops.py::test_(silu_mul|gather|quantize_fp8_row)\[kernels-(37|8200)-",
    r"test_row_ops.py::test_scatter_add.*kernels.*(None|full).*-(37|5120)-",
]
MEMCHECK = [
    *RACECHECK,
    r"test_garbage_in_padding.*-(bf16|fp8-block)\]",
    r"test_(ids_that_name_no|sizes_that_sum_past|a_negative_size|unused_rows(?!.*torch))",
    r"test_lora.py::test_(weights_on_the_input|strips_hold|(factors_may|unused_factors).*triton)",
    r"test_counts_out_of_range.*triton",
    r"test_widths_that_tiles.*\[200-72-",
    r"test_(wrong_counts|no_rows|there_and_back).*kernels",
    r"test_\w*(outside|valid_rows|ragged)\w*\[kernels",
    r"test_scatter_add_padded.*kernels.*-37-",
]
# Memcheck needs torch's caching allocator off, which CUDA graphs cannot do without.
NEVER = r"graph|reloaded|compile|namesake"

TOOLS = {
    "memcheck": (MEMCHECK, (), {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
    "racecheck": (RACECHECK, ("--racecheck-num-workers", "2"), {}),
}


def chosen_tests(patterns: list[str]) -> list[str]:
    files = [f"kernels/tests/test_{name}.py" for name in FILES]
    command = [sys.executable, "-m", "pytest", "--collect-only", "--verbosity=-1", *files]
    listing = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        sys.exit(listing.stdout + listing.stderr)
    tests = re.findall(r"^kernels/\S+::.*", listing.stdout, re.MULTILINE)
    if stale := [p for p in patterns if not any(re.search(p, test) for test in tests)]:
        sys.exit(f"no test matches {stale}; update the patterns in {Path(__file__).name}")
    return [t for t in tests if re.search("|".join(patterns), t) and not re.search(NEVER, t)]


def check_release() -> None:
    """Before 2026.1, racecheck loses track of Hopper's warpgroups."""
    version = subprocess.check_output(["compute-sanitizer", "--version"], text=True)
    if (year := int(re.search(r"Version (\d+)", version)[1])) < 2026:
        sys.exit(
            f"compute-sanitizer {year} reports false races; put CUDA 13.2's or a later one on "
            "PATH, such as that of the PyPI package nvidia-cuda-sanitizer-api"
        )


def watch(tool: str, tests: list[str]) -> tuple[bool, set[str]]:
    """Run one process under the tool. Returns whether all was well, and the kernels it launched."""
    _, options, variables = TOOLS[tool]
    with tempfile.NamedTemporaryFile("r") as record:
        command = ["compute-sanitizer", "--tool", tool, *options, "--error-exitcode", "1"]
        command += ["--report-api-errors", "no", "--max-connections", "64"]
        command += ["--kernel-name", f"regex=^({'|'.join(sorted(OUR_KERNELS))})"]
        command += [sys.executable, __file__, "--record", record.name, *tests]
        status = subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode
        return status == 0, set(record.read().split())


def run_and_record(record: str, *tests: str) -> int:
    launched = set()
    triton.knobs.runtime.launch_enter_hook.add(lambda launch: launched.add(launch.get()["name"]))
    status = pytest.main(["-v", "--durations", "5", "-p", "no:cacheprovider", *tests])
    Path(record).write_text("\n".join(launched))
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("--all", action="store_true", help="every eager test of the same files")
    parser.add_argument("--list", action="store_true", help="only name the tests; needs no GPU")
    arguments = parser.parse_args()
    tests = chosen_tests(["::"] if arguments.all else TOOLS[arguments.tool][0])
    if arguments.list:
        print(*tests, sep="\n")
        return 0
    if arguments.tool == "racecheck":
        check_release()

    shares = [tests[first::PROCESSES] for first in range(PROCESSES)]
    with ThreadPoolExecutor(PROCESSES) as pool:
        results = list(pool.map(lambda share: watch(arguments.tool, share), shares))
    failed = sum(not clean for clean, _ in results)
    missed = OUR_KERNELS.difference(*(launched for _, launched in results))
    print(
        f"{len(tests)} tests in {PROCESSES} processes, of which {failed} failed; "
        f"{len(OUR_KERNELS - missed)} kernels reached, and missed: {sorted(missed) or 'none'}"
    )
    return int(bool(failed or missed))


if __name__ == "__main__":
    sys.exit(run_and_record(*sys.argv[2:]) if sys.argv[1:2] == ["--record"] else main())
