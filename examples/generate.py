"""Generate text with a trained MoE model through MetaShuffle, on the GPU if there is one."""

import argparse
import logging

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from metashuffle_plugin.transformers import register


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue? Answer in one sentence.")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--max-new-tokens", type=int, default=80)
    args = parser.parse_args()

    # The layer logs which provider it picked, and why.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("metashuffle_kernels").setLevel(logging.INFO)

    register()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16, experts_implementation="metashuffle"
    ).to(device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(
        **inputs.to(device), max_new_tokens=args.max_new_tokens, do_sample=False
    )
    answer = tokens[0, inputs["input_ids"].shape[1] :]
    print(tokenizer.decode(answer, skip_special_tokens=True, clean_up_tokenization_spaces=False))


if __name__ == "__main__":
    main()
