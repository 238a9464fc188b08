#!/usr/bin/env bash
# Install what the tests need, and run them: SGLang's in .venv-sglang, and all others in .venv.
# With a GPU this includes the GPU tests; without one they are skipped and listed.
#
#     scripts/test.sh [pytest options]              # both suites
#     scripts/test.sh main [pytest arguments]       # all but SGLang's tests
#     scripts/test.sh sglang [pytest options]
set -euo pipefail
cd "$(dirname "$0")/.."
export OMP_NUM_THREADS=1
# The tests import the engines in many processes, which is slow without bytecode.
unset PYTHONDONTWRITEBYTECODE

[ -x .venv/bin/uv ] || { python3 -m venv .venv && .venv/bin/pip install --quiet uv; }
install() { .venv/bin/uv pip install --quiet --python "$1/bin/python" "${@:2}"; }
parallel=(--numprocesses logical --maxprocesses 8 --dist loadgroup --no-loadscope-reorder)

main() {
    install .venv --editable '.[vllm,bench,dev]'

    # vLLM brings Triton 3.8. The kernels must also compile on the oldest release and on the newest.
    local tritons=
    for version in 3.6 3.9; do
        install .venv --no-deps --target ".venv/triton-$version" "triton==$version.*"
        tritons+=:$PWD/.venv/triton-$version
    done
    METASHUFFLE_TEST_TRITONS=$tritons .venv/bin/python -m pytest "${parallel[@]}" "$@"
}

sglang() {
    [ -d .venv-sglang ] || .venv/bin/uv venv --quiet --python .venv/bin/python .venv-sglang
    install .venv-sglang --editable . --requirements integration_tests/sglang-requirements.txt
    if .venv-sglang/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
        install .venv-sglang sglang==1.0.1
        parallel=()  # One server at a time.
    else
        install .venv-sglang --no-deps sglang==1.0.1
    fi
    .venv-sglang/bin/python -m pytest "${parallel[@]}" integration_tests/test_sglang_*.py "$@"
}

case ${1:-} in
    main | sglang) "$@" ;;
    "" | -*) main "$@"; sglang "$@" ;;
    *) main "$@" ;;  # A test file or folder.
esac
