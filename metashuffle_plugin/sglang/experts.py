"""What SGLang calls in place of its own kernels: a thin shell around one `ms.MoELayer`."""

from collections.abc import Callable

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import BypassedTopKOutput
from sglang.srt.runtime_context import get_parallel

import metashuffle_kernels as ms
from metashuffle_kernels.limits import MAX_TOKENS
from metashuffle_plugin.sglang import translation


class Experts:
    """Serves one layer, from construction until `release`."""

    def __init__(self, layer: FusedMoE) -> None:
        self._owner = layer
        on_input = layer.moe_runner_config.apply_router_weight_on_input
        self._routing = ms.Routing(layer.top_k, weight_on_input=on_input)
        self._router_dtype = torch.int32
        self._prepared: ms.MoELayer | None = None
        self._prepared_for: translation.Tensors = ()

        # Above the runner, which SGLang skips on a CPU and at batch 1 under torch.compile.
        layer.quant_method.apply = self.apply
        # Models that find this function quantise the input ahead of the call, for Triton's kernel.
        self._runner = translation.quantization(layer).runner
        self._triton_function, self._runner.fused_func = self._runner.fused_func, None

    def release(self) -> None:
        """Give the layer back to SGLang's `triton` runner."""
        del self._owner.quant_method.apply
        self._runner.fused_func = self._triton_function

    def warm_up(self, rule: ms.Routing | None) -> None:
        """Compile for the loaded weights: to route by `rule`, or without one to be given ids."""
        if rule is not None:
            self._routing, self._router_dtype = rule, self._owner.params_dtype
        self._prepared = None
        self._layer()

    def apply(
        self, layer: FusedMoE, dispatch_output: StandardDispatchOutput
    ) -> StandardCombineInput:
        x, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        # Never in place: Llama 4's shared expert is reading `x` on another stream.
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = x.new_empty(x.shape)
        if len(x) == 0:
            return StandardCombineInput(out)

        factor = layer.moe_runner_config.routed_scaling_factor or 1.0
        run: Callable[..., torch.Tensor]
        if isinstance(routes, BypassedTopKOutput):
            run, inputs = self._layer(), [x, routes.raw_router_logits]
        else:  # The ids are local, with -1 for other ranks' experts and for padding.
            run, inputs = self._layer().experts, [x, routes.topk_ids, routes.topk_weights]
            if factor != 1.0 and not self._routing.weight_on_input:
                inputs[2], factor = routes.topk_weights * factor, 1.0

        if len(x) <= MAX_TOKENS:
            run(*inputs, out=out)
        else:  # Without chunked prefill, only the context length bounds a batch.
            for *part, out_part in zip(*(t.split(MAX_TOKENS) for t in (*inputs, out)), strict=True):
                run(*part, out=out_part)
        return StandardCombineInput(out if factor == 1.0 else out.mul_(factor))

    def _layer(self) -> ms.MoELayer:
        """The layer for the owner's present tensors, prepared anew if SGLang has swapped any."""
        tensors = translation.tensors(self._owner)
        if self._prepared is None or any(
            new is not old for new, old in zip(tensors, self._prepared_for, strict=True)
        ):
            self._prepared = ms.MoELayer(
                translation.expert_weights(self._owner),
                self._routing,
                dtype=self._owner.params_dtype,
                router_dtype=self._router_dtype,
                activation=translation.activation(self._owner),
            )
            self._prepared_for = tensors
        return self._prepared
