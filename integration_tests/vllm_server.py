"""Start a real `vllm serve` on 127.0.0.1, talk to it, and stop it."""

import contextlib
import http.client
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from local_server import HOST, LocalServer

# Enough for the small models of the tests. A fixed KV cache spares vLLM its memory profiling,
# which assumes that no other process uses the card.
SMALL_SERVER = (
    *("--kv-cache-memory-bytes", "300000000", "--gpu-memory-utilization", "0.1"),
    *("--max-model-len", "2048", "--max-num-batched-tokens", "2048", "--max-num-seqs", "16"),
)


def late_compilations(log: str) -> set[str]:
    return set(re.findall(r"during inference: (\w+)", log))


def draft_counts(metrics: str) -> dict[str, int]:
    """The draft tokens so far, on all ranks, from the text of /metrics."""

    def total(kind: str) -> int:
        counts = re.findall(rf"^vllm:spec_decode_num_{kind}_tokens_total.* (\S+)$", metrics, re.M)
        assert counts, "the server does not speculate"
        return int(sum(map(float, counts)))

    return {"proposed": total("draft"), "accepted": total("accepted")}


def serve_arguments(
    checkpoint: Path, backend: str, port: int, folder: Path, options: Sequence[str]
) -> list[str]:
    """What follows `vllm serve`. Compilation and CUDA graphs stay at vLLM's defaults."""
    profiler = {
        "profiler": "torch",
        "torch_profiler_dir": str(folder.resolve() / "trace"),
        "torch_profiler_with_stack": False,
        "torch_profiler_dump_cuda_time_total": False,
        "ignore_frontend": True,
    }
    return [
        str(checkpoint),
        *("--moe-backend", backend, "--host", HOST, "--port", str(port)),
        *("--skip-tokenizer-init", "--no-enable-prefix-caching", "--max-logprobs", "-1"),
        *("--profiler-config", json.dumps(profiler)),
        *("--worker-extension-cls", "vllm_probe.Probe"),
        *options,
    ]


class Server(LocalServer):
    """One server, which starts at once. Its log and traces go to `folder`."""

    def __init__(
        self,
        checkpoint: Path,
        backend: str,
        folder: Path,
        options: Sequence[str] = SMALL_SERVER,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(folder)
        environment = {
            "VLLM_CACHE_ROOT": str(checkpoint.parent / f"cache-{folder.name}"),
            "VLLM_SERVER_DEV_MODE": "1",  # Opens /collective_rpc, the way to the probe.
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": HOST,
            "METASHUFFLE_PROVIDER": "",
            **(variables or {}),
        }
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
        command += serve_arguments(checkpoint, backend, self.port, folder, options)
        self._start(command, environment)

    def complete(self, prompts: list[list[int]], new_tokens: int, **fields: object) -> list[dict]:
        """Decode greedily from prompts of token ids, all at once. Returns one choice for each."""
        body = _greedy(prompts, new_tokens) | fields
        return self._request("POST", "/v1/completions", body)["choices"]

    def cancel(self, prompt: list[int], new_tokens: int, lines: int) -> None:
        """Start a streamed completion, and hang up after some lines of the answer."""
        body = json.dumps(_greedy([prompt], new_tokens) | {"stream": True})
        connection = http.client.HTTPConnection(HOST, self.port, timeout=120)
        with contextlib.closing(connection):
            connection.request(
                "POST", "/v1/completions", body, {"Content-Type": "application/json"}
            )
            with connection.getresponse() as response:
                text = b"".join(response.readline() for _ in range(lines))
        if response.status != 200 or b'"error"' in text:
            raise RuntimeError(f"a streamed completion answered {response.status}: {text!r}")

    def prefill_logprobs(self, prompts: list[list[int]], vocab: int) -> list[list[float]]:
        """The log-probabilities of every token, at each position of each prompt but the first."""
        return [
            [position[str(t)]["logprob"] for t in range(vocab)]
            for choice in self.complete(prompts, 1, prompt_logprobs=vocab)
            for position in choice["prompt_logprobs"][1:]
        ]

    def decode_logprobs(
        self, prompts: list[list[int]], new_tokens: int, vocab: int
    ) -> list[tuple[list[int], list[list[float]]]]:
        """For each prompt: the new tokens, and the log-probabilities of every token at each."""
        answers = []
        for choice in self.complete(prompts, new_tokens, logprobs=vocab):
            positions = choice["logprobs"]["top_logprobs"]
            rows = [[position[f"token_id:{t}"] for t in range(vocab)] for position in positions]
            answers.append((choice["token_ids"], rows))
        return answers

    def score(self, prompts: list[list[int]]) -> list[list[float]]:
        """For each prompt: the log-probability of each of its tokens but the first."""
        choices = self.complete(prompts, 1, prompt_logprobs=1)
        return [
            [choice["prompt_logprobs"][i][str(prompt[i])]["logprob"] for i in range(1, len(prompt))]
            for prompt, choice in zip(prompts, choices, strict=True)
        ]

    def answer(
        self, prompts: list[list[int]], new_tokens: int
    ) -> list[tuple[list[int], list[float]]]:
        """For each prompt: the new tokens, and the log-probability of each."""
        choices = self.complete(prompts, new_tokens, logprobs=1)
        return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]

    def speculate(self, prompts: list[list[int]], new_tokens: int) -> dict:
        """The new tokens of each prompt, and how many in all were proposed and accepted."""
        before = draft_counts(self._request("GET", "/metrics"))
        tokens = [choice["token_ids"] for choice in self.complete(prompts, new_tokens)]
        self.complete([[0]], 1)  # An answer may leave before it is counted.
        after = draft_counts(self._request("GET", "/metrics"))
        return {"tokens": tokens} | {kind: after[kind] - before[kind] for kind in after}

    def probe(self, method: str, *arguments: object) -> dict:
        """Call a method of `vllm_probe.Probe` inside the server's worker."""
        body = {"method": method, "args": [str(argument) for argument in arguments]}
        return self._request("POST", "/collective_rpc", body)["results"][0]

    def probe_ranks(self, method: str) -> list[dict]:
        """The same in each data-parallel rank. vLLM answers for the first alone, hence files."""
        self.probe("probe_into_file", self.folder.resolve(), method)
        files = sorted(self.folder.glob(f"{method}-*.json"))
        return [json.loads(file.read_text()) for file in files]

    def reload_weights(self, checkpoint: Path) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(checkpoint)}}
        self._request("POST", "/collective_rpc", body)

    def sleep_and_wake(self, level: int) -> None:
        """Level 1 parks the weights on the host. Level 2 drops them, so a reload must follow."""
        self._request("POST", f"/sleep?level={level}", {})
        self._request("POST", "/wake_up", {})


def _greedy(prompts: list[list[int]], new_tokens: int) -> dict:
    return {
        "prompt": prompts,
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
