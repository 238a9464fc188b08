"""A layer's MoE block under SGLang's two-batch overlap: its own schedule, executor and operations.

Attention and the norms around it are left out, so that the block's input and output can be seen.
"""

from types import SimpleNamespace

import torch
from sglang.srt.batch_overlap.operations import execute_overlapped_operations
from sglang.srt.batch_overlap.operations_strategy import OperationsStrategy
from sglang.srt.layers.dp_attention import DpPaddingMode
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

PADDING = 3  # Rows past a micro-batch's tokens. SGLang's router marks them.
# Whose turn it is. Each sends and receives its rows, runs the experts, and sends and receives the
# results. In prefill the other is on the wire all that time; in decode it is in attention.
_PREFILL, _DECODE = [0, 1, 0, 0, 1, 1, 0, 1], [0, 0, 0, 0, 1, 1, 1, 1]


def run(layer: torch.nn.Module, halves: list[torch.Tensor], mode: ForwardMode) -> torch.Tensor:
    """The block's output for both micro-batches, one after the other."""
    layer.op_comm_prepare_attn = _enter
    layer.self_attn.op_prepare = layer.self_attn.op_core = layer.op_comm_prepare_mlp = _skip
    layer.op_comm_postprocess_layer = _leave
    strategy = OperationsStrategy.init_new_tbo([layer], mode)
    steps = _watch(layer.mlp.experts.dispatcher)
    with forward_context(ForwardContext(attn_backend=None)):
        outputs = execute_overlapped_operations(
            [_micro_batch(x, index, mode) for index, x in enumerate(halves)],
            [strategy.operations] * 2,
            [0, strategy.tbo_delta_stages],
        )
    assert [index for _, index in steps] == (_DECODE if mode.is_decode() else _PREFILL), steps
    return torch.cat(
        [out["hidden_states"][: len(x)] for out, x in zip(outputs, halves, strict=True)]
    )


def _micro_batch(x: torch.Tensor, index: int, mode: ForwardMode) -> dict:
    rows = torch.nn.functional.pad(x, (0, 0, 0, PADDING if len(x) else 0))
    real = torch.tensor(len(x), dtype=torch.int32, device=x.device)
    batch = SimpleNamespace(
        forward_mode=mode,
        moe_num_token_non_padded=lambda: real,
        tbo_parent_token_range=(0, len(x)),
        tbo_parent_dp_offset=None,
        tbo_padded_len=len(rows),
        global_dp_buffer_len=None,
        global_num_tokens_cpu=None,
        dp_padding_mode=DpPaddingMode.SUM_LEN,
    )
    return {"hidden_states": rows, "forward_batch": batch, "tbo_subbatch_index": index}


def _watch(dispatcher) -> list[tuple[str, int]]:
    """The steps that the pair of dispatchers takes, each with its micro-batch."""
    steps, execute = [], dispatcher._execute

    def record(name, tbo_subbatch_index, **arguments):
        steps.append((name, tbo_subbatch_index))
        return execute(name, tbo_subbatch_index, **arguments)

    dispatcher._execute = record
    return steps


def _enter(state, hidden_states, **batch) -> None:
    state.update(batch | {"hidden_states_mlp_input": hidden_states})


def _skip(state) -> None:
    pass


def _leave(state) -> dict:
    return {"hidden_states": state.pop("hidden_states_mlp_output")}
