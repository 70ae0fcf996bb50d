#!/usr/bin/env python3
"""Checks that a model's sampled answers fit their schemas, or measures what a schema costs.

Flags after `--` go to the server, as in: structured_output.py throughput MODEL -- --device cuda
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from schemas import SCHEMAS, Schema, array, record
from serving import LANNER, Json, post, serve

# It has no end, so that both kinds of request make the same number of tokens.
ENDLESS = array(
    record(name={"type": "string"}, age={"type": "integer"}, pet=SCHEMAS["pet"]), 100_000, 10_000
) | {"definitions": SCHEMAS["pet"]["definitions"]}


def ask(url: str, question: str, schema: Schema | None, **fields: Any) -> Json:
    if schema is not None:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    messages = [{"role": "user", "content": question}]
    return post(f"{url}/v1/chat/completions", messages=messages, temperature=1, **fields)


def validate(url: str, options: argparse.Namespace) -> bool:
    import jsonschema

    def is_valid(case: tuple[str, int]) -> bool:
        name, seed = case
        reply = ask(
            url, f"Make up an example of: {name}. Answer in JSON.", SCHEMAS[name], seed=seed, max_tokens=512
        )
        choice = reply["choices"][0]
        try:
            value = json.loads(choice["message"]["content"])
            jsonschema.validate(value, SCHEMAS[name], format_checker=jsonschema.FormatChecker())
        except (ValueError, jsonschema.ValidationError) as error:
            print(f"{name}, seed {seed}: {error}\n  {choice}")
            return False
        return choice["finish_reason"] == "stop"

    cases = [(name, seed) for name in SCHEMAS for seed in range(options.samples)]
    with ThreadPoolExecutor(options.streams) as pool:
        valid = sum(pool.map(is_valid, cases))
    print(f"{valid} of {len(cases)} answers under {len(SCHEMAS)} schemas are valid")
    return valid == len(cases)


def tokens_per_second(url: str, schema: Schema | None, options: argparse.Namespace) -> float:
    def count_tokens(seed: int) -> int:
        question = "List people, with their ages and pets, in JSON."
        reply = ask(url, question, schema, seed=seed, max_tokens=options.tokens, ignore_eos=True)
        return reply["usage"]["completion_tokens"]

    with ThreadPoolExecutor(options.streams) as pool:
        start = time.perf_counter()
        return sum(pool.map(count_tokens, range(options.streams))) / (time.perf_counter() - start)


def compare_throughput(url: str, options: argparse.Namespace) -> None:
    ask(url, "Warm up.", ENDLESS, max_tokens=8)
    rounds = [[tokens_per_second(url, s, options) for s in (None, ENDLESS)] for _ in range(options.rounds)]
    free, constrained = (statistics.median(rates) for rates in zip(*rounds, strict=True))
    print(f"{options.streams} streams of {options.tokens} tokens, median of {options.rounds} rounds")
    print(f"without a schema: {free:.0f} tokens/s\nwith a schema: {constrained:.0f} tokens/s")
    print(f"cost: {1 - constrained / free:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["validate", "throughput"])
    parser.add_argument("model")
    parser.add_argument("--lanner", type=Path, default=LANNER)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--samples", type=int, default=10, help="answers to validate for each schema")
    parser.add_argument("--tokens", type=int, default=256, help="of each answer, for throughput")
    parser.add_argument("--rounds", type=int, default=5, help="for throughput")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:split])
    flags = sys.argv[split + 1 :]
    with serve(options.lanner, options.model, flags) as url:
        if options.task == "throughput":
            compare_throughput(url, options)
        elif not validate(url, options):
            sys.exit(1)


if __name__ == "__main__":
    main()
