#!/usr/bin/env python3
"""Alternates llama.cpp and Lanner on the CPU, on random weights of the Qwen2.5-0.5B shape.

It needs the packages of bench/requirements.txt. pip compiles llama.cpp for this processor as it installs it.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from run_workloads import BENCH_DIR, Json, tensor_shapes

SHAPE = BENCH_DIR / "shapes" / "qwen2.5-0.5b"
INPUT_LEN, OUTPUT_LEN = 512, 64
MB = 1e6
AWQ_GROUP = 128


@dataclass(frozen=True)
class Speed:
    """In tokens a second. Prefill ends with the first token, and decoding starts after it."""

    prefill: float
    decode: float

    def __str__(self) -> str:
        return f"prefill {self.prefill:7.1f}  decode {self.decode:6.2f} tokens/s"


FLOORS = Speed(1.3, 1.05)  # as ratios to llama.cpp


def median(speeds: list[Speed]) -> Speed:
    return Speed(statistics.median(s.prefill for s in speeds), statistics.median(s.decode for s in speeds))


def is_quantized(hub_name: str, weight_format: str) -> bool:
    return weight_format == "awq" and hub_name.endswith("_proj.weight")


def random_q4_0(shape: list[int], random: np.random.Generator) -> NDArray[np.uint8]:
    """Blocks of an fp16 scale and 32 codes, drawn directly, which is quicker than quantizing."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q4_0]
    blocks = random.integers(256, size=(shape[0], shape[1] // block_size, block_bytes), dtype=np.uint8)
    # Codes have a spread of 4.6 and a mean of -0.5, which scales of either sign cancel.
    scales = random.choice([-1, 1], size=(*blocks.shape[:2], 1)) / (4.6 * math.sqrt(shape[1]))
    blocks[..., :2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(shape[0], -1)


def write_gguf(config: Json, weight_format: str, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen2", use_temp_file=True)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, config["num_hidden_layers"])
    random = np.random.default_rng(0)
    for hub_name, shape in tensor_shapes(config):
        name = names.get_name(hub_name, try_suffixes=(".weight", ".bias"))
        if is_quantized(hub_name, weight_format):
            writer.add_tensor(name, random_q4_0(shape, random), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
            continue
        values = random.random(shape, dtype=np.float32) - 0.5
        if len(shape) == 1:
            writer.add_tensor(name, values + 1 if name.endswith("norm.weight") else values)
        else:
            values *= math.sqrt(12 / shape[1])  # keeps activations near 1
            upper_halves = (values.view(np.uint32) >> 16).astype(np.uint16)
            writer.add_tensor(name, upper_halves, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_cpp(path: Path, threads: int, flash_attention: bool) -> Speed:
    model = llama_cpp.Llama(
        str(path),
        n_ctx=INPUT_LEN + OUTPUT_LEN,
        n_batch=INPUT_LEN,
        n_ubatch=INPUT_LEN,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash_attention,
        verbose=False,
    )

    def next_token(tokens: list[int]) -> int:
        model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())

    prompt = np.random.default_rng(1).integers(model.n_vocab(), size=INPUT_LEN).tolist()
    next_token([next_token(prompt)])  # a warm-up, as `lanner bench` has
    model.reset()
    start = time.perf_counter()
    token = next_token(prompt)
    first = time.perf_counter()
    for _ in range(OUTPUT_LEN - 1):
        token = next_token([token])
    end = time.perf_counter()
    model.close()
    return Speed(INPUT_LEN / (first - start), (OUTPUT_LEN - 1) / (end - first))


def time_lanner(lanner: Path, weight_format: str, threads: int) -> tuple[Speed, int]:
    """Its speed and its peak memory."""
    flags = f"--input-len {INPUT_LEN} --output-len {OUTPUT_LEN} --concurrency 1 --num-prompts 1"
    flags += f" --threads {threads} --device cpu --load-format dummy --no-enable-prefix-caching --json"
    if weight_format == "awq":
        flags += " --model-format awq"
    report = json.loads(subprocess.check_output([str(lanner), "bench", str(SHAPE), *flags.split()]))
    speed = Speed(INPUT_LEN / report["ttft_ms"] * 1000, report["decode_tokens_per_s"])
    return speed, report["peak_memory_bytes"]


def memory_bound(config: Json, weight_format: str) -> float:
    """1.15 times the weights, plus the cache in use, plus 300 MB."""
    awq_bytes = 0.5 + 2.5 / AWQ_GROUP  # a group has a 16-bit scale and a 4-bit zero
    weights = sum(
        math.prod(shape) * (awq_bytes if is_quantized(name, weight_format) else 2)
        for name, shape in tensor_shapes(config)
    )
    kv_width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    cache: int = 2 * 2 * kv_width * config["num_hidden_layers"] * (INPUT_LEN + OUTPUT_LEN)
    return 1.15 * weights + cache + 300 * MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanner", type=Path, default=BENCH_DIR.parent / "build" / "bin" / "lanner")
    parser.add_argument(
        "--format", choices=["bf16", "awq"], default="bf16", help="awq is set against Q4_0; heads stay bf16"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not args.lanner.is_file():
        parser.error(f"{args.lanner} does not exist: build it, or name it with --lanner")

    config = json.loads((SHAPE / "config.json").read_text())
    print("llama.cpp:", llama_cpp.llama_print_system_info().decode())
    by_flash_attention: dict[bool, list[Speed]] = {False: [], True: []}
    ours: list[Speed] = []
    peak_memory = 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        write_gguf(config, args.format, path)
        for _ in range(args.rounds):
            for flash, speeds in by_flash_attention.items():
                speeds.append(time_llama_cpp(path, args.threads, flash))
                print(f"  llama.cpp  {speeds[-1]}  flash attention {'on' if flash else 'off'}", flush=True)
            speed, memory = time_lanner(args.lanner, args.format, args.threads)
            ours.append(speed)
            peak_memory = max(peak_memory, memory)
            print(f"  Lanner     {speed}", flush=True)

    settings = [median(speeds) for speeds in by_flash_attention.values()]
    peer = Speed(max(s.prefill for s in settings), max(s.decode for s in settings))
    lanner = median(ours)
    print(f"Medians of {args.rounds}, with llama.cpp's better setting for each phase:")
    print(f"  llama.cpp  {peer}")
    print(f"  Lanner     {lanner}")
    prefill_ratio, decode_ratio = lanner.prefill / peer.prefill, lanner.decode / peer.decode
    print(f"  ratio      prefill {prefill_ratio:7.2f}  decode {decode_ratio:6.2f}")
    bound = memory_bound(config, args.format)
    print(f"Lanner's peak memory: {peak_memory / MB:.0f} MB; the bound is {bound / MB:.0f} MB")
    if prefill_ratio < FLOORS.prefill or decode_ratio < FLOORS.decode or peak_memory > bound:
        sys.exit(f"the ratios must reach {FLOORS.prefill} and {FLOORS.decode}, within the bound on memory")


if __name__ == "__main__":
    main()
