"""`lanner bench` and the script that runs the standard workloads."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from server.running_server import DUMMY, TINY_CONFIG, TINY_VISION_CONFIG, Server

BENCH_DIR = Path(__file__).resolve().parents[2] / "bench"
LOAD = ["--input-len=70", "--output-len=9", "--concurrency=3", "--num-prompts=7", "--json"]


def check_figures(result):
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["output_tokens"], report["cached_tokens"], report["warmup_prompts"]) == (63, 0, 3)
    assert report["output_tokens_per_s"] == pytest.approx(63 / report["duration_s"])
    assert 0 < report["ttft_ms"] < 1000 * report["duration_s"]
    return report


def test_in_process(lanner, tiny_shape):
    report = check_figures(lanner("bench", tiny_shape, *DUMMY, *LOAD))
    assert report["decode_tokens_per_s"] > 0
    # Three requests of two pages, each 64 tokens of keys and values in two layers.
    assert 0 < report["peak_cache_bytes"] <= 3 * 2 * 64 * 2 * 2 * 64 * 4 < report["peak_memory_bytes"]


def test_repeats_share_a_warm_up_and_no_prompt(lanner, tiny_shape):
    lines = lanner("bench", tiny_shape, *DUMMY, *LOAD, "--seed=5", "--repeats=3").stdout.splitlines()
    fields = ("seed", "warmup_prompts", "output_tokens", "cached_tokens")
    assert [[json.loads(line)[name] for name in fields] for line in lines] == [
        [5, 3, 63, 0],
        [6, 0, 63, 0],
        [7, 0, 63, 0],
    ]


def test_one_token_has_no_decode_rate(lanner, tiny_shape):
    figures = lanner("bench", tiny_shape, *DUMMY, "--output-len=1").stdout.split()
    assert "ttft_ms" in figures and "decode_tokens_per_s" not in figures


def test_load_must_fit_the_session(lanner, tiny_shape):
    result = lanner("bench", tiny_shape, *DUMMY, *LOAD, "--session-len=75")
    assert result.returncode == 1 and "session of 75" in result.stderr


def test_url(lanner, bin_dir, tiny_shape):
    with Server(bin_dir, tiny_shape, *DUMMY, "--api-keys=key", "--session-len=96") as server:

        def bench(*flags):
            return lanner("bench", "m", "--url", server.url + "/v1/", "--vocab-size=512", *LOAD, *flags)

        assert check_figures(bench("--api-key=key"))["peak_memory_bytes"] is None
        for flags, cause in [
            ([], "status 401"),
            (["--api-key=key", "--output-len=40"], "26 tokens instead of 40"),
        ]:
            result = bench(*flags)
            assert (result.returncode, result.stdout) == (1, "") and cause in result.stderr


def test_images(lanner, bin_dir, tiny_vision_shape):
    model = [*DUMMY, "--chat-template=base"]
    with Server(bin_dir, tiny_vision_shape, *model) as server:
        for target in ([tiny_vision_shape, *model], ["m", "--url", server.url]):
            report = check_figures(lanner("bench", *target, *LOAD, "--image-size=64x48"))
            assert report["images_per_s"] == pytest.approx(7 / report["duration_s"])
            assert report["input_tokens"] == 7 * (70 + len("<img></img>\n") + 13 * 4)
    assert lanner("bench", tiny_vision_shape, "--image-size=640").returncode == 2


@pytest.mark.parametrize("shape", sorted((BENCH_DIR / "shapes").iterdir()), ids=lambda path: path.name)
def test_shapes_load_when_shrunk(lanner, shape):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": 512}
    heads = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    overrides, flags = sizes | heads, []
    if "vision_config" in json.loads((shape / "config.json").read_text()):
        tower = TINY_VISION_CONFIG["vision_config"]
        overrides = {"llm_config": overrides, "vision_config": tower, "force_image_size": tower["image_size"]}
        flags = ["--image-size=64x48", "--no-enable-prefix-caching"]
    check_figures(lanner("bench", shape, *DUMMY, *LOAD, *flags, "--hf-overrides", json.dumps(overrides)))


def test_run_image_workloads(bin_dir, tiny_vision_shape):
    options = ["--lanner", bin_dir / "lanner", "--shape", tiny_vision_shape, "--repeats=1"]
    flags = ["--device=cpu", "--threads=1", "--num-prompts=3"]
    command = [sys.executable, BENCH_DIR / "run_workloads.py", *options, "--", *flags]
    workloads = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["workloads"]
    assert {name: result["figure"] for name, result in workloads.items()} == {
        "F": "ttft_ms",
        "G": "images_per_s",
    }
    assert all(result["runs"][0]["image_size"] == "640x480" for result in workloads.values())


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3"])
def test_run_workloads(bin_dir, tmp_path, family):
    names = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower(), "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG | names))
    options = ["--lanner", bin_dir / "lanner", "--shape", tmp_path, "--repeats=2", "--workloads", "A", "E"]
    command = [sys.executable, BENCH_DIR / "run_workloads.py", *options, "--", "--device=cpu", "--threads=1"]
    workloads = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["workloads"]
    for name, load_format in [("A", "dummy"), ("E", "auto")]:
        result = workloads[name]
        assert result["median"] == pytest.approx(sum(run[result["figure"]] for run in result["runs"]) / 2)
        assert {(run["load_format"], run["prefix_caching"]) for run in result["runs"]} == {
            (load_format, False)
        }
