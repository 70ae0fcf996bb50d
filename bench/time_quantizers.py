#!/usr/bin/env python3
"""Times each quantizer at default settings on one and on three layers of a shape, and scales up to all."""

import argparse
import json
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from run_workloads import shape_folder, write_checkpoint
from serving import LANNER

QUANTIZERS = (["auto_awq"], ["auto_awq", "--search-scale"], ["auto_gptq"])
FEWER, MORE = 1, 3
# Enough for 128 samples of 2,048 tokens and the closing report, at a token or more for each word.
WORDS = 400_000


def write_text(path: Path) -> None:
    letters = random.Random(0)
    lines = (" ".join(f"{letters.getrandbits(16):x}" for _ in range(100)) for _ in range(WORDS // 100))
    path.write_text("\n".join(lines))


def time_quantizers(layers: int, text: Path, options: argparse.Namespace) -> list[float]:
    model, output = text.parent / "model", text.parent / "output"
    model.mkdir()
    config = json.loads((options.shape / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    write_checkpoint(model, model)
    seconds = []
    for quantizer in QUANTIZERS:
        command = [options.lanner, "lite", quantizer[0], model, *quantizer[1:], *options.flags]
        start = time.perf_counter()
        subprocess.run(
            [*command, f"--calib-dataset={text}", f"--work-dir={output}"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        seconds.append(time.perf_counter() - start)
        shutil.rmtree(output)
    shutil.rmtree(model)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanner", type=Path, default=LANNER)
    parser.add_argument("--shape", type=shape_folder, default="llama-3.1-8b", help="a name or a folder")
    parser.add_argument("--work-dir", type=Path, help="where checkpoints are written, and then removed")
    parser.add_argument("flags", nargs="*", help="after --: further flags for lanner lite")
    options = parser.parse_args()

    layers = json.loads((options.shape / "config.json").read_text())["num_hidden_layers"]
    with tempfile.TemporaryDirectory(dir=options.work_dir) as folder:
        text = Path(folder) / "text.txt"
        write_text(text)
        timings = [time_quantizers(count, text, options) for count in (FEWER, MORE)]
    print(f"| Quantizer | Seconds for {FEWER} | For {MORE} | Scaled to {layers} layers |\n|---|---|---|---|")
    for quantizer, fewer, more in zip(QUANTIZERS, *timings, strict=True):
        whole = more + (more - fewer) / (MORE - FEWER) * (layers - MORE)
        print(f"| {' '.join(quantizer)} | {fewer:.1f} | {more:.1f} | {whole:.0f} |")


if __name__ == "__main__":
    main()
