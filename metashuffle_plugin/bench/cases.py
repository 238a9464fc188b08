"""The layers that the benchmark runs: presets, a shape that the user gives, or a model's."""

import math
import re
from dataclasses import dataclass
from typing import Any

from metashuffle_plugin.bench.precisions import PRECISIONS, Precision, int4_name
from metashuffle_plugin.hosts.table import FP8
from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.models.config import ModelExperts
from metashuffle_plugin.models.ranks import check_sizes

_GPT_OSS = {"name": "silu", "limit": 7.0, "alpha": 1.702, "beta": 1.0}
# The arguments of `ms.Activation`. Their values are one model's, and do not affect the time.
ACTIVATIONS: dict[str, dict[str, Any]] = {
    **{name: {"name": name} for name in ("silu", "gelu", "gelu_tanh", "relu2")},
    "silu_clamped": {"name": "silu", "limit": 10.0},
    "swigluoai": _GPT_OSS,  # As in gpt-oss, whose experts also have biases.
    "swigluoai_uninterleave": _GPT_OSS,  # vLLM's name for it in other models.
    "swiglustep": {"name": "swiglustep", "limit": 7.0},
    "situ": {"name": "situ", "gate_cap": 4.0, "up_cap": 25.0},
}

# The digits on each side of a comma that could be a thousands separator.
_THOUSANDS = re.compile(r"\b(\d{1,3}),(?=(\d{3})\b)")


@dataclass(frozen=True)
class Case:
    """One rank's routed experts: E `experts`, K `top_k`, D `hidden` and F `width`.

    The experts are spread over `ep` ranks. This is the first: it routes every token, and computes
    the routes to its `local` experts, which have the lowest ids.
    """

    name: str
    precision: str
    experts: int
    top_k: int
    hidden: int
    width: int
    activation: str = "silu"
    ep: int = 1

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"unknown precision {self.precision!r}; use {', '.join(PRECISIONS)}")
        if self.activation not in ACTIVATIONS:
            raise InputError(
                f"the activation {self.activation!r} is none of {', '.join(ACTIVATIONS)}; "
                "time the layer's sizes with --shape"
            )
        if self.top_k > self.experts:
            raise InputError(f"K = {self.top_k} is more than E = {self.experts}; lower K")
        if math.gcd(self.hidden, self.width) % (step := self.stored.multiple):
            raise InputError(
                f"{self.precision} needs D and F in multiples of {step}, got {self.hidden} and "
                f"{self.width}; change the shape or the TP size"
            )

    @property
    def label(self) -> str:
        return f"{self.name} {self.precision}"

    @property
    def local(self) -> int:
        return -(-self.experts // self.ep)

    @property
    def stored(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def biased(self) -> bool:
        return self.activation == "swigluoai"

    @property
    def llama4(self) -> bool:
        """Top-1 follows Llama 4: a sigmoid scales the input. Otherwise a softmax scales outputs."""
        return self.top_k == 1

    @property
    def gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def up_rows(self) -> int:
        """The rows of an expert's first matrix."""
        return self.width * (1 + self.gated)

    @property
    def block(self) -> int:
        """The edge of a scale block. Engines refine it where tensor parallelism splits one."""
        return math.gcd(128, self.hidden, self.width)

    @property
    def expert_bytes(self) -> int:
        """With the biases, and the scales and zero points of 4-bit weights."""
        shapes = (self.up_rows, self.hidden), (self.hidden, self.width)
        biases = 2 * (self.up_rows + self.hidden) if self.biased else 0
        return sum(self.stored.matrix_bytes(*shape) for shape in shapes) + biases

    def flops(self, routes: int) -> int:
        return 2 * self.hidden * (self.up_rows + self.width) * routes


_DEFAULTS = (
    Case("glm-5.3-flash-tp4", "fp8-block", 288, 8, 4096, 512, "silu_clamped"),
    Case("qwen3.5-397b-tp8", "fp8-block", 512, 10, 4096, 128),
    Case("minimax-m2-tp4", "fp8-block", 256, 8, 3072, 384),
    Case("deepseek-v3-ep8", "fp8-block", 256, 8, 7168, 2048, ep=8),
    Case("qwen3.6-35b", "bf16", 256, 8, 2048, 512),
    Case("gemma-4-26b", "bf16", 128, 8, 2816, 704, "gelu_tanh"),
    Case("maverick-tp8", "fp8-row", 128, 1, 5120, 1024),
    Case("gpt-oss-120b", "mxfp4", 128, 4, 2880, 2880, "swigluoai"),
    Case("gpt-oss-120b", "mxfp4-a8", 128, 4, 2880, 2880, "swigluoai"),
    Case("deepseek-v4-flash-tp4", "mxfp4", 256, 6, 4096, 512, "silu_clamped"),
    Case("deepseek-v4-flash-tp4", "mxfp4-a8", 256, 6, 4096, 512, "silu_clamped"),
    Case("kimi-k2-tp8", "int4-g32", 384, 8, 7168, 256),
    Case("qwen3-30b-awq", "int4-g128-zp", 128, 8, 2048, 768),
    Case("qwen3-30b-gptq", "int4-g128", 128, 8, 2048, 768),
    Case("qwen3-235b-tp4", "nvfp4", 128, 8, 4096, 384),
)
_OTHERS = (
    Case("scout-tp8", "bf16", 16, 1, 5120, 1024),
    Case("scout-tp8", "fp8-row", 16, 1, 5120, 1024),
    Case("qwen3-30b", "bf16", 128, 8, 2048, 768),
    Case("qwen3-30b", "fp8-block", 128, 8, 2048, 768),
    Case("deepseek-v3-tp8", "fp8-block", 256, 8, 7168, 256),
    Case("mixtral-tp2", "bf16", 8, 2, 4096, 7168),
)
PRESETS = {f"{case.name}-{case.precision}": case for case in (*_DEFAULTS, *_OTHERS)}
DEFAULTS = [name for name, case in PRESETS.items() if case in _DEFAULTS]


def presets(names: list[str]) -> list[Case]:
    """A whole name stands for its preset, and a beginning for all that have it."""
    chosen = set()
    for given in names:
        found = [given] if given in PRESETS else [n for n in PRESETS if n.startswith(given)]
        if not found:
            raise InputError(f"no preset starts with {given!r}; use {', '.join(PRESETS)}")
        chosen.update(found)
    return [case for name, case in PRESETS.items() if name in chosen]


def from_shape(shape: str, precision: str, ep: int = 1) -> Case:
    sizes = _positive_integers("--shape", shape)
    if len(sizes) != 4:
        raise InputError(f"--shape takes E,K,D,F, such as 128,8,2048,768; got {shape!r}")
    experts, top_k, hidden, width = sizes
    check_sizes(1, ep)
    if experts % ep:
        raise InputError(f"EP {ep} does not divide the {experts} experts; change --ep")
    name = _on_ranks("E{}-K{}-D{}-F{}".format(*sizes), ep)
    return Case(name, precision, experts, top_k, hidden, width, ep=ep)


def stand_in(model: ModelExperts, precision: str | None = None) -> tuple[Case, list[str]]:
    """The case nearest to one rank's share of the model, and notes on how it differs."""
    ep = -(-model.experts // model.local_experts)
    name, precision = _on_ranks(model.model_type, ep), precision or _precision(model)
    shape = (model.experts, model.top_k, model.hidden, model.local_width)
    case = Case(name, precision, *shape, _activation(model), ep)
    scheme, router = model.quantization, "A top-1 sigmoid" if case.llama4 else "A softmax"
    differences = {
        "The model's shared expert is left out.": model.shared_expert,
        f"{router} stands in for the model's router.": model.custom_router,
        f"This rank holds {case.local} of the experts.": ep > 1,
        "Dynamic activation scales stand in for the model's static ones.": (
            case.stored.format == "fp8" and scheme and scheme.static_activations
        ),
        f"Scale blocks of {case.block} stand in for the model's.": (
            case.precision == "fp8-block" and scheme and scheme.block != (case.block, case.block)
        ),
        f"bfloat16 stands in for the model's {model.dtype}.": model.dtype != "bfloat16",
    }
    notes = ["{}: E={}, K={}, D={}, F={}.".format(case.label, *shape)]
    return case, notes + [note for note, applies in differences.items() if applies]


def _on_ranks(name: str, ep: int) -> str:
    return f"{name}-ep{ep}" if ep > 1 else name


def _activation(model: ModelExperts) -> str:
    if model.activation == "swigluoai" and model.model_type != "gpt_oss":
        return "swigluoai_uninterleave"
    return model.activation


def _precision(model: ModelExperts) -> str:
    if (stored := model.quantization) is None:
        return "bf16"
    scheme, group, name = stored.scheme, stored.block[1] if stored.block else 0, None
    if scheme == FP8:
        return "fp8-block" if stored.block else "fp8-row" if stored.per_channel else "fp8-tensor"
    if scheme.weights == "float4":  # The layer has 16-bit activations, whatever the model names.
        name = {("e8m0", 32): "mxfp4", ("e4m3", 16): "nvfp4"}.get((scheme.scales, group))
    if scheme.weights == "int4" and not scheme.activations and (group or stored.per_channel):
        name = int4_name(group, not scheme.symmetric, scheme.act_order)
    if name is None or name not in PRECISIONS:
        weights = stored.description + (f" in groups of {group}" if group else "")
        raise InputError(f"its weights are {weights}; pass --precision to time others")
    return name


def token_counts(text: str) -> tuple[list[int], list[str]]:
    """The counts in order, and a note if they could also be one count with a comma in it."""
    counts = sorted(set(_positive_integers("--tokens", text)))
    for head, tail in _THOUSANDS.findall(text):
        if int(head + tail).bit_count() == 1:  # Such as 16,384.
            raise InputError(
                f"--tokens has {head},{tail}; write {head}{tail} for one count, "
                f"or '{head}, {tail}' for two"
            )
    ambiguous = re.fullmatch(r"\d{1,3},\d{3}", text)
    return counts, [f"--tokens {text} was read as two counts."] if ambiguous else []


def _positive_integers(option: str, text: str) -> list[int]:
    for head, tail in _THOUSANDS.findall(text):
        if tail.startswith("0"):
            raise InputError(f"commas separate the numbers of {option}; write {head}{tail}")
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"\d{1,9}", part) and int(part) > 0 for part in parts):
        raise InputError(
            f"{option} takes positive integers of up to 9 digits with commas between, got {text!r}"
        )
    return [int(part) for part in parts]
