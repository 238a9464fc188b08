#!/usr/bin/env bash
# Install what the tests need into .venv, and run them. Arguments go to pytest.
# With a GPU this includes the GPU tests; without one they are skipped and listed.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/uv ] || { python3 -m venv .venv && .venv/bin/pip install --quiet uv; }
install() { .venv/bin/uv pip install --quiet --python .venv/bin/python "$@"; }
install --editable '.[vllm,bench,dev]'

# vLLM brings Triton 3.8. The kernels must also compile on the oldest release and on the newest.
METASHUFFLE_TEST_TRITONS=
for version in 3.6 3.9; do
    install --no-deps --target ".venv/triton-$version" "triton==$version.*"
    METASHUFFLE_TEST_TRITONS+=:$PWD/.venv/triton-$version
done
export METASHUFFLE_TEST_TRITONS OMP_NUM_THREADS=1

exec .venv/bin/python -m pytest --numprocesses logical --maxprocesses 8 --dist loadgroup "$@"
