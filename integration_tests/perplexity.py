"""Granite's perplexity on paragraphs.txt, with stock experts, with ours, and with ours in FP8.

    python integration_tests/perplexity.py

prints the table of docs/performance.md. It runs on the GPU if there is one.
"""

from pathlib import Path

import granite
import torch
from checkpoints import quantize
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import metashuffle_kernels as ms
from metashuffle_plugin.transformers import register

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The FP8 schemes, with their names in `checkpoints`.
SCHEMES = {"tensor": "static", "channel": "channel", "block": "block"}


def load(dtype: torch.dtype, **options: object) -> torch.nn.Module:
    register()
    return AutoModelForCausalLM.from_pretrained(granite.MODEL, dtype=dtype, **options).to(DEVICE)


def paragraphs() -> torch.Tensor:
    """The paragraphs as one sequence of tokens, [1, T]."""
    text = Path(__file__).with_name("paragraphs.txt").read_text()
    tokenizer = AutoTokenizer.from_pretrained(granite.MODEL)
    return tokenizer(text, return_tensors="pt").input_ids.to(DEVICE)


@torch.no_grad()
def predict(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """The log-probabilities [T - 1, vocab] of each next token."""
    return model(tokens).logits[0, :-1].float().log_softmax(1)


def losses(predictions: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return -predictions.gather(1, tokens[0, 1:, None])[:, 0]


def use_fp8(model: torch.nn.Module, scheme: str) -> None:
    """Round the experts' weights to FP8 at each call. Activation scales are dynamic."""

    def forward(experts, x, topk_ids, topk_weights):
        matrices = (experts.gate_up_proj, experts.down_proj)
        (w13, s13), (w2, s2) = (
            tuple(quantize(matrix, SCHEMES[scheme], largest=1.0).values())[:2]
            for matrix in matrices
        )
        return ms.experts(x, topk_ids, topk_weights, ms.ExpertWeights(w13, w2, s13, s2))

    ALL_EXPERTS_FUNCTIONS.register(f"fp8-{scheme}", forward)
    model.set_experts_implementation(f"fp8-{scheme}")


def main() -> None:
    model, tokens = load(torch.bfloat16), paragraphs()
    stock = predict(model, tokens)
    print(f"{len(stock)} predicted tokens on {DEVICE}\n")
    print(
        "| Experts | Perplexity | Change | Standard error | KL divergence |\n|---|---|---|---|---|"
    )

    def report(name: str, predictions: torch.Tensor) -> None:
        loss = losses(predictions, tokens)
        change = loss - losses(stock, tokens)
        divergence = (stock.exp() * (stock - predictions)).sum(1).mean()
        print(
            f"| {name} | {loss.mean().exp():.3f} | {change.mean().expm1():+.2%} "
            f"| {change.std() / len(change) ** 0.5:.2%} | {divergence:.4f} |",
            flush=True,
        )

    report("Transformers, BF16", stock)
    model.set_experts_implementation("metashuffle")
    report("MetaShuffle, BF16", predict(model, tokens))
    for scheme in SCHEMES:
        use_fp8(model, scheme)
        report(f"MetaShuffle, FP8 per {scheme}", predict(model, tokens))


if __name__ == "__main__":
    main()
