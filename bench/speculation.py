#!/usr/bin/env python3
"""Times a real model with and without speculation: editing a given text, and in open chat.

Flags after `--` go to both servers, as in: speculation.py MODEL -- --device cpu
"""

import argparse
import statistics
import time
from pathlib import Path

from serving import LANNER, post, serve

PROSE = (
    "The lanner is a falcon of open country. It breeds across Africa, and in small numbers in the south of "
    "Europe. Pairs often hunt together, one bird flushing the prey while the other waits above. They take "
    "doves, larks and bats, and sometimes lizards from the ground. The female lays three or four eggs on a "
    "cliff ledge or in the old nest of another bird, and the young fly after about six weeks."
)
MISSPELT = PROSE.replace("the ", "teh ", 2)
CODE = """def summarize(readings):
    total = 0
    count = 0
    largest = None
    for reading in readings:
        if reading is None:
            continue
        total += reading
        count += 1
        if largest is None or reading > largest:
            largest = reading
    return {"mean": total / count, "count": count, "largest": largest}"""
TASKS = {
    "edit": [
        f"Repeat this text, but write 'kestrel' in place of 'lanner':\n\n{PROSE}",
        f"Correct any spelling mistakes in this text, and change nothing else:\n\n{MISSPELT}",
        f"Rewrite this function with `total` renamed to `acc`:\n\n```python\n{CODE}\n```",
    ],
    "chat": [
        "Why is the sky blue?",
        "Write a short story about a lighthouse keeper.",
        "What should I see on a first visit to Lisbon?",
    ],
}


def ask(url: str, prompt: str, max_tokens: int) -> tuple[str, float]:
    """The answer, and the seconds from the request to its end."""
    messages = [{"role": "user", "content": prompt}]
    start = time.perf_counter()
    reply = post(f"{url}/v1/chat/completions", messages=messages, temperature=0, max_tokens=max_tokens)
    return reply["choices"][0]["message"]["content"], time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--lanner", type=Path, default=LANNER)
    parser.add_argument("--draft-model", help="in place of n-gram lookup")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_intermixed_args()

    flags = ["--no-enable-prefix-caching", "--cache-max-entry-count=0.2", *arguments.flags]
    draft = arguments.draft_model
    speculation = f"--speculative-draft-model={draft}" if draft else "--speculative-algorithm=ngram"
    with (
        serve(arguments.lanner, arguments.model, flags) as plain,
        serve(arguments.lanner, arguments.model, [*flags, speculation]) as guessing,
    ):
        for task, prompts in TASKS.items():
            ratios, differing = [], 0
            for _ in range(arguments.repeats):
                runs = [
                    [ask(url, text, arguments.max_tokens) for url in (plain, guessing)] for text in prompts
                ]
                ratios.append(sum(run[0][1] for run in runs) / sum(run[1][1] for run in runs))
                differing += sum(run[0][0] != run[1][0] for run in runs)
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{task}: {statistics.median(ratios):.2f} times as fast ({spread}); {differing} differ")


if __name__ == "__main__":
    main()
