"""Mixed and cancelled requests, in which every position is checked against another server's.

The checkpoints count upwards even if an expert is lost, so the tokens alone prove little. Each
position also brings its likeliest tokens' log-probabilities, which must be the reference's.
"""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
from vllm_server import Server
from vllm_wide import LARGEST_SPREAD, MODEL, counting, spreads

CLIENTS = 20
NEW_TOKENS, COMPARED_TOKENS = 48, 32
_LENGTHS = [round(400 ** (n / 23)) for n in range(24)]  # The longest take two steps.
PROMPTS = [random.Random(n).choices(range(MODEL.vocab), k=k) for n, k in enumerate(_LENGTHS)]


def expected_rows(server: Server) -> dict[str, torch.Tensor]:
    """By the prompt's number: the log-probabilities after each token of it and of its answer."""
    texts = [prompt + counting(prompt[-1] + 1, NEW_TOKENS) for prompt in PROMPTS]
    rows = [torch.tensor(server.prefill_logprobs([text], MODEL.vocab)) for text in texts]
    return {str(number): row for number, row in enumerate(rows)}


def traffic(server: Server, expected: dict[str, torch.Tensor], seconds: float, seed: int) -> dict:
    """The counts of requests, of positions and of wrong ones, and the largest spread."""
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS) as pool:
        seeds = range(seed * CLIENTS, (seed + 1) * CLIENTS)
        results = list(pool.map(lambda seed: _client(server, expected, seed, deadline), seeds))
    server.complete([[0], [0]], 8)  # vLLM keeps each rank's last batch, so make that the same.
    counts, worst = zip(*results, strict=True)
    return {"counts": sum(counts, Counter()), "largest spread": max(worst)}


def spreads_of(positions: list[dict[int, float]], expected: torch.Tensor) -> torch.Tensor:
    """Each position maps its likeliest tokens to their log-probabilities."""
    others = [sorted(p, key=p.get, reverse=True)[1:COMPARED_TOKENS] for p in positions]
    values = [[p[token] for token in tokens] for p, tokens in zip(positions, others, strict=True)]
    return spreads(torch.tensor(values) - expected.gather(1, torch.tensor(others)))


def _client(
    server: Server, expected: dict[str, torch.Tensor], seed: int, deadline: float
) -> tuple[Counter, float]:
    generator, counts, worst = random.Random(seed), Counter(), 0.0
    while time.monotonic() < deadline:
        prompt = PROMPTS[number := generator.randrange(len(PROMPTS))]
        if generator.random() < 0.2:
            server.cancel(prompt, 1000, lines=generator.choice((0, 1, 3, 9)))
            counts["cancelled"] += 1
            continue
        new_tokens, scored = generator.randint(1, NEW_TOKENS), generator.random() < 0.25
        fields = dict.fromkeys(("logprobs", "prompt_logprobs")[: 1 + scored], COMPARED_TOKENS)
        (choice,) = server.complete([prompt], new_tokens, **fields)
        positions, end = _positions(choice), len(prompt) - 1 + new_tokens
        assert len(positions) == (end if scored else new_tokens)
        found = spreads_of(positions, expected[str(number)][end - len(positions) : end])
        tokens = zip(choice["token_ids"], counting(prompt[-1] + 1, new_tokens), strict=True)
        counts.update(completed=1, tokens=new_tokens, positions=len(positions))
        counts["wrong tokens"] += sum(token != counted for token, counted in tokens)
        counts["wrong positions"] += int((found >= LARGEST_SPREAD).sum())
        worst = max(worst, found.max().item())
    return counts, worst


def _positions(choice: dict) -> list[dict[int, float]]:
    """Those of the prompt, if they were asked for, and then those of the answer."""
    scored = (choice.get("prompt_logprobs") or [None])[1:]
    decoded = choice["logprobs"]["top_logprobs"]
    return [{int(token): entry["logprob"] for token, entry in p.items()} for p in scored] + [
        {int(token.removeprefix("token_id:")): value for token, value in p.items()} for p in decoded
    ]
