#!/usr/bin/env python3
"""Runs the standard workloads on a model shape and reports the median of each figure.

Flags after `--` go to `lanner bench`, as in: run_workloads.py --workloads A B -- --device cuda
"""

import argparse
import itertools
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from serving import BENCH_DIR, LANNER, Json


@dataclass(frozen=True)
class Workload:
    concurrency: int
    input_len: int
    output_len: int
    num_prompts: int
    figure: str
    cold_start: bool = False
    image_size: str | None = None
    shape: str = "llama-3.1-8b"
    adapters: int = 0  # that requests take in turn
    deterministic: bool = False

    def load_flags(self) -> list[str]:
        names = ("concurrency", "input_len", "output_len", "num_prompts")
        return [f"--{name.replace('_', '-')}={getattr(self, name)}" for name in names]


WORKLOADS = {
    "A": Workload(1, 128, 256, 5, "decode_tokens_per_s"),
    "B": Workload(1, 2048, 1, 9, "ttft_ms"),
    "C": Workload(64, 1024, 256, 128, "output_tokens_per_s"),
    "D": Workload(256, 128, 128, 1024, "output_tokens_per_s"),
    "E": Workload(1, 128, 1, 1, "start_to_first_token_s", cold_start=True),
    "F": Workload(1, 64, 1, 9, "ttft_ms", image_size="640x480", shape="internvl2-8b"),
    "G": Workload(8, 64, 1, 200, "images_per_s", image_size="640x480", shape="internvl2-1b"),
    "H": Workload(1, 128, 256, 5, "decode_tokens_per_s", shape="qwen3-30b-a3b"),
    "I": Workload(64, 1024, 256, 128, "output_tokens_per_s", adapters=8),  # against C, what they cost
    "J": Workload(64, 1024, 256, 128, "output_tokens_per_s", deterministic=True),  # likewise
}
ADAPTER_RANK = 16


def tensor_shapes(config: Json) -> Iterator[tuple[str, list[int]]]:
    """The tensors of a Llama, Qwen2 or Qwen3 checkpoint."""
    hidden, ffn, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    queries, keys = heads * head_dim, config["num_key_value_heads"] * head_dim
    yield "model.embed_tokens.weight", [config["vocab_size"], hidden]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm.weight", [hidden]
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            yield f"{layer}.self_attn.{name}_proj.weight", [rows, hidden]
            if config["model_type"] == "qwen2":
                yield f"{layer}.self_attn.{name}_proj.bias", [rows]
            if config["model_type"] == "qwen3" and name != "v":
                yield f"{layer}.self_attn.{name}_norm.weight", [head_dim]
        yield f"{layer}.self_attn.o_proj.weight", [hidden, queries]
        yield f"{layer}.post_attention_layernorm.weight", [hidden]
        yield f"{layer}.mlp.gate_proj.weight", [ffn, hidden]
        yield f"{layer}.mlp.up_proj.weight", [ffn, hidden]
        yield f"{layer}.mlp.down_proj.weight", [hidden, ffn]
    yield "model.norm.weight", [hidden]
    if not config.get("tie_word_embeddings"):
        yield "lm_head.weight", [config["vocab_size"], hidden]


def write_weights(shapes: dict[str, list[int]], path: Path, seed: int = 0) -> None:
    """Writes random slices of one block of noise, which is as fast as the disk."""
    block_bytes = 8 << 20
    rng = random.Random(seed)
    noise = bytearray(rng.randbytes(2 * block_bytes))
    # A bf16's upper byte holds its sign and most of its exponent: 0x3C gives 1/128 to 1/32.
    noise[1::2] = noise[1::2].translate(bytes(0x3C | (byte & 0x80) for byte in range(256)))
    one = b"\x80\x3f"

    header: Json = {}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            if name.endswith("norm.weight"):
                file.write(one * shape[0])
                continue
            for left in range(2 * math.prod(shape), 0, -block_bytes):
                start = rng.randrange(0, block_bytes, 2)
                file.write(memoryview(noise)[start : start + min(left, block_bytes)])


def make_tokenizer(vocab_size: int) -> Json:
    """A byte-level BPE of full size, since loading the vocabulary is part of start-up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    letters = [chr(code) for code in [*printable, *range(0x100, 0x200 - len(printable))]]
    pairs = ((a, b) for a in letters for b in letters)
    triples = ((a + b, c) for a in letters for b in letters for c in letters)
    merges = list(itertools.islice(itertools.chain(pairs, triples), vocab_size - len(letters)))
    tokens = letters + [left + right for left, right in merges]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}
    return {"added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}


def write_checkpoint(shape: Path, folder: Path) -> None:
    config = json.loads((shape / "config.json").read_text()) | {"torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(make_tokenizer(config["vocab_size"])))
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    write_weights(dict(tensor_shapes(config)), folder / "model.safetensors")


def write_adapter(shape: Path, folder: Path, seed: int) -> None:
    """A PEFT adapter of every projection. Its small alpha keeps the noise from swamping the model."""
    shapes = {}
    for name, sizes in tensor_shapes(json.loads((shape / "config.json").read_text())):
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            shapes[f"{module}.lora_A.weight"] = [ADAPTER_RANK, sizes[1]]
            shapes[f"{module}.lora_B.weight"] = [sizes[0], ADAPTER_RANK]
    folder.mkdir()
    config = {"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": 1}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    write_weights(shapes, folder / "adapter_model.safetensors", seed)


def run_bench(command: list[str]) -> tuple[list[Json], float]:
    """Gives the reports and the seconds until the first came, which is before the model is unloaded."""
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        first = process.stdout.readline()
        seconds = time.monotonic() - started
        lines = [first, *process.stdout]
    if process.returncode != 0:
        raise RuntimeError(f"lanner bench ended with status {process.returncode}")
    return [json.loads(line) for line in lines], seconds


def measure(workload: Workload, model: Path, adapters: list[Path], options: argparse.Namespace) -> Json:
    command = [str(options.lanner), "bench", str(model), "--json", "--no-enable-prefix-caching"]
    command += workload.load_flags()
    command.append("--warmup-prompts=0" if workload.cold_start else "--load-format=dummy")
    if workload.image_size:
        # input_len stands for the template too: a shape's stand-in tokenizer makes a token of each byte.
        command += [f"--image-size={workload.image_size}", "--chat-template=base"]
    if adapters:
        command += ["--adapters", *(f"{adapter.name}={adapter}" for adapter in adapters)]
    if workload.deterministic:
        command.append("--deterministic")
    if workload.cold_start:
        starts = [
            run_bench([*command, f"--seed={seed}", *options.bench_flags]) for seed in range(options.repeats)
        ]
        runs = [report | {workload.figure: seconds} for (report,), seconds in starts]
    else:
        runs, _ = run_bench([*command, f"--repeats={options.repeats}", *options.bench_flags])
    median = statistics.median(run[workload.figure] for run in runs)
    return {"figure": workload.figure, "median": median, "runs": runs}


def run_workload(workload: Workload, options: argparse.Namespace) -> Json:
    shape = options.shape or BENCH_DIR / "shapes" / workload.shape
    # Files that were just written are in the page cache.
    with tempfile.TemporaryDirectory(prefix="lanner-bench-", dir=options.work_dir) as folder:
        model = Path(folder) if workload.cold_start else shape
        if workload.cold_start:
            write_checkpoint(shape, model)
        adapters = [Path(folder, f"adapter{index}") for index in range(workload.adapters)]
        for seed, adapter in enumerate(adapters):
            write_adapter(shape, adapter, seed)
        return {"shape": shape.name} | measure(workload, model, adapters, options)


def default_workloads(shape: Path | None) -> list[str]:
    """All of them on their own shapes, or those that suit the given one."""
    if shape is None:
        return list(WORKLOADS)
    config = json.loads((shape / "config.json").read_text())
    if "vision_config" in config:
        return list("FG")
    # E and I write tensors, which tensor_shapes() knows only for these. H is A on another shape.
    return list("ABCDEIJ" if config["model_type"] in ("llama", "qwen2", "qwen3") else "ABCDJ")


def table_row(name: str, result: Json) -> str:
    if "error" in result:
        return f"{name:<10}failed: {result['error']}"
    figures = " ".join(f"{run[result['figure']]:.2f}" for run in result["runs"])
    peak_gib = max(run["peak_memory_bytes"] for run in result["runs"]) / 2**30
    return f"{name:<10}{result['figure']:<24}{result['median']:>10.2f}{peak_gib:>10.2f}  {figures}"


def shape_folder(text: str) -> Path:
    for folder in (Path(text), BENCH_DIR / "shapes" / text):
        if (folder / "config.json").is_file():
            return folder
    raise argparse.ArgumentTypeError(f"{text} is neither in bench/shapes nor a folder with a config.json")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanner", type=Path, default=LANNER)
    parser.add_argument("--shape", type=shape_folder, help="a name or a folder, for every workload")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work-dir", type=Path, help="where E and I write their files, and then remove them")
    parser.add_argument("--output", type=Path, help="also write the JSON to this file")
    parser.add_argument("bench_flags", nargs="*", help="after --: further flags for lanner bench")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def main() -> int:
    """Prints the table on standard error as it grows, and the JSON on standard output."""
    options = parse_options()
    print(f"{'workload':<10}{'figure':<24}{'median':>10}{'peak GiB':>10}  runs", file=sys.stderr)
    results: Json = {}
    for name in options.workloads or default_workloads(options.shape):
        try:
            results[name] = run_workload(WORKLOADS[name], options)
        except (OSError, RuntimeError) as error:
            results[name] = {"error": str(error)}
        print(table_row(name, results[name]), file=sys.stderr)
    text = json.dumps({"workloads": results})
    print(text)
    if options.output:
        options.output.write_text(text + "\n")
    return 1 if any("error" in result for result in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
