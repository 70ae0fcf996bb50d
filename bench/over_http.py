#!/usr/bin/env python3
"""Loads a server through HTTP, streaming: with standard workloads, and with D's lengths at other loads.

It prints a line of JSON for each, which draw_load_curve.py reads. The standard workloads also run in
process, and standard error has the share that HTTP keeps. Flags after `--` go to the engine.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from run_workloads import WORKLOADS, Json, Workload, run_bench, shape_folder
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

    def bench(load: Workload, *target: str) -> Json:
        (report,), _ = run_bench([str(options.lanner), "bench", *target, "--json", *load.load_flags()])
        return report

    flags = ["--load-format=dummy", "--no-enable-prefix-caching", "--log-level=WARNING", *options.flags]
    in_process = {name: bench(WORKLOADS[name], str(options.shape), *flags) for name in options.workloads}
    with serve(options.lanner, options.shape, flags) as url:
        reports = []
        for load in loads:
            reports.append(bench(load, "m", f"--url={url}"))
            print(json.dumps(reports[-1]), flush=True)
    for name, report in zip(options.workloads, reports, strict=False):
        share = report["output_tokens_per_s"] / in_process[name]["output_tokens_per_s"]
        print(f"{name} keeps {share:.1%} of its in-process throughput", file=sys.stderr)


if __name__ == "__main__":
    main()
