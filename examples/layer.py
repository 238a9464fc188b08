"""Run one mixture-of-experts layer on random weights, on the GPU if there is one."""

import torch

import metashuffle_kernels as ms

EXPERTS, HIDDEN, WIDTH, TOKENS = 16, 512, 256, 32

device = "cuda" if torch.cuda.is_available() else "cpu"


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


weights = ms.ExpertWeights(
    w13=random(EXPERTS, 2 * WIDTH, HIDDEN) / HIDDEN**0.5,  # the gate's rows, then the up rows
    w2=random(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5,
)
# The constructor compiles all that batches of up to `max_tokens` need.
layer = ms.MoELayer(weights, ms.Routing(top_k=2, renormalize=True), max_tokens=TOKENS)
y = layer(random(TOKENS, HIDDEN), router_logits=random(TOKENS, EXPERTS))
print(f"provider {layer.provider} gave {list(y.shape)} on {y.device}")
