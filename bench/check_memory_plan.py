#!/usr/bin/env python3
"""Compares `lanner plan` with the peak memory of a worst-case load, on an otherwise idle GPU.

The load fills every step and every slot, with the cache at 0.99 of what is left.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

BENCH_DIR = Path(__file__).resolve().parent
MIB = 1 << 20
TOLERANCE = 0.02
# Shape, format, and the flags of its prompts. The first also overflows the cache, and the image makes
# the most tiles.
CASES = [
    ("llama-3.1-8b", "hf", ["--input-len=512", "--output-len=96"]),
    ("llama-2-70b", "awq", ["--input-len=16", "--output-len=8"]),
    ("internvl2-40b", "awq", ["--input-len=8", "--output-len=32", "--image-size=1792x1344"]),
]
IMAGE_REQUESTS = 8


def free_mebibytes(gpu: int) -> int:
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def least_free_bytes(command: list[str], gpu: int) -> int:
    least = free_mebibytes(gpu)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as load:
        while load.poll() is None:
            least = min(least, free_mebibytes(gpu))
    if load.returncode != 0:
        sys.exit(f"the load failed: {' '.join(command)}")
    return least * MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanner", default=str(BENCH_DIR.parent / "build" / "bin" / "lanner"))
    parser.add_argument("--gpu", type=int, default=0)
    arguments = parser.parse_args()

    errors = []
    for shape, model_format, prompts in CASES:
        model = [str(BENCH_DIR / "shapes" / shape), f"--model-format={model_format}", "--load-format=dummy"]
        model += [f"--device=cuda:{arguments.gpu}", "--cache-max-entry-count=0.99", "--json"]
        plan = json.loads(subprocess.check_output([arguments.lanner, "plan", *model]))
        (rank,) = plan["ranks"]
        requests = IMAGE_REQUESTS if rank["vision_bytes"] else plan["max_batch_size"]
        load = [f"--concurrency={requests}", f"--num-prompts={requests}", "--warmup-prompts=0"]
        command = [arguments.lanner, "bench", *model, *load, *prompts]
        # The plan's free memory is what a worker finds once it has its context.
        peak = rank["free_bytes"] - least_free_bytes(command, arguments.gpu)
        errors.append(rank["total_bytes"] / peak - 1)
        print(f"{shape}: planned {rank['total_bytes'] // MIB} MiB, peak {peak // MIB} MiB, {errors[-1]:+.2%}")
    if max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"a plan is off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
