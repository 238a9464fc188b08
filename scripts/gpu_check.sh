#!/usr/bin/env bash
# On a GPU machine: run the tests, the fault cases under compute-sanitizer, and the benchmark.
# It installs nothing, and uses the python3 on PATH. Logs and figures go to results/.
#
#     scripts/gpu_check.sh [kernels] [sanitizer] [engines] [bench]      # by default all four
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p results

kernels() { python3 -m pytest --numprocesses logical --maxprocesses 12 kernels/tests; }

# Without the caching allocator every tensor is an allocation of its own, whose bounds are checked.
# CUDA graphs need that allocator, so their tests are left out.
sanitizer() {
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
        python3 -m pytest kernels/tests/test_faults.py -k "not graph and not reloaded"
}

engines() { python3 -m pytest -s -m gpu integration_tests; }

bench() { python3 -m metashuffle_plugin.cli bench; }

[ $# -gt 0 ] || set -- kernels sanitizer engines bench
for step in "$@"; do
    case $step in
        kernels | sanitizer | engines | bench) "$step" 2>&1 | tee "results/$step.log" ;;
        *) echo "unknown step '$step': choose from kernels, sanitizer, engines and bench" >&2; exit 2 ;;
    esac
done
