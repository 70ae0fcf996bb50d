"""Quantized experts, delta nets and latent attention, against transformers running the dequantized twin."""

import dataclasses
import json
import re
import shutil
import subprocess

import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import packers
from families import tiny_families
from pipeline.pipeline_probe import Pipeline, StartupError
from pipeline.test_parity import CHUNKED, SCORED, check_every_path, logits_of, random_prompt
from quantized_models import LAYOUTS, is_decoder_linear, pack_folder
from test_quantized_parity import assert_matches_twin, assert_runs_like
from tiny_models import edit_config, edit_weights


def is_quantized_in_releases(name):
    return is_decoder_linear(name) and not re.search(r"gate\.weight|conv1d|in_proj_(a|b|ba)\.", name)


def pack(folder, layout):
    edit_config(folder, quantization_config=layout.config)
    return pack_folder(folder, layout.packer, is_quantized_in_releases)


@pytest.mark.parametrize(
    ("family", "name", "tp"),
    [
        ("mixtral", "awq-32", 1),
        ("qwen2-moe", "gptq-v2-asymmetric", 2),
        ("qwen3-moe", "fp8-block", 1),
        ("qwen3-next", "awq-32", 2),
        ("deepseek-v3", "fp8-block", 2),
        ("phi3", "awq-32", 2),
        ("glm4", "gptq-v2-asymmetric", 2),
        ("gemma3", "awq-32", 1),
    ],
)
def test_family(bin_dir, device, tmp_path, family, name, tp):
    _, folder = tiny_families.make(family, tmp_path / "packed", intermediate_size=256)
    plain = shutil.copytree(folder, tmp_path / "plain")
    twins = pack(folder, LAYOUTS[name])
    edit_weights(plain, lambda _: {key: value.float().contiguous() for key, value in twins.items()})
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    twin = transformers.AutoModelForCausalLM.from_pretrained(plain, **eager)
    assert_runs_like(bin_dir, device, twin, folder, LAYOUTS[name], "bfloat16", tp=tp)


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_fp8_experts(bin_dir, device, tmp_path, transposed):
    model, folder = tiny_families.make("qwen3-moe", tmp_path, hidden_size=256, moe_intermediate_size=192)

    def convert(tensors):
        tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
        for name, weight in model.named_parameters():
            if weight.ndim == 3:
                stored = weight.data.mT if transposed else weight.data
                parts, twins = zip(
                    *(packers.one_byte(one, (128, 128), "scale") for one in stored), strict=True
                )
                stored.copy_(torch.stack(twins))
                tensors[name] = torch.stack([part["weight"] for part in parts]).contiguous()
                tensors[f"{name}_scale_inv"] = torch.stack([part["scale"] for part in parts]).contiguous()
        return tensors

    edit_weights(folder, convert)
    edit_config(folder, quantization_config=LAYOUTS["fp8-block"].config)
    assert_runs_like(bin_dir, device, model, folder, LAYOUTS["fp8-block"], "bfloat16", tp=2)


def test_symmetric_gptq_whose_zeros_are_not_offset(bin_dir, device, model, folder):
    """As Qwen3.5's releases are: they name no format, and leave modules out with `dynamic`."""
    layout = LAYOUTS["gptq-v2"]
    config = {key: value for key, value in layout.config.items() if key != "checkpoint_format"}
    config["dynamic"] = {"lm_head": {}, "-:.*mtp.*": {}}
    assert_matches_twin(
        bin_dir, device, model, folder, dataclasses.replace(layout, config=config), "bfloat16"
    )


def test_a_forecast_counts_excluded_modules_in_16_bits(bin_dir, folder):
    def weight_bytes(**settings):
        edit_config(folder, quantization_config=LAYOUTS["gptq"].config | settings)
        plan = subprocess.check_output([bin_dir / "lanner", "plan", folder, "--gpu-memory=8GiB", "--json"])
        return json.loads(plan)["ranks"][0]["weights_bytes"]

    without_attention = weight_bytes(dynamic={"-:.*attn.*": {}})
    assert without_attention > weight_bytes() == weight_bytes(ignore=["mlp.gate", "re:(?P<python>only)"])
    assert without_attention == weight_bytes(modules_to_not_convert=["self_attn"])
    assert without_attention == weight_bytes(ignore=["re:.*_attn", "lm_head"])


def test_experts_in_act_order_are_refused(bin_dir, tmp_path):
    _, folder = tiny_families.make("qwen3-moe", tmp_path, intermediate_size=256)
    edit_config(folder, quantization_config=LAYOUTS["gptq-8-act-order"].config)
    pack_folder(folder, LAYOUTS["gptq-8-act-order"].packer, is_quantized_in_releases)
    with pytest.raises(StartupError, match="act-order"):
        Pipeline(bin_dir, folder)


def pack_mxfp4(weight):
    """From [experts, inputs, outputs], which is rounded only roughly."""
    groups = weight.transpose(1, 2).unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1) / 6).log2().ceil().clamp(min=-127)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scaled = groups.double() / 2 ** exponents[..., None].double()
    codes = ((scaled.abs()[..., None] - magnitudes).abs().argmin(-1) + 8 * (scaled < 0)).to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous(), (exponents + 127).to(
        torch.uint8
    ).contiguous()


@pytest.fixture
def gpt_oss(tmp_path):
    model, folder = tiny_families.make("gpt-oss", tmp_path, intermediate_size=256)

    def convert(tensors):
        for name, weight in model.named_parameters():
            if weight.ndim == 3:
                blocks, scales = pack_mxfp4(tensors.pop(name))
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
        return tensors

    edit_weights(folder, convert)
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return model, folder


@pytest.mark.parametrize("tp", [1, 3])
def test_mxfp4(bin_dir, device, gpt_oss, tp):
    model, folder = gpt_oss
    with Pipeline(bin_dir, folder, device=device, tp=tp, **CHUNKED) as pipeline:
        check_every_path(pipeline, model, "bfloat16")
    assert pipeline.log == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, name: {k: v for k, v in tensors.items() if k != name}, "lacks the tensor"),
        (lambda tensors, name: tensors | {name: tensors[name][:, :8].contiguous()}, "config.json implies"),
    ],
)
def test_damaged_mxfp4_is_named(bin_dir, gpt_oss, change, message):
    name = "model.layers.1.mlp.experts.down_proj_scales"
    edit_weights(gpt_oss[1], lambda tensors: change(tensors, name))
    with pytest.raises(StartupError, match=message) as error:
        Pipeline(bin_dir, gpt_oss[1])
    assert name in str(error.value)


@pytest.mark.parametrize(("family", "model_format"), [("qwen3-moe", "awq"), ("gpt-oss", "mxfp4")])
def test_dummy_experts_generate(bin_dir, device, tmp_path, family, model_format):
    _, folder = tiny_families.make(family, tmp_path, intermediate_size=256)
    with Pipeline(bin_dir, folder, device=device, load_format="dummy", model_format=model_format) as pipeline:
        response = pipeline(random_prompt(40), **SCORED)
    assert (response["error"], len(response["token_ids"])) == (None, 12)
    assert logits_of(response["logprobs"]).std() > 0.1
