"""What a MoE block of one of our checkpoints should give, in float32 on the CPU."""

import torch
from checkpoints import DEEPSEEK_SCALING, Model, expert_weights

# The largest error of a row, relative to its length. The reference is not quantised at all.
ROW_TOLERANCE = {"bf16": 0.02, "fp8": 0.13}
# The largest error in the overall size of the output, which rounding noise hardly touches.
GAIN_TOLERANCE = 0.02


def assert_block_matches(model: Model, x, routes, output, *, fp8: bool = False) -> None:
    """Compare the first layer's output with its experts, on `routes`: weights and ids, [T, K]."""
    weights, ids = routes
    x, output = x.float().cpu(), output.float().cpu()
    if model.has_shared_expert:
        output = output - swiglu(x, expert_weights(model, 0, shared=True), torch.zeros(len(x)))
    expected = routed_output(
        x, expert_weights(model, 0), weights, ids, on_input=model.family == "llama4"
    )
    if model.routes_like_deepseek:
        expected *= DEEPSEEK_SCALING
    assert_rows_match(output, expected, fp8=fp8 or model.precision != "bf16")


def swiglu(x, matrices, ids, limit=float("inf")):
    """Each row of `x` through the expert that `ids` names."""
    gate, up, down = (matrix.float().cpu()[ids.long()] for matrix in matrices)
    gate, up = (torch.einsum("tfd,td->tf", matrix, x) for matrix in (gate, up))
    activation = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    return torch.einsum("tdf,tf->td", down, activation)


def routed_output(x, matrices, weights, ids, *, on_input=False, limit=float("inf")):
    slots = zip(weights.T[:, :, None], ids.T, strict=True)
    if on_input:
        return sum(swiglu(weight * x, matrices, chosen, limit) for weight, chosen in slots)
    return sum(weight * swiglu(x, matrices, chosen, limit) for weight, chosen in slots)


def assert_rows_match(output: torch.Tensor, expected: torch.Tensor, *, fp8: bool = False) -> None:
    output = output.float().cpu()
    errors = (output - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < ROW_TOLERANCE["fp8" if fp8 else "bf16"], f"row errors {errors}"
    if len(output) >= 16:  # Fewer rows do not average the noise away.
        gain = (output * expected).sum() / expected.square().sum()
        assert abs(gain - 1) < GAIN_TOLERANCE, f"the output is {gain:.3f} times the expected one"
