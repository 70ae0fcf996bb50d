#!/usr/bin/env python3
"""Loads a server through HTTP, streaming: with standard workloads, and with D's lengths at other loads.

It prints a line of JSON for each, which draw_load_curve.py reads. Flags after `--` go to the server.
"""

import argparse
import dataclasses
import json
from pathlib import Path

from run_workloads import WORKLOADS, run_bench, shape_folder
from serving import LANNER, serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanner", type=Path, default=LANNER)
    parser.add_argument("--shape", type=shape_folder, default="llama-3.1-8b")
    parser.add_argument("--workloads", nargs="*", choices=list("ABCD"), default=list("CD"))
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 8, 32, 64, 128])
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()

    loads = [WORKLOADS[name] for name in options.workloads]
    loads += [
        dataclasses.replace(WORKLOADS["D"], concurrency=count, num_prompts=2 * count)
        for count in options.streams
    ]
    flags = ["--load-format=dummy", "--no-enable-prefix-caching", "--log-level=WARNING", *options.flags]
    with serve(options.lanner, options.shape, flags) as url:
        for load in loads:
            (report,), _ = run_bench(
                [str(options.lanner), "bench", "m", f"--url={url}", "--json", *load.load_flags()]
            )
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
