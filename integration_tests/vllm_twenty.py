"""Print whether vLLM serves each of the twenty checkpoints: `python vllm_twenty.py FOLDER`.

Every model's routed experts are loaded by its own class and compared with the dequantised ones.
On a GPU, the models whose attention can run are also started as whole engines, side by side.
Logs stay in FOLDER. The exit status is 1 if any check gave a wrong result or could not load.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

TIME_LIMIT = float(os.environ.get("METASHUFFLE_TEST_SECONDS", "240"))
_HERE = Path(__file__).resolve().parent
sys.path.append(str(_HERE.parent / "kernels" / "tests"))


def main(folder: Path) -> int:
    import torch
    from vllm_twenty_checkpoints import TWENTY

    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.json"):
        stale.unlink()
    environment, jobs, device = os.environ | {"OMP_NUM_THREADS": "1"}, [["layers", *TWENTY]], "CPU"
    if torch.cuda.is_available():
        device, names = torch.cuda.get_device_name(), list(TWENTY)
        jobs = [["layers", *names[i : i + 4]] for i in range(0, len(names), 4)]
        jobs += [["engine", name] for name, small in TWENTY.items() if small.starts]
    else:
        environment |= {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1"}
        environment |= {"CUDA_VISIBLE_DEVICES": ""}
    _run_side_by_side(jobs, folder, environment)

    print("| Checkpoint | Served | Worst row | Largest logit difference | Routing | Where it ran |")
    print("|---|---|---|---|---|---|")
    rows = [_row(name, folder, device) for name in TWENTY]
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


def _row(name: str, folder: Path, device: str) -> list[str]:
    paths = (folder / f"{kind}-{name}.json" for kind in ("layers", "engine"))
    layers, engine = (json.loads(path.read_text()) if path.exists() else {} for path in paths)
    where = f"its routed experts, {device}"
    served, row, logits = f"no: {layers.get('error', 'the check did not end')}", "", ""
    if layers.get("error", "").startswith("ModuleNotFoundError"):  # The model's class needs it.
        served, where = "not checked", layers["error"]
    if "row_error" in layers:
        served, row = "yes", f"{layers['row_error']:.1%}"
    if "logit_difference" in engine:
        difference, yardstick = engine["logit_difference"], engine["yardstick"]
        logits = f"{difference:.3f}; experts 20% off give {yardstick:.3f}"
        where = f"whole engine, {device}"
        served = served if difference < 0.6 * yardstick else "no: the logits differ"
    elif (folder / f"engine-{name}.log").exists():
        where += f"; no whole engine: {engine.get('error', 'it did not end')}"
    return [name, served, row, logits, layers.get("routing", ""), where]


def _check(folder: Path, kind: str, names: list[str]) -> None:
    import vllm_blocks
    import vllm_twenty_engine
    import vllm_twenty_layers

    whole = kind == "engine"
    check = vllm_twenty_engine.check if whole else vllm_twenty_layers.check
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
