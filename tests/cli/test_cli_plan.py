"""`lanner plan`, on the shapes of real models, and its agreement with start-up."""

import json
import re
from pathlib import Path

import pytest

from server.running_server import DUMMY

SHAPES = Path(__file__).resolve().parents[2] / "bench" / "shapes"
GIB = 1 << 30
PARTS = ["weights_bytes", "vision_bytes", "workspace_bytes", "graphs_bytes", "cache_bytes"]


@pytest.fixture
def plan(lanner):
    def run(shape, flags):
        result = lanner("plan", SHAPES / shape, "--json", *flags.split())
        report = json.loads(result.stdout)
        assert result.returncode == (0 if report["fits"] else 1)
        return report | {"error": result.stderr}

    return run


def test_the_parts_add_up_and_match_the_shape(plan):
    report = plan("llama-3.1-8b", "--gpu-memory 80GiB")
    (rank,) = report["ranks"]
    assert sum(rank[part] for part in PARTS) == rank["total_bytes"] < rank["free_bytes"] < 80 * GIB
    assert rank["weights_bytes"] == pytest.approx(2 * 8_030_261_248, rel=1e-4)
    # Keys and values of 32 layers and 8 heads of 128, and the token's id.
    assert rank["cache_bytes"] == report["cache_tokens"] * (2 * 32 * 8 * 128 * 2 + 4)
    assert (report["session_len"], report["shortfall_bytes"], report["suggestions"]) == (131072, 0, [])
    assert rank["graphs_bytes"] > 0 == rank["vision_bytes"]


def test_ranks_share_the_weights_and_the_cache(plan):
    one, four = (plan("internvl2-8b", f"--gpu-memory 80GiB --tp {tp}") for tp in (1, 4))
    assert len(four["ranks"]) == 4 and four["cache_tokens"] > 4 * one["cache_tokens"]
    for part in ("weights_bytes", "vision_bytes"):
        assert sum(rank[part] for rank in four["ranks"]) == pytest.approx(one["ranks"][0][part], rel=0.12)
    crowded = plan("internvl2-8b", "--gpu-memory 80GiB --tp 4 --devices 0,0,0,0")
    assert sum(rank["total_bytes"] for rank in crowded["ranks"]) < 80 * GIB


def test_replicas_share_the_device_that_they_are_on(plan):
    alone, apart, together, mixed = (
        plan("llama-3.1-8b", f"--gpu-memory 80GiB {flags}")
        for flags in ("", "--dp 2", "--dp 2 --devices 0,0", "--dp 3 --devices 0,1,1")
    )
    assert apart == alone | {"replicas": 2} and mixed == together | {"replicas": 3}
    # The other replica's context takes 512 MiB.
    assert together["ranks"][0]["free_bytes"] == (alone["ranks"][0]["free_bytes"] - GIB // 2) // 2


def test_a_40b_vision_model_just_fits_80_gib_with_smaller_steps(plan):
    report = plan("internvl2-40b", "--gpu-memory 80GiB --session-len 8192")
    (rank,) = report["ranks"]
    assert rank["weights_bytes"] + rank["vision_bytes"] == pytest.approx(74.6 * GIB, rel=0.005)
    assert report["fits"] and report["session_len"] == 8192 > report["max_prefill_token_num"]


def test_a_70b_model_in_4_bits_fits_two_cards_of_24_gib(plan):
    flags = "--gpu-memory 24GiB --gpu-capability 8.9 --tp 2"
    flags += " --session-len 8192 --model-format awq --quant-policy 4"
    assert plan("llama-2-70b", flags)["fits"]


def test_volta_plans_for_float16(plan):
    assert plan("internvl2-40b", "--gpu-memory 32GiB --gpu-capability 7.0 --tp 8")["dtype"] == "float16"


@pytest.mark.parametrize(
    ("shape", "flags", "expected"),
    [
        ("llama-2-70b", "--gpu-memory 80GiB", ["--tp 2", "--model-format awq"]),
        ("llama-2-70b", "--gpu-memory 32GiB", ["--tp 5"]),
        ("llama-2-70b", "--gpu-memory 24GiB", ["--tp 7", "--model-format awq --tp 2"]),
        (
            "llama-3.1-8b",
            "--gpu-memory 24GiB --session-len 65536",
            ["--tp 2", "--quant-policy 8", "--session-len", "--model-format awq"],
        ),
        ("llama-3.1-8b", "--gpu-memory 16GiB --devices 3", ["--tp 2 --devices 3,4"]),
        ("llama-3.1-8b", "--gpu-memory 16GiB --dp 2", ["--tp 2"]),
        ("llama-3.1-8b", "--gpu-memory 24GiB --dp 2 --devices 0,0", ["--model-format awq"]),
        ("qwen2.5-7b", "--gpu-memory 24GiB --cache-max-entry-count 0.01", ["--cache-max-entry-count 0.8"]),
    ],
)
def test_every_suggestion_fits(plan, shape, flags, expected):
    report = plan(shape, flags)
    assert not report["fits"] and report["shortfall_bytes"] > 0
    suggested = [" ".join(suggestion["flags"]) for suggestion in report["suggestions"]]
    assert all(any(option.startswith(start) for option in suggested) for start in expected), suggested
    for option, suggestion in zip(suggested, report["suggestions"], strict=True):
        assert f"`{option}`" in report["error"]
        followed = plan(shape, f"{flags} {option}")
        assert followed["fits"] and followed["cache_tokens"] == suggestion["cache_tokens"]


def test_the_table(lanner):
    result = lanner("plan", SHAPES / "internvl2-8b", "--gpu-memory=24GB", "--tp=2")
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"rank +weights +vision +workspace +graphs +cache +total +free\n", result.stdout)
    assert re.search(r"^ +1( +[\d.]+ [MG]iB){7}$", result.stdout, re.MULTILINE)
    assert re.search(r"Tokens in the cache +\d+", result.stdout)


def test_spellings_of_a_size(plan):
    reports = [
        plan("qwen2.5-0.5b", f"--gpu-memory {size}") for size in ("24GiB", "24g", "24576MiB", "24.0GB")
    ]
    assert all(report == reports[0] for report in reports)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--gpu-memory 80", 2, "such as 80GiB"),
        ("--gpu-memory GiB", 2, "such as 80GiB"),
        ("--gpu-memory 1.2.3GiB", 2, "'1.2.3'"),
        ("--gpu-memory 80GiB --gpu-capability 6.1", 1, "need 7.0"),
        ("--gpu-memory 80GiB --dp 2 --devices 0", 1, "--devices names 1 of the 2 GPUs"),
        ("--gpu-memory 80GiB --device cpu", 1, "contradicts"),
        ("--gpu-memory 80GiB --model-format zip", 1, "--model-format"),
    ],
)
def test_bad_flags(lanner, flags, status, cause):
    result = lanner("plan", SHAPES / "qwen2.5-0.5b", *flags.split())
    assert (result.returncode, result.stdout) == (status, "") and cause in result.stderr


@pytest.mark.parametrize(
    "flags", ["", "--tp=2 --quant-policy=8 --max-prefill-token-num=64", "--dp=2 --threads=4"]
)
def test_start_up_makes_the_same_plan(lanner, device, tiny_vision_shape, flags):
    flags = [*DUMMY, f"--device={device}", "--devices=0,0", "--max-cache-tokens=65536", *flags.split()]
    flags += ["--max-batch-size=64"]
    ranks = json.loads(lanner("plan", tiny_vision_shape, "--json", *flags).stdout)["ranks"]
    log = lanner("chat", tiny_vision_shape, "--log-level=INFO", *flags).stderr
    started = re.search(r"weights (\S+) MiB, workspace (\S+) MiB, cache (\S+) MiB", log).groups()
    for figure, parts in zip(started, (PARTS[:2], PARTS[2:4], PARTS[4:]), strict=True):
        planned = sum(rank[part] for rank in ranks for part in parts) / (1 << 20)
        assert figure == f"{planned:.{2 if planned < 10 else 0}f}"


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_start_up_suggests_no_ranks_for_replicas_whose_gpus_are_named(lanner, device):
    flags = [*DUMMY, f"--device={device}", "--dp=2", "--devices=0,0"]
    result = lanner("chat", SHAPES / "llama-2-70b", *flags)
    assert result.returncode == 1 and "the model does not fit" in result.stderr
    assert "--tp" not in result.stderr


def test_start_up_shrinks_a_workspace_that_no_machine_holds(lanner, tiny_shape):
    flags = ["--hf-overrides.intermediate_size=1048576", "--hf-overrides.num_hidden_layers=1"]
    result = lanner("chat", tiny_shape, *DUMMY, *flags, "--max-prefill-token-num=131072", "--session-len=64")
    assert result.returncode == 0
    assert re.search(r"a step is held to \d+ tokens and 1 sequences, instead of 131072", result.stderr)
