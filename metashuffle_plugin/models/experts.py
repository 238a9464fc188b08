"""A model's routed experts, as its config describes them."""

from dataclasses import dataclass

from metashuffle_plugin.models.quantization import Quantization


@dataclass(frozen=True)
class ModelExperts:
    """One kind of layer. `experts` counts all ranks, and the `local_` sizes the fullest one."""

    model_type: str
    experts: int
    top_k: int
    hidden: int
    width: int
    local_experts: int
    local_width: int
    dtype: str
    quantization: Quantization | None
    activation: str
    custom_router: bool
    shared_expert: bool
    heads: int = 0  # Of its attention, which TP splits too. 0 if the config does not say.
    unknown: tuple[str, ...] = ()  # What else the config says, that we cannot read.
