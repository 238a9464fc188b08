#!/usr/bin/env bash
# On a GPU machine: check the kernels, both engines and a trained model, and run the benchmark.
#
#     scripts/gpu_check.sh              # every step but the long ones
#     scripts/gpu_check.sh STEP...      # the steps whose names begin so, or `all`
#
#     kernels-small, kernels-large            the kernels' tests, on each Triton
#     sanitizer-memcheck, sanitizer-racecheck every kernel under compute-sanitizer
#     model-vllm, model-sglang                a trained model, beside the engine's own backend
#     speculation-vllm, speculation-sglang    n-gram and multi-token drafts
#     vllm, sglang                            Llama 4 and Qwen3 servers on random weights
#     twenty-vllm, twenty-sglang              twenty checkpoints, beside their dequantised experts
#     formats-vllm                            4-bit servers: reloads, sleep and perplexity
#     lora-vllm, lora-sglang                  adapters on the experts, beside merged weights
#     overlap-vllm, overlap-sglang            all-to-all and overlap, over a stand-in for the wire
#     deepep-vllm                             DeepEP itself, given two GPUs and the library
#     bench                                   the layer beside its peers
#     bench-lora, bench-batched               LoRA and the batched layout, beside vLLM's kernels
#     bench-host, bench-meta                  an eager call's host time; Meta's published cases
#     long-{tuning,memcheck,vllm,sglang}      all the other GPU tests, one step after another
#
# It installs nothing. Most steps run side by side, which needs about 16 cores, 100 GB of memory
# and an 80 GB card; on less, name a few at a time. A step that fails stops no other, and makes
# the exit status 1. Logs and figures go to results/.
#
#     METASHUFFLE_VLLM_PYTHON     the Python that has vLLM; by default python3, as for the kernels
#     METASHUFFLE_SGLANG_PYTHON   the one that has SGLang; by default .venv-sglang's, or python3
#     METASHUFFLE_TEST_TRITONS    folders with other Triton releases, separated like PYTHONPATH
#     METASHUFFLE_MODEL           the trained model's folder; by default Granite MoE from the hub.
#                                 formats-vllm takes only Granite
#     METASHUFFLE_BENCH_OPTIONS   arguments for `metashuffle bench`
set -uo pipefail
cd "$(dirname "$0")/.." || exit

STEPS=(kernels-{small,large} sanitizer-{memcheck,racecheck} {model,speculation}-{vllm,sglang}
    vllm sglang twenty-{vllm,sglang} {formats,deepep}-vllm {lora,overlap}-{vllm,sglang}
    bench bench-{lora,batched,host,meta} long-{tuning,memcheck,vllm,sglang})
SKIPPED=77
# Tests with tensors of many gigabytes, and those that only compile, which need no GPU.
LARGE="past_int32 or past_32_bits"
COMPILING="compilation or compile_for_hopper"

has() { "$1" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$2'))"; }

# in_engine ENGINE ARGUMENTS...: run pytest in that engine's environment.
in_engine() {
    local python=$vllm_python
    [ "$1" = vllm ] || python=$sglang_python
    [ -n "$python" ] || { echo "no SGLang found; set METASHUFFLE_SGLANG_PYTHON"; return $SKIPPED; }
    has "$python" "$1" || { echo "$python has no $1; set METASHUFFLE_${1^^}_PYTHON"; return 1; }
    "$python" -m pytest -s --tb short "${@:2}"
}

over_deepep() {
    has "$vllm_python" deep_ep &&
        "$vllm_python" -c 'import sys, torch; sys.exit(torch.cuda.device_count() < 2)' ||
        { echo "it needs two GPUs and the package deep_ep"; return $SKIPPED; }
    in_engine vllm integration_tests/test_vllm_serve_deepep.py
}

# on_triton FOLDER ARGUMENTS...: run the kernels' tests, with the folder's Triton if one is given.
on_triton() (
    [ -z "$1" ] || [ -d "$1/triton" ] || { echo "$1 holds no Triton"; return 1; }
    [ -z "$1" ] || export PYTHONPATH=$1${PYTHONPATH:+:$PYTHONPATH}
    python3 -c 'import torch, triton; print("torch", torch.__version__, "Triton", triton.__version__)'
    nice python3 -m pytest --tb short --durations 10 kernels/tests "${@:2}"
)

chosen() { [[ " ${steps[*]} " == *" ${1%%@*} "* ]]; }

# step NAME COMMAND...: if it was chosen, run it into results/NAME.log and add to the summary.
step() {
    chosen "$1" || return 0
    local started=$SECONDS verdict=FAILED
    "${@:2}" > "results/$1.log" 2>&1
    case $? in 0) verdict=passed ;; "$SKIPPED") verdict=skipped ;; esac
    printf '%-8s%-30s%5d s  %s\n' $verdict "$1" $((SECONDS - started)) \
        "$(tail -n 1 "results/$1.log" | tr -d = | cut -c -120)" | tee -a results/summary.txt
}

# The shell would make a background job deaf to Ctrl-C.
beside() { (trap - INT; "$@") & }

# The servers and the large tests take turns with the card's memory.
memory_hogs() {
    for engine in vllm sglang; do
        beside step model-$engine in_engine $engine integration_tests/test_serve_model.py -k $engine
    done
    wait
    for engine in vllm sglang; do
        beside step speculation-$engine in_engine $engine \
            integration_tests/test_serve_speculation.py -k $engine
    done
    beside step vllm in_engine vllm integration_tests/test_vllm_serve.py -k "llama4-fp8 or qwen3-fp8"
    beside step sglang in_engine sglang integration_tests/test_sglang_serve.py \
        -k "(llama4-bf16 or qwen3-fp8) and not we_are_ahead"
    wait
    for triton in "${tritons[@]}"; do
        beside step "kernels-large${triton:+@${triton##*/}}" on_triton "$triton" -n 2 -k "$LARGE"
    done
    wait
}

steps=()
for wanted in "$@"; do
    before=${#steps[@]}
    for name in "${STEPS[@]}"; do
        [[ $wanted == all || $name == "$wanted"* ]] && steps+=("$name")
    done
    ((${#steps[@]} > before)) || { echo "unknown step '$wanted': choose of ${STEPS[*]}" >&2; exit 2; }
done
(($#)) || steps=("${STEPS[@]/long-*/}")

python3 -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
    { echo "python3 must have a torch that sees a CUDA GPU" >&2; exit 2; }
vllm_python=${METASHUFFLE_VLLM_PYTHON:-python3}
sglang_python=${METASHUFFLE_SGLANG_PYTHON:-}
for python in .venv-sglang/bin/python python3; do
    [ -z "$sglang_python" ] && has $python sglang 2> /dev/null && sglang_python=$python
done
IFS=: read -ra others <<< "${METASHUFFLE_TEST_TRITONS:-}"
tritons=("")
for folder in "${others[@]}"; do [ -z "$folder" ] || tritons+=("${folder%/}"); done
read -ra bench_options <<< "${METASHUFFLE_BENCH_OPTIONS:-}"
workers=$(($(nproc) * 3 / 4 / ${#tritons[@]}))
export OMP_NUM_THREADS=1 METASHUFFLE_SERVE_RESULTS=$PWD/results/servers
mkdir -p results && : > results/summary.txt || exit 2

beside memory_hogs
for triton in "${tritons[@]}"; do  # FBGEMM's kernels are made for the Triton of their torch.
    beside step "kernels-small${triton:+@${triton##*/}}" on_triton "$triton" \
        -n $((workers < 1 ? 1 : workers > 12 ? 12 : workers)) --dist loadgroup \
        -k "not ($LARGE or $COMPILING or test_choices${triton:+ or fbgemm or namesake})"
done
for tool in memcheck racecheck; do
    beside step sanitizer-$tool python3 integration_tests/sanitize.py $tool
done
wait

# Each of these starts many engines at once, within a time limit.
step twenty-vllm "$vllm_python" integration_tests/vllm_twenty.py results/twenty-vllm
step twenty-sglang in_engine sglang integration_tests/test_sglang_twenty.py
step formats-vllm in_engine vllm integration_tests/test_vllm_serve_formats.py
for engine in vllm sglang; do
    step lora-$engine in_engine $engine integration_tests/test_${engine}_serve_lora.py
done
step overlap-vllm in_engine vllm integration_tests/test_vllm_serve_overlap.py -k "not soak"
step overlap-sglang in_engine sglang integration_tests/test_sglang_{all_to_all,serve_overlap}.py
step deepep-vllm over_deepep
step bench "$vllm_python" -m metashuffle_plugin.cli bench --out results/layer.json "${bench_options[@]}"
for what in lora batched; do
    step bench-$what in_engine vllm integration_tests/test_vllm_${what}_speed.py
done
step bench-host python3 -m pytest -s kernels/tests/test_host_time.py
step bench-meta python3 -m metashuffle_plugin.cli bench --suite meta --out results/meta.json
step long-tuning python3 -m pytest -s kernels/tests/test_choices.py
step long-memcheck python3 integration_tests/sanitize.py memcheck --all
step long-vllm in_engine vllm integration_tests \
    -k "soak or not (test_serve_model or test_serve_speculation or test_vllm_serve_formats \
        or deepep or serve_lora or serve_overlap or lora_speed or batched_speed)"
step long-sglang in_engine sglang integration_tests/test_sglang_*.py \
    -k "not (test_sglang_twenty or serve_lora or serve_overlap)"

printf '\nAfter %d s, with logs in results/:\n' $SECONDS
sort -k 2 results/summary.txt
grep -q ^passed results/summary.txt && ! grep -q ^FAILED results/summary.txt
