"""Start a real `sglang.launch_server` on 127.0.0.1, talk to it, and stop it."""

import importlib.util
import json
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import sglang_probe
import torch
from checkpoints import Model, write_checkpoint, write_config
from local_server import HOST, LocalServer, free_port

# Enough for the small models of the tests, beside other servers on the same card. Attention and
# sampling need no library but Triton and torch. The cap on tokens sizes the KV cache, so the
# fraction is high only to leave room for what other processes allocate while this one loads.
_SMALL = (
    *("--max-total-tokens", "8192", "--context-length", "2048", "--max-running-requests", "16"),
    *("--chunked-prefill-size", "2048", "--sampling-backend", "pytorch", "--sleep-on-idle"),
)
_ON_GPU = (
    *("--attention-backend", "triton", "--mem-fraction-static", "0.95"),
    *("--cuda-graph-bs-decode", "1", "4", "16", "--cuda-graph-bs-prefill", "16", "512", "2048"),
)
_ON_CPU = ("--device", "cpu", "--attention-backend", "torch_native")


def write_sglang_checkpoint(model: Model, folder: Path, device: str = "cpu") -> Path:
    write_checkpoint(model, folder, device)
    if model.family == "deepseek":  # SGLang expects these fields of the real configuration.
        yarn = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": model.context}
        write_config(model, folder, rope_scaling=yarn, moe_layer_freq=1)
    if model.family == "llama4":  # SGLang loads its experts only into the multimodal class.
        text = json.loads((folder / "config.json").read_text())
        config = {
            "architectures": ["Llama4ForConditionalGeneration"],
            "model_type": "llama4",
            "dtype": text["dtype"],
            "text_config": text,
        }
        if quantization := text.pop("quantization_config", None):
            key = "ignore" if "ignore" in quantization else "ignored_layers"
            quantization[key] = [f"language_model.{name}" for name in quantization[key]]
            config["quantization_config"] = quantization
        (folder / "config.json").write_text(json.dumps(config, indent=1))
    return folder


def worker_variables(checkpoint: Path | None = None) -> dict[str, str]:
    """They keep an engine on loopback, and spare it the import of hundreds of other models."""
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    used = {"deepseek_v2", "gpt_oss", "mllama4", "qwen3_moe"}
    unused = {path.stem for path in models.glob("*.py")} - used
    if checkpoint is not None:  # The class of its draft has a name that begins alike.
        architecture = json.loads((checkpoint / "config.json").read_text())["architectures"][0]
        definition = f"class {architecture}".encode()
        unused -= {path.stem for path in models.glob("*.py") if definition in path.read_bytes()}
    return {
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(sorted(unused)),
        "SGLANG_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def prepare(folder: Path, checkpoint: Path | None = None) -> dict[str, str]:
    """Put the probe into `folder`, and return the variables for an engine that uses it."""
    sglang_probe.install(folder)
    store = folder.resolve() / "rendezvous"
    store.unlink(missing_ok=True)
    return {
        sglang_probe.FOLDER_VARIABLE: str(folder.resolve()),
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{store}",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",  # Else two ranks on a CPU need two NUMA nodes.
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        **worker_variables(checkpoint),
    }


class Server(LocalServer):
    """One server, which starts at once: with CUDA graphs on the GPU, or else on the CPU."""

    def __init__(
        self,
        checkpoint: Path,
        backend: str,
        folder: Path,
        options: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(folder)
        self._checkpoint = checkpoint
        key = secrets.token_hex(16)  # SGLang opens its profiler only to an administrator.
        self._headers = {"Authorization": f"Bearer {key}"}
        command = [
            *(sys.executable, "-m", "sglang.launch_server", "--model-path", str(checkpoint)),
            *("--moe-runner-backend", backend, "--host", HOST, "--port", str(self.port)),
            *("--nccl-port", str(free_port()), "--skip-tokenizer-init", "--disable-radix-cache"),
            *("--admin-api-key", key),
            *_SMALL,
            *(_ON_GPU if torch.cuda.is_available() else _ON_CPU),
            *options,
        ]
        self._start(command, {**prepare(folder, checkpoint), **(variables or {})})

    def complete(self, prompts: list[list[int]], new_tokens: int, **fields: object) -> list[dict]:
        """Decode greedily from prompts of token ids, all at once. Returns one answer for each."""
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompts, "sampling_params": sampling}
        return self._request("POST", "/generate", body | fields)

    def prefill_logprobs(
        self, prompts: list[list[int]], vocab: int, **fields: object
    ) -> list[list[float]]:
        """The log-probabilities of every token, at each position of each prompt but the first."""
        fields |= _every_token(vocab)
        return [
            [entry[0] for entry in position]
            for answer in self.complete(prompts, 1, logprob_start_len=0, **fields)
            for position in answer["meta_info"]["input_token_ids_logprobs"][1:]
        ]

    def decode_logprobs(
        self, prompts: list[list[int]], new_tokens: int, vocab: int, **fields: object
    ) -> list[tuple[list[int], list[list[float]]]]:
        """For each prompt: the new tokens, and the log-probabilities of every token at each."""
        answers = []
        for answer in self.complete(prompts, new_tokens, **_every_token(vocab), **fields):
            positions = answer["meta_info"]["output_token_ids_logprobs"]
            rows = [[entry[0] for entry in position] for position in positions]
            answers.append((answer["output_ids"], rows))
        return answers

    def score(self, prompts: list[list[int]]) -> list[list[float]]:
        """For each prompt: the log-probability of each of its tokens but the first."""
        return [
            [entry[0] for entry in answer["meta_info"]["input_token_logprobs"][1:]]
            for answer in self.complete(prompts, 1, return_logprob=True, logprob_start_len=0)
        ]

    def answer(
        self, prompts: list[list[int]], new_tokens: int
    ) -> list[tuple[list[int], list[float]]]:
        """For each prompt: the new tokens, and the log-probability of each."""
        return [
            (answer["output_ids"], [e[0] for e in answer["meta_info"]["output_token_logprobs"]])
            for answer in self.complete(prompts, new_tokens, return_logprob=True)
        ]

    def speculate(self, prompts: list[list[int]], new_tokens: int) -> dict:
        """The new tokens of each prompt, and how many in all were proposed and accepted."""
        answers = self.complete(prompts, new_tokens)
        return {
            "tokens": [answer["output_ids"] for answer in answers],
            "proposed": sum(answer["meta_info"]["spec_num_proposed_drafts"] for answer in answers),
            "accepted": sum(answer["meta_info"]["spec_num_correct_drafts"] for answer in answers),
        }

    def probe(self, method: str, *arguments: object) -> dict | list:
        """Call a method of `sglang_probe.SchedulerProbe` inside the server's scheduler."""
        answer = self.ask_at_next_flush(method, *arguments)
        self._request("POST", "/flush_cache?timeout=30")
        return json.loads(answer.read_text())

    def ask_at_next_flush(self, method: str, *arguments: object) -> Path:
        """Returns the file that will hold the probe's answer."""
        (answer := self.folder / "answer.json").unlink(missing_ok=True)
        (self.folder / "call.json").write_text(json.dumps([method, [str(a) for a in arguments]]))
        return answer

    def reload_weights(self) -> None:
        """Have the running server read its checkpoint again, as a trainer would."""
        self._request("POST", "/update_weights_from_disk", {"model_path": str(self._checkpoint)})

    def load_adapter(self, name: str, folder: Path) -> None:
        self._request("POST", "/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def _profiler_options(self) -> dict:
        return {"output_dir": str(self.folder.resolve() / "trace"), "with_stack": False}


def _every_token(vocab: int) -> dict:
    return {"return_logprob": True, "token_ids_logprob": list(range(vocab))}
