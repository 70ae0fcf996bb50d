"""`lanner lite` on models with experts, delta nets, latent attention or norms that add one."""

import json
import math
import random

import pytest
import safetensors.torch
import tokenizers
import torch

from families import tiny_families
from pipeline.pipeline_probe import Pipeline
from pipeline.test_parity import SCORED, logits_of, random_prompt, reference_logits
from tiny_embedders import save_embedder
from tiny_models import edit_weights

SMALL = ["--calib-samples=4", "--calib-seqlen=64"]
LINE = "".join(random.Random(0).choices("abcdefghijklmnop", k=60)) + "\n"


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("".join(random.Random(1).choices("abcdefghijklmnop   \n", k=4000)))
    return path


def names_in(folder):
    return {name for path in folder.glob("*.safetensors") for name in safetensors.torch.load_file(path)}


def unquantized_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]


@pytest.mark.parametrize(
    ("family", "command"),
    [
        ("qwen2-moe", "auto_awq --w-group-size=32"),
        ("qwen3-next", "auto_gptq --w-group-size=32 --w-bits=8"),
        ("qwen3.5-moe", "smooth_quant"),
        ("gemma4-moe", "smooth_quant"),
        ("deepseek-v3", "smooth_quant"),
        ("gemma4-shared", "auto_gptq --w-group-size=32 --w-bits=8"),
        ("phi3", "smooth_quant"),
        ("glm4", "smooth_quant"),
        ("gemma3", "smooth_quant"),
    ],
)
def test_the_quantized_model_stays_close(lite, bin_dir, tmp_path, text, family, command):
    model, folder = tiny_families.make(family, tmp_path / "model", intermediate_size=256)
    lite(*command.split(), folder, "--calib-dataset", text, *SMALL)
    if family == "gemma4-shared":
        assert any(".4.per_layer_projection.scale" in name for name in names_in(lite.output))
    elif family in ("phi3", "glm4", "gemma3"):
        assert "model.layers.1.mlp.down_proj.scale" in names_in(lite.output)
    else:
        assert any(".experts.1.down_proj.scale" in name for name in names_in(lite.output))
        assert any(name.endswith(("mlp.gate", "router.proj")) for name in unquantized_in(lite.output))

    prompt = random_prompt(70)
    with Pipeline(bin_dir, lite.output) as pipeline:
        actual = logits_of(
            pipeline(prompt, prompt_logprobs=model.config.vocab_size, **SCORED)["prompt_logprobs"]
        )
    assert pipeline.log == ""
    expected = reference_logits(model, prompt[:-1]).log_softmax(-1)
    divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
    # An unrelated model is about a nat away.
    assert 0 < divergence < (0.2 if "awq" in command else 0.02)


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gpt-oss", "gemma3", "gemma4-shared", "deepseek-v2"])
def test_compare_finds_the_perplexity_of_transformers(lite, tmp_path, family):
    model, folder = tiny_families.make(family, tmp_path / "model", intermediate_size=256)
    (tmp_path / "line.txt").write_text(LINE)
    ids = torch.tensor([tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(LINE).ids])
    loss = torch.nn.functional.cross_entropy(reference_logits(model, ids[0].tolist())[:-1], ids[0, 1:])
    found = lite.compare(folder, folder, "--dataset", tmp_path / "line.txt", "--quant-policy=8")
    assert found["original_perplexity"] == pytest.approx(math.exp(loss), rel=0.01)
    assert found["kl_divergence"] < 0.01


def test_calibrate_names_a_split_module_once(lite, tmp_path, text):
    _, folder = tiny_families.make("qwen3.5", tmp_path / "model", intermediate_size=256)
    lite("calibrate", folder, "--calib-dataset", text, *SMALL)
    assert "model.layers.1.self_attn.q_proj.absmax" in names_in(lite.output)


@pytest.mark.parametrize(("family", "module"), [("qwen3.5", "mtp"), ("deepseek-v3", "model.layers.2")])
def test_a_head_that_the_model_does_without_is_kept(lite, tmp_path, family, module):
    _, folder = tiny_families.make(family, tmp_path / "model", intermediate_size=256)
    edit_weights(folder, lambda tensors: tensors | {f"{module}.fc.weight": torch.ones(8, 8)})
    lite("auto_awq", folder, "--calib-samples=0", "--w-group-size=32")
    assert f"{module}.fc.weight" in names_in(lite.output)
    assert module in unquantized_in(lite.output)


def test_an_embedder_stays_one(lite, bin_dir, tmp_path, text):
    folder = save_embedder(tmp_path / "model", pooling="mean", intermediate_size=256)
    assert "KL divergence" not in lite("smooth_quant", folder, "--calib-dataset", text, *SMALL)

    def embedding(model):
        with Pipeline(bin_dir, model) as pipeline:
            return torch.tensor(pipeline(random_prompt(40), embed=True)["embedding"])

    # Both have the length 1. Another pooling, or none, would be far off.
    assert embedding(folder) @ embedding(lite.output) > 0.99


def test_gpt_oss_is_refused(lite, tmp_path):
    _, folder = tiny_families.make("gpt-oss", tmp_path / "model", intermediate_size=256)
    assert "gate_up_proj" in lite.error("auto_awq", folder, "--calib-samples=0", "--w-group-size=32")
