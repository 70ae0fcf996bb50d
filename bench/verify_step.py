#!/usr/bin/env python3
"""Times a step that checks guessed tokens against a plain one, for one stream and random weights.

A bias makes the model repeat one token, so that each step has all of its guesses. Flags after `--` go to the
servers, as in: verify_step.py bench/shapes/llama-3.1-8b -- --model-format awq
"""

import argparse
import re
import statistics
import time
from pathlib import Path

from serving import LANNER, WITHOUT_PROXY, post, serve

TOKEN = 65
PROMPT_TOKENS = 128


def counter(url: str, name: str) -> int:
    with WITHOUT_PROXY.open(f"{url}/metrics") as reply:
        found = re.search(rf"^\S*spec_decode_num_{name}_total\S* (\S+)", reply.read().decode(), re.MULTILINE)
    return round(float(found[1])) if found else 0


def time_steps(url: str, tokens: int) -> tuple[float, float]:
    """The milliseconds of a step after the prompt's, and the tokens that it gives."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        settings = {"temperature": 0, "ignore_eos": True, "logit_bias": {str(TOKEN): 100}}
        post(f"{url}/v1/completions", prompt=[TOKEN] * PROMPT_TOKENS, max_tokens=count, **settings)
        return time.perf_counter() - start

    before = counter(url, "accepted_tokens")
    decoding = seconds(1 + tokens) - seconds(1)
    steps = tokens - (counter(url, "accepted_tokens") - before)
    return 1000 * decoding / steps, tokens / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--lanner", type=Path, default=LANNER)
    parser.add_argument("--guesses", type=int, nargs="+", default=[0, 3, 15])
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_intermixed_args()

    print("| Guesses | Tokens a step | ms a step |\n|---|---|---|")
    for guesses in arguments.guesses:
        flags = ["--load-format=dummy", "--no-enable-prefix-caching", "--log-level=WARNING", *arguments.flags]
        if guesses > 0:
            flags += ["--speculative-algorithm=ngram", f"--speculative-num-draft-tokens={guesses}"]
        with serve(arguments.lanner, arguments.model, flags) as url:
            _, *runs = (time_steps(url, arguments.steps * (guesses + 1)) for _ in range(4))
        milliseconds, tokens = (statistics.median(values) for values in zip(*runs, strict=True))
        print(f"| {guesses} | {tokens:.1f} | {milliseconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
