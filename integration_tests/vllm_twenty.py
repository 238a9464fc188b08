"""Print whether vLLM serves each of the twenty checkpoints: `python vllm_twenty.py FOLDER`.

Every model's routed experts are loaded by its own class and compared with the dequantised ones.
On a GPU, the models whose attention can run are also started as whole engines, side by side, with
our experts and, in 16 and 8 bits, with vLLM's Triton experts. Logits are compared with those that
dequantised experts give; in brackets is the difference that experts 20% off make.
Logs stay in FOLDER. The exit status is 1 if any check gave a wrong result or could not load.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

TIME_LIMIT = float(os.environ.get("METASHUFFLE_TEST_SECONDS", "240"))
_HERE = Path(__file__).resolve().parent
_HEADINGS = ("Checkpoint", "Served", "Routing", "Worst row", "Logits: MoE blocks", "Whole engine")
_HEADINGS += ("The same with Triton experts",)
sys.path.append(str(_HERE.parent / "kernels" / "tests"))


def main(folder: Path) -> int:
    import torch
    from quantized_checkpoints import PACKINGS
    from vllm_twenty_checkpoints import TWENTY

    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.json"):
        stale.unlink()
    environment, jobs, device = os.environ | {"OMP_NUM_THREADS": "1"}, [["layers", *TWENTY]], "CPU"
    if torch.cuda.is_available():
        device, names = torch.cuda.get_device_name(), list(TWENTY)
        jobs = [["layers", *names[i : i + 4]] for i in range(0, len(names), 4)]
        whole = {name: small for name, small in TWENTY.items() if small.starts}
        jobs += [["metashuffle", name] for name in whole]
        jobs += [["triton", name] for name in whole if whole[name].precision not in PACKINGS]
    else:
        environment |= {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1"}
        environment |= {"CUDA_VISIBLE_DEVICES": ""}
    _run_side_by_side(jobs, folder, environment)

    print(f"On {device}:\n\n|", " | ".join(_HEADINGS), "|\n|" + "---|" * len(_HEADINGS))
    rows = [_row(name, folder) for name in TWENTY]
    for row in rows:
        print("|", " | ".join(row), "|")
    return int(any(row[1].startswith("no:") for row in rows))


def _run_side_by_side(jobs: list[list[str]], folder: Path, environment: dict[str, str]) -> None:
    processes, deadline = [], time.monotonic() + TIME_LIMIT
    for job in jobs:
        with open(folder / f"{job[0]}-{job[1]}.log", "w") as log:
            command = [sys.executable, __file__, str(folder), *job]
            processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
        process.kill()


def _row(name: str, folder: Path) -> list[str]:
    from twenty_logits import agree

    def result(kind: str) -> dict:
        if (path := folder / f"{kind}-{name}.json").exists():
            return json.loads(path.read_text())
        began = kind == "layers" or path.with_suffix(".log").exists()
        return {"error": "the check did not end"} if began else {}

    def cell(found: dict) -> str:
        if "yardstick" not in found:
            return found.get("error", "")
        return f"{found['logit_difference']:.3f} ({found['yardstick']:.3f})"

    layers, ours, theirs = map(result, ("layers", "metashuffle", "triton"))
    if error := layers.get("error") or ours.get("error"):
        needs_a_library = error.startswith("ModuleNotFoundError")
        verdict = f"{'not checked' if needs_a_library else 'no'}: {error}"
        return [name, verdict, "", "", *map(cell, (layers, ours, theirs))]
    right = all(agree(name, found) for found in (layers, ours) if found)
    figures = f"{layers['row_error']:.1%}", *map(cell, (layers, ours, theirs))
    return [name, "yes" if right else "no: the logits differ", layers["routing"], *figures]


def _check(folder: Path, kind: str, names: list[str]) -> None:
    import vllm_blocks
    import vllm_twenty_engine
    import vllm_twenty_layers

    whole, check = kind != "layers", vllm_twenty_layers.check
    if whole:
        check = functools.partial(vllm_twenty_engine.check, backend=kind)
    with contextlib.nullcontext() if whole else vllm_blocks.single_rank():
        for name in names:
            try:
                result = check(name, folder / f"{kind}-{name}")
            except Exception as error:
                traceback.print_exc()
                result = {"error": " ".join(repr(error).replace("|", "/").split())[:120]}
            (folder / f"{kind}-{name}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if len(sys.argv) == 2:
        sys.exit(main(Path(sys.argv[1])))
    _check(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
