"""The layer on FBGEMM GenAI's MetaShuffling kernels: the fallback where ours cannot run.

Those kernels are compiled and tuned for the length of the route list. So a batch goes through in
pieces, each list is padded to a power of two, and warm-up runs every such length. The kernels skip
the padding.
"""

import torch
from torch.nn.functional import one_hot, pad

from metashuffle_kernels import reference, tuning
from metashuffle_kernels.limits import FP8
from metashuffle_kernels.options import SWIGLU, Routing
from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.paths.sorting import list_routes
from metashuffle_kernels.problem import Call, Problem
from metashuffle_kernels.providers import fbgemm_wheel
from metashuffle_kernels.providers.base import Provider
from metashuffle_kernels.sizes import ceil_pow2
from metashuffle_kernels.stages import launch
from metashuffle_kernels.stages.operands import dense
from metashuffle_kernels.stages.route.shuffle import as_listing
from metashuffle_kernels.tuning.target import capability

_MIN_ROUTES, _MAX_ROUTES = 16, 16384  # of one list
_SHUFFLED_EXPERTS = (16, 32, 128)  # that FBGEMM's own index shuffling takes
_LLAMA4 = Routing(1, "sigmoid", weight_on_input=True)


class FbgemmProvider(Provider):
    name = "fbgemm"
    summary = "FBGEMM GenAI's kernels"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._piece = min(problem.spec.max_tokens, _MAX_ROUTES // problem.top_k)

    @classmethod
    def refusal(cls, problem: Problem) -> str | None:
        multiple = 128 if problem.operand_dtype == FP8 else 1024
        needs = {
            "BF16 or FP8 weights": problem.format.NATIVE,
            "bfloat16 activations": problem.spec.dtype == torch.bfloat16,
            "FP8 scales per channel or per tensor": not problem.format.scale_block[1],
            "dynamic activation scales": not (problem.static_input or problem.static_intermediate),
            "SwiGLU without a limit, alpha or beta": problem.spec.activation == SWIGLU,
            "experts without biases": not problem.biased,
            "a layer without adapters": not problem.adapter_slots,
            "batch invariance to be off": not problem.spec.batch_invariant,
            f"a hidden size that 1024 divides, not {problem.hidden}": problem.hidden % 1024 == 0,
            f"a width that {multiple} divides, not {problem.width}": problem.width % multiple == 0,
        }
        if unmet := [need for need, met in needs.items() if not met]:
            return f"its kernels need {' and '.join(unmet)}; use provider 'triton'"
        if (refusal := fbgemm_wheel.refusal()) is not None:
            return refusal
        if capability(problem.device) < (9, 0) or torch.version.hip:
            return "it needs an NVIDIA GPU of compute capability 9.0; use provider 'triton'"
        return None

    def _build(self, example: Call) -> None:
        weights, fp8 = example.parameters.weights, self.problem.operand_dtype == FP8
        if not (weights.w13.is_contiguous() and weights.w2.is_contiguous()):
            raise ValueError("FBGEMM's kernels need contiguous w13 and w2; use provider 'triton'")
        self._moe = fbgemm_wheel.kernels()
        with torch.cuda.device_of(weights.w2), fbgemm_wheel.brief_autotuning(fp8):
            for tokens in dict.fromkeys(min(size, self._piece) for size in tuning.BUCKETS):
                call = _in_turn(example, tokens, self.problem.global_experts)
                for padding in (None, call.out.new_zeros(tokens, dtype=torch.bool)):
                    self._run_piece(call._replace(batch=call.batch._replace(padding_mask=padding)))

    def _run(self, call: Call) -> None:
        with torch.cuda.device_of(call.out):
            for first in range(0, len(call.out), self._piece):
                self._run_piece(call.rows(slice(first, first + self._piece)))

    def _run_piece(self, call: Call) -> None:
        spec, moe, batch, x = self.problem.spec, self._moe, call.batch, dense(call.batch.x)
        weights = call.parameters.weights
        if batch.x_scale is not None:
            x = reference.dequantize(x, batch.x_scale, batch.x_group).to(spec.dtype)
        counts, tokens, scores = self._sorted_routes(call)
        sizes, listed = counts[:-2], counts[-1:]
        length = max(ceil_pow2(len(tokens)), _MIN_ROUTES)
        tokens, scores = (pad(t, (0, length - len(t))) for t in (tokens, scores))

        # The gather looks up scores[token, expert]. A route's position stands in for its expert.
        on_input = spec.routing.weight_on_input
        factors = (scores if on_input else torch.ones_like(scores)).expand(len(x), length)
        gather = (x, tokens, torch.arange(length, device=x.device, dtype=torch.int32), factors)
        valid = {"valid_token_count": listed}
        options = {"use_fast_accum": not spec.precise, "_use_warp_specialization": False}
        scatter = {"_output_tensor": call.out, "_scatter_add_indices": tokens, **options}
        w13, w2 = weights.w13.flatten(0, 1), weights.w2.flatten(0, 1)
        if weights.w13_scale is None or weights.w2_scale is None:
            rows = moe.gather_scale_dense_tokens(*gather, **valid)
            h = moe.silu_mul(*moe.grouped_gemm(rows, w13, sizes, **options).chunk(2, 1), **valid)
            call.out.zero_()  # only now, since it may be x
            moe.grouped_gemm(h if on_input else h.mul_(scores[:, None]), w2, sizes, **scatter)
        else:
            gemm = moe.grouped_gemm_fp8_rowwise
            rows, scale = moe.gather_scale_quant_dense_tokens(*gather, **valid)
            both = gemm(rows, w13, sizes, scale, _by_row(weights.w13_scale, w13), **options)
            h, scale = moe.silu_mul_quant(*both.chunk(2, 1), **valid)
            call.out.zero_()
            scale = scale if on_input else scale * scores
            gemm(h, w2, sizes, scale, _by_row(weights.w2_scale, w2), **scatter)

    def _sorted_routes(self, call: Call) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The counts in FBGEMM's layout, [E + 2], and the routes' tokens and weights, [T·K]."""
        problem, batch, parameters = self.problem, call.batch, call.parameters
        covered = problem.spec.routing == _LLAMA4 and problem.experts in _SHUFFLED_EXPERTS
        extras = (parameters.expert_map, parameters.correction_bias, batch.padding_mask)
        if batch.logits is None or not covered or any(t is not None for t in extras):
            return _sorted_by_us(problem, call)
        logits = batch.logits.float().masked_fill(batch.logits.isnan(), -torch.inf)
        counts, experts, tokens = self._moe.index_shuffling(logits.contiguous())
        return counts, tokens, logits[tokens, experts].sigmoid()


def _sorted_by_us(problem: Problem, call: Call) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    scratch, routes = Scratch(call.out.device), len(call.out) * problem.top_k
    counts, experts, tokens = map(scratch.take, (problem.experts + 2, routes, routes))
    weights = torch.empty_like(tokens, dtype=torch.float32)
    launch.run(list_routes(problem, call, as_listing(counts, experts, tokens, weights)))
    return counts, tokens, weights


def _by_row(scale: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Scales per tensor or per channel, as one for each row of `matrix`, [E·channels, inner]."""
    experts = len(scale)
    return scale.reshape(experts, -1).expand(experts, len(matrix) // experts).contiguous().flatten()


def _in_turn(example: Call, tokens: int, experts: int) -> Call:
    """A call of the example's kind whose tokens take the experts in turn, to tune on."""
    turn = torch.arange(tokens, device=example.out.device) % experts
    batch = (call := example.rows(turn * 0)).batch
    if batch.logits is not None:
        batch.logits.copy_(one_hot(turn, experts))
    elif batch.ids is not None:
        batch.ids.add_(turn[:, None])
    return call
