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
routing = ms.Routing(top_k=2, renormalize=True)
# The constructor compiles all that batches of up to `max_tokens` need.
layer = ms.MoELayer(weights, routing, max_tokens=TOKENS)
x, logits = random(TOKENS, HIDDEN), random(TOKENS, EXPERTS)
y = layer(x, logits)
print(f"provider {layer.provider} gave {list(y.shape)} on {y.device}")
