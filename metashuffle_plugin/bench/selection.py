"""From the command line's presets, model or shape to the cases to run."""

from pathlib import Path

from metashuffle_plugin.bench import cases, model_config
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.model_config import ModelExperts
from metashuffle_plugin.input_error import InputError


def select(
    presets: list[str] | None,
    config: Path | None,
    tp: int | None,
    shape: str | None,
    precision: str | None,
) -> tuple[list[Case], list[str]]:
    """The cases, and notes on how they differ from what was asked for."""
    if sum(source is not None for source in (presets, config, shape)) > 1:
        raise InputError("presets, --config and --shape exclude each other; give one of them")
    if tp is not None and config is None:
        raise InputError("--tp goes with --config; presets and shapes are already per GPU")
    if config is not None:
        case, notes = stand_in(model_config.read(config, 1 if tp is None else tp), precision)
        return [case], notes
    if shape is not None:
        return [cases.from_shape(shape, "bf16" if precision is None else precision)], []
    if precision is not None:
        raise InputError("--precision goes with --shape or --config; a preset names its own")
    return cases.presets(presets or [""]), []


def stand_in(model: ModelExperts, precision: str | None = None) -> tuple[Case, list[str]]:
    """The case nearest to one rank's share of the model, and notes on how it differs."""
    top_k = -(-model.top_k * model.local_experts // model.experts)
    shape = (model.local_experts, top_k, model.hidden, model.local_width)
    case = Case(model.model_type, precision or _precision(model), *shape, model.activation)
    scheme, router = model.quantization, "A top-1 sigmoid" if case.llama4 else "A softmax"
    differences = {
        "The model's shared expert is left out.": model.shared_expert,
        f"{router} stands in for the model's router.": model.custom_router,
        f"Each token has {top_k} of its {model.top_k} routes on this rank.": (
            model.local_experts < model.experts
        ),
        "Dynamic activation scales stand in for the model's static ones.": (
            scheme and scheme.static_activations
        ),
        f"Scale blocks of {case.block} stand in for the model's.": (
            case.precision == "fp8-block" and scheme and scheme.block != (case.block, case.block)
        ),
        f"bfloat16 stands in for the model's {model.dtype}.": model.dtype != "bfloat16",
    }
    notes = ["{}: E={}, K={}, D={}, F={}.".format(case.label, *shape)]
    return case, notes + [note for note, applies in differences.items() if applies]


def _precision(model: ModelExperts) -> str:
    if (scheme := model.quantization) is None:
        return "bf16"
    if not scheme.dtype.startswith("float8"):
        raise InputError(f"its weights are {scheme.description}; pass --precision to time others")
    return "fp8-block" if scheme.block else "fp8-row" if scheme.per_channel else "fp8-tensor"
