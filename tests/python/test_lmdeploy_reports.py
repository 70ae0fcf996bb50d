"""Runs the scripts in reports/ as they are. A GPU gets the real shapes, and a CPU a tiny model."""

import functools
import random
import re
import runpy
from pathlib import Path

import pytest
import torch

import lmdeploy
import tiny_models
import tiny_vision_models
from python_helpers import ROOT, worker_pids

MIB = 1 << 20


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    folder = tiny_vision_models.make("internvl", tmp_path_factory.mktemp("internvl")).folder
    # Random weights would otherwise run to the default 512 tokens.
    tiny_models.edit_config(folder, file="generation_config.json", eos_token_id=list(range(0, 256, 4)))
    return folder


@pytest.fixture
def run_report(device, tiny_folder, tmp_path, monkeypatch):
    """Runs a script among its model and pictures, and gives its variables."""

    def run(script, model, shape, pictures, on_print, **gpu_options):
        is_gpu = device == "cuda"
        (tmp_path / model).symlink_to(ROOT / "bench" / "shapes" / shape if is_gpu else tiny_folder)
        for i in range(pictures):
            size = (640, 480) if is_gpu else (112, 56)
            tiny_vision_models.picture(*size, seed=i).save(tmp_path / f"{i}.jpg")
        # On CPU the cache takes memory as it fills, so it is kept small.
        options = (
            {"load_format": "dummy", **gpu_options} if is_gpu else {"threads": 1, "max_cache_tokens": 8192}
        )
        monkeypatch.setattr(
            lmdeploy, "pipeline", functools.partial(lmdeploy.pipeline, device=device, **options)
        )
        monkeypatch.chdir(tmp_path)
        return runpy.run_path(str(Path(__file__).parent / "reports" / script), {"print": on_print})

    return run


def resident_bytes(pid):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def check_answered(responses):
    assert {response.finish_reason for response in responses} <= {"stop", "length"}, responses
    assert [response.index for response in responses] == list(range(len(responses)))


def test_image_batches_beside_pytorch(run_report, device):
    others = worker_pids()
    memory = []

    def note(printed):
        check_answered(printed if isinstance(printed, list) else [printed])
        assert "finish_reason" in str(printed)
        (worker,) = worker_pids() - others
        gpu = -torch.cuda.mem_get_info()[0] if device == "cuda" else 0
        memory.append((resident_bytes("self"), resident_bytes(worker), gpu))

    variables = run_report("image_batches.py", "InternVL2-1B", "internvl2-1b", 800, note)
    with variables["pipe"] as pipe:
        assert len(memory) == 101 and not pipe.backend_config.eager_mode
        # A leak raises even the least of many readings, which the allocator's own ups and downs do not.
        # Keeping the tiles of the 60 batches between would take 13 MiB on CPU, and 3.5 GiB on a GPU.
        bound = (256 if device == "cuda" else 6) * MIB
        for readings in zip(*memory, strict=True):
            assert min(readings[-20:]) - min(readings[20:40]) < bound, readings

        chance = random.Random(0)
        brief = lmdeploy.GenerationConfig(max_new_tokens=4)
        for size in range(1, 33):
            images = [
                [f"{chance.randrange(800)}.jpg" for _ in range(chance.randrange(3))] for _ in range(size)
            ]
            check_answered(pipe([("描述", some) if some else "你好" for some in images], brief))
        assert pipe.stats()["pages_in_use"] == 0
        if device == "cuda":
            assert -torch.cuda.mem_get_info()[0] <= memory[20][2]


def test_one_image_and_a_large_model(run_report):
    printed = []
    variables = run_report(
        "large_model.py", "InternVL2-40B-AWQ", "internvl2-40b", 1, printed.append, model_format="awq"
    )
    with variables["pipe"] as pipe:
        check_answered([variables["response"]])
        assert printed == [variables["response"].text]
        assert pipe.info["session_len"] == 8192
        assert variables["response"].input_token_len > pipe("describe this image").input_token_len


def test_a_model_that_does_not_fit_is_refused_with_figures(device):
    others = worker_pids()
    with pytest.raises(MemoryError, match=r"does not fit on .*: weights take [\d.]+ [GT]iB.* short"):
        lmdeploy.pipeline(
            ROOT / "bench" / "shapes" / "internvl2-40b",
            device=device,
            load_format="dummy",
            hf_overrides={"intermediate_size": 1 << 20},
        )
    assert worker_pids() == others
