"""From the command line's presets, config file or shape to the cases to run."""

from pathlib import Path

from metashuffle_plugin.bench import cases, model_config
from metashuffle_plugin.bench.cases import BenchError, Case


def select(
    presets: list[str] | None,
    config: Path | None,
    tp: int | None,
    shape: str | None,
    precision: str | None,
) -> tuple[list[Case], list[str]]:
    """The cases, and notes on how they differ from what was asked for."""
    if sum(source is not None for source in (presets, config, shape)) > 1:
        raise BenchError("presets, --config and --shape exclude each other; give one of them")
    if tp is not None and config is None:
        raise BenchError("--tp goes with --config; presets and shapes are already per GPU")
    if config is not None:
        return _from_config(config, 1 if tp is None else tp, precision)
    if shape is not None:
        return [cases.from_shape(shape, "bf16" if precision is None else precision)], []
    if precision is not None:
        raise BenchError("--precision goes with --shape or --config; a preset names its own")
    return cases.presets(presets or [""]), []


def _from_config(path: Path, tp: int, precision: str | None) -> tuple[list[Case], list[str]]:
    model = model_config.read(path, tp)
    shape = (model.experts, model.top_k, model.hidden, model.width)
    case = Case(f"{model.model_type}-tp{tp}", precision or model.precision, *shape)
    differences = {
        "The model's shared expert is left out.": model.shared_expert,
        "A softmax top-K stands in for the model's grouped router.": model.grouped_router,
        "Dynamic activation scales stand in for the model's static ones.": model.static_activations,
        f"bfloat16 stands in for the model's {model.dtype}.": model.dtype != "bfloat16",
    }
    notes = ["{}: E={}, K={}, D={}, F={}.".format(case.label, *shape)]
    return [case], notes + [note for note, applies in differences.items() if applies]
