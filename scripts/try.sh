#!/usr/bin/env bash
# Install MetaShuffle and Transformers into .venv, and generate text with Granite (a 2.7 GB
# download) through our layer. Needs no GPU. Arguments go to examples/generate.py.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/uv ] || { python3 -m venv .venv && .venv/bin/pip install --quiet uv; }
.venv/bin/uv pip install --quiet --python .venv/bin/python --editable '.[transformers]'
exec .venv/bin/python examples/generate.py "$@"
