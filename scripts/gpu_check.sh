#!/usr/bin/env bash
# On a GPU machine: run the tests, the fault cases under compute-sanitizer, and the benchmark.
# It installs nothing, and uses the python3 on PATH. Logs and figures go to results/.
#
#     scripts/gpu_check.sh [kernels] [vllm] [bench] [sanitizer]      # by default these four
#     scripts/gpu_check.sh sglang                                    # in SGLang's environment
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p results

kernels() {
    python3 -m pytest --numprocesses logical --maxprocesses 12 --dist loadgroup \
        --ignore kernels/tests/test_choices.py kernels/tests
    python3 -m pytest -s kernels/tests/test_choices.py  # It times kernels, so it runs alone.
}

# Without the caching allocator every tensor is an allocation of its own, whose bounds are checked.
# CUDA graphs need that allocator, so their tests are left out. The sanitizer can crash over
# pytest's workers, so this is one process. Racecheck is slow: it watches our kernels alone, and
# leaves out the largest and longest tests. Shuffling 60 experts, 3 a token, reaches the scan.
sanitizer() {
    local check=(compute-sanitizer --error-exitcode 1 --report-api-errors no)
    local tests=(python3 -m pytest kernels/tests/test_{faults,spread,ops}.py -k)
    local eager="not graph and not reloaded"
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${check[@]}" "${tests[@]}" "$eager"
    local release
    release=$(compute-sanitizer --version | sed -n 's/^Version \([0-9]*\).*/\1/p')
    if ((release < 2026)); then
        echo "compute-sanitizer $release reports false races; put CUDA 13.2's or later on PATH" >&2
        exit 2
    fi
    "${check[@]}" --tool racecheck --kernel-name 'regex=^(_[a-z_]+|gemv)_kernel' "${tests[@]}" \
        "$eager and not (int32 or every_run or traffic) and (not test_ops or 60-3)"
}

vllm() { python3 -m pytest -s integration_tests; }

sglang() { python3 -m pytest -s integration_tests/test_sglang_*.py; }

bench() { python3 -m metashuffle_plugin.cli bench --out results/layer.json; }

[ $# -gt 0 ] || set -- kernels vllm bench sanitizer
for step in "$@"; do
    case $step in
        kernels | sanitizer | vllm | sglang | bench) "$step" 2>&1 | tee "results/$step.log" ;;
        *) echo "unknown step '$step': choose kernels, sanitizer, vllm, sglang or bench" >&2; exit 2 ;;
    esac
done
