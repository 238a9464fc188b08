"""The layer as one opaque operator, which is what torch.compile records.

Launch choices depend on T. Inside an operator they are made at run time, so one compiled graph
serves every T.
"""

from collections.abc import Sequence
from typing import Any

import torch

from metashuffle_kernels.inference import without_backward
from metashuffle_kernels.limits import MAX_TOKENS
from metashuffle_kernels.options import Activation, Routing
from metashuffle_kernels.weights import ExpertWeights

Tensors = Sequence[torch.Tensor | None]


def call(
    x: torch.Tensor,
    router: Tensors,
    weights: ExpertWeights,
    routing: Routing,
    activation: Activation,
    *,
    dtype: torch.dtype,
    expert_map: torch.Tensor | None,
    shared_expert: ExpertWeights | None,
    provider: str | None,
    x_scale: torch.Tensor | None = None,
    padding_mask: torch.Tensor | None = None,
    correction_bias: torch.Tensor | None = None,
    precise: bool = False,
    batch_invariant: bool = False,
    max_tokens: int = MAX_TOKENS,
) -> torch.Tensor:
    """Flatten a call into the operator's arguments. `router` is (logits, ids, their weights)."""
    with torch.no_grad():
        out = _moe(
            x,
            dtype,
            [*router, x_scale, padding_mask, expert_map, correction_bias],
            *_flatten(weights),
            *_flatten(shared_expert),
            routing.top_k,
            routing.scoring,
            routing.renormalize,
            routing.weight_on_input,
            routing.groups,
            routing.top_groups,
            routing.scaling_factor,
            activation.name,
            activation.limit,
            precise,
            batch_invariant,
            max_tokens,
            provider,
        )
    tensors = [*_flatten(weights)[0], *_flatten(shared_expert)[0]]
    return without_backward(out, [x, *router, correction_bias, *tensors])


def _flatten(w: ExpertWeights | None) -> tuple[Tensors, Sequence[int] | None]:
    if w is None:
        return [None], None
    tensors = [w.w13, w.w2, w.w13_scale, w.w2_scale, w.input_scale, w.intermediate_scale]
    return [*tensors, w.w13_bias, w.w2_bias], w.block_shape


def _rebuild(tensors: Any, block: Sequence[int] | None) -> ExpertWeights:
    return ExpertWeights(
        *tensors[:4],
        block_shape=(block[0], block[1]) if block else None,
        input_scale=tensors[4],
        intermediate_scale=tensors[5],
        gated=tensors[0].shape[1] != tensors[1].shape[2],
        w13_bias=tensors[6],
        w2_bias=tensors[7],
    )


@torch.library.custom_op("metashuffle::moe", mutates_args=())
def _moe(
    x: torch.Tensor,
    dtype: torch.dtype,
    inputs: Sequence[torch.Tensor | None],
    routed: Sequence[torch.Tensor | None],
    routed_block: Sequence[int] | None,
    shared: Sequence[torch.Tensor | None],
    shared_block: Sequence[int] | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    weight_on_input: bool,
    groups: int,
    top_groups: int,
    scaling_factor: float,
    activation: str,
    limit: float | None,
    precise: bool,
    batch_invariant: bool,
    max_tokens: int,
    provider: str | None,
) -> torch.Tensor:
    from metashuffle_kernels.layer import MoELayer  # which imports this module

    logits, ids, id_weights, x_scale, padding_mask, expert_map, correction_bias = inputs
    router = [tensor for tensor in (logits, ids, id_weights) if tensor is not None]
    layer = MoELayer(
        _rebuild(routed, routed_block),
        Routing(
            top_k,
            scoring,
            renormalize,
            weight_on_input,
            groups=groups,
            top_groups=top_groups,
            scaling_factor=scaling_factor,
        ),
        dtype=dtype,
        router_dtype=router[0].dtype,
        activation=Activation(activation, limit),
        expert_map=expert_map,
        correction_bias=correction_bias,
        shared_expert=None if shared[0] is None else _rebuild(shared, shared_block),
        precise=precise,
        batch_invariant=batch_invariant,
        max_tokens=max_tokens,
        provider=provider,
    )
    run: Any = layer.experts if logits is None else layer
    return run(x, *router, x_scale=x_scale, padding_mask=padding_mask)


@_moe.register_fake
def _(x: torch.Tensor, dtype: torch.dtype, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=dtype)
