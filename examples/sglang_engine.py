"""Generate text with SGLang's offline engine, with the experts on MetaShuffle."""

import argparse
import json

import sglang


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The sky is blue because")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--max-new-tokens", type=int, default=40)
    parser.add_argument(
        "--options", type=json.loads, default={}, help="further arguments of sglang.Engine, as JSON"
    )
    args = parser.parse_args()

    # At this level the log says which provider runs, and how many layers it serves.
    with sglang.Engine(
        model_path=args.model, moe_runner_backend="metashuffle", log_level="info", **args.options
    ) as engine:
        greedy = {"max_new_tokens": args.max_new_tokens, "temperature": 0}
        print(args.prompt + engine.generate(args.prompt, greedy)["text"])


if __name__ == "__main__":  # SGLang's workers import this file again.
    main()
