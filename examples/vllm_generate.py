"""Continue a text with vLLM, whose MoE layers run on MetaShuffle."""

import argparse
import json

from vllm import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The sky is blue because")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--max-tokens", type=int, default=40)
    parser.add_argument(
        "--options", type=json.loads, default={}, help="more arguments of LLM, as JSON"
    )
    args = parser.parse_args()

    # Installing the package is enough: vLLM finds the backend through its entry point.
    llm = LLM(args.model, moe_backend="metashuffle", **args.options)
    (answer,) = llm.generate(args.prompt, SamplingParams(temperature=0, max_tokens=args.max_tokens))
    print(args.prompt + answer.outputs[0].text)


if __name__ == "__main__":
    main()
