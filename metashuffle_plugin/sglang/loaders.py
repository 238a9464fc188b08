"""How one of SGLang's quantisation methods holds a layer's experts. It imports without SGLang."""

from collections.abc import Callable
from typing import Any, NamedTuple

from metashuffle_plugin.layouts import Layout


class Part(NamedTuple):
    """A parameter of each projection, by its name after `w13_` or `w2_`."""

    name: str
    layout: Layout | None = None  # If it is not ours.


class Loader(NamedTuple):
    """One way in which SGLang loads a format.

    Attributes:
        methods: exact class names, since a model's subclass may add steps that we would skip.
        parts: by the suffix of their fields in `ms.ExpertWeights`, as the loader leaves them.
            None if SGLang finishes the weights for its `triton` runner, whose layout is ours.
        when: whether an instance of those classes holds this format.
        group: how many weights of a row share a scale there; 0 if a shard may end anywhere.
        adjust: changes the method, or the arguments of its `create_weights`, before that runs.
        runner: the runner under which SGLang itself serves these weights on Hopper.
    """

    methods: str
    parts: dict[str, Part] | None = None
    when: Callable[[Any], Any] = lambda method: True
    group: Callable[[Any], int] = lambda method: 0
    adjust: Callable[[Any, dict[str, Any]], None] = lambda method, arguments: None
    runner: str = "auto"

    def fits(self, method: Any) -> bool:
        return type(method).__name__ in self.methods.split() and bool(self.when(method))


def method(layer: Any) -> Any:
    """SGLang's object that lays out the layer's weights."""
    return layer.scheme or layer.weight_load_method or layer.quant_method


def block_shape(layer: Any) -> tuple[int, int] | None:
    """Of the scales of FP8 weights that SGLang finishes."""
    block = getattr(method(layer), "weight_block_size", None)
    return None if block is None or layer.weight_load_method else (block[0], block[1])


def is_interleaved(layer: Any) -> bool:
    """Whether gate and up rows take turns. SGLang heeds that option only in gpt-oss's SwiGLU."""
    config = layer.moe_runner_config
    swiglu_oai = config.activation == "silu" and config.gemm1_alpha is not None
    return bool(swiglu_oai and config.gate_up_interleaved)
