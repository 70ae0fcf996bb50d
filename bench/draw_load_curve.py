#!/usr/bin/env python3
"""Draws throughput against latency, from files of over_http.py's reports. It needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from run_workloads import WORKLOADS

# Workload D on an H100, from docs/performance.md.
LMDEPLOY = {"bf16": 13055, "AWQ": 10356}
CEILING = 22400


def point(streams: int, tokens_per_s: float) -> tuple[float, float]:
    return 1000 * streams / tokens_per_s, tokens_per_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("curves", nargs="+", metavar="NAME=FILE")
    options = parser.parse_args()

    load = WORKLOADS["D"]
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for index, curve in enumerate(options.curves):
        name, _, file = curve.partition("=")
        reports = map(json.loads, Path(file).read_text().splitlines())
        points = {
            report["concurrency"]: point(report["concurrency"], report["output_tokens_per_s"])
            for report in reports
            if (report["input_len"], report["output_len"]) == (load.input_len, load.output_len)
        }
        (line,) = axes.plot(
            *zip(*(points[streams] for streams in sorted(points)), strict=True), "o-", label=f"Lanner, {name}"
        )
        offset = (-6, 4) if index % 2 else (22, -12)  # curves may meet
        for streams, place in points.items():
            axes.annotate(
                str(streams), place, offset, textcoords="offset points", ha="right", color=line.get_color()
            )
        if name in LMDEPLOY:
            label = f"LMDeploy, {name}, {load.concurrency} streams"
            axes.plot(
                *point(load.concurrency, LMDEPLOY[name]),
                "s",
                color=line.get_color(),
                fillstyle="none",
                label=label,
            )
    axes.plot(*point(load.concurrency, CEILING), "k*", label=f"Ceiling, {load.concurrency} streams")
    axes.set(
        xlabel="ms a token for each stream, its prompt included", ylabel="output tokens/s", xlim=0, ylim=0
    )
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(options.output, dpi=100)


if __name__ == "__main__":
    main()
