#!/usr/bin/env python3
"""Runs each workload that has a floor, on an H100 and on the CPU, and fails unless all of them reach it."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from run_workloads import WORKLOADS, run_workload
from serving import BENCH_DIR, LANNER

FORMATS = {"bf16": [], "awq": ["--model-format=awq"], "fp8": ["--model-format=fp8", "--quant-policy=fp8"]}
# Each passes every peer that has been measured. For a time, it is the most that is allowed.
FLOORS = {
    "bf16": {"A": 170, "B": 52, "C": 4000, "D": 15000, "E": 5, "F": 135, "G": 32, "H": 220},
    "awq": {"A": 400, "B": 60, "C": 4400, "D": 12500},
    "fp8": {"A": 270, "D": 21000},
}


def misses_on_gpu(options: argparse.Namespace) -> list[str]:
    print("| Weights | Workload | Figure | Median | Floor | Reached | Runs |\n" + "|---" * 7 + "|")
    results, missed = {}, []
    for weights, floors in FLOORS.items():
        settings = argparse.Namespace(
            **vars(options), shape=None, bench_flags=["--device=cuda", *FORMATS[weights]]
        )
        for name, floor in floors.items():
            result = results[f"{weights} {name}"] = run_workload(WORKLOADS[name], settings)
            figure, median = result["figure"], result["median"]
            reached = median >= floor if figure.endswith("per_s") else median <= floor
            missed += [] if reached else [f"{weights} {name}"]
            runs = " ".join(f"{run[figure]:.1f}" for run in result["runs"])
            cells = [weights, name, figure, f"{median:.1f}", str(floor), "yes" if reached else "no", runs]
            print("|", " | ".join(cells), "|", flush=True)
            if options.output:
                options.output.write_text(json.dumps(results) + "\n")
    return missed


def misses_on_cpu(options: argparse.Namespace) -> list[str]:
    command = [sys.executable, str(BENCH_DIR / "compare_llama_cpp.py"), f"--lanner={options.lanner}"]
    command.append(f"--rounds={options.repeats}")
    return [f"CPU {name}" for name in ("bf16", "awq") if subprocess.call([*command, f"--format={name}"]) != 0]


CHECKS = {"cuda": misses_on_gpu, "cpu": misses_on_cpu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanner", type=Path, default=LANNER)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work-dir", type=Path, help="where E writes its checkpoint, and then removes it")
    parser.add_argument("--output", type=Path, help="also write every GPU run's report to this file, as JSON")
    parser.add_argument("--devices", nargs="+", choices=CHECKS, default=list(CHECKS))
    options = parser.parse_args()

    missed = [name for device in options.devices for name in CHECKS[device](options)]
    if missed:
        sys.exit(f"short of their floors: {', '.join(missed)}")


if __name__ == "__main__":
    main()
