"""Each adapter of a mixed batch against PEFT."""

import copy

import pytest
import safetensors.torch
import torch

from families import tiny_families
from pipeline_probe import StartupError
from quantized_models import LAYOUTS, SIZES
from test_parity import CHUNKED, SCORED, logits_of, random_prompt, reference_logits, row_errors
from tiny_adapters import make_adapter
from tiny_models import VOCAB, edit_config, make_model, rewrite_as_internlm2, save

VARIED = {
    "everywhere": {"r": 16, "lora_alpha": 24},
    "narrow": {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]},
    "stabilized": {"r": 32, "lora_alpha": 8, "use_rslora": True, "target_modules": ["up_proj", "down_proj"]},
    "patterned": {
        "rank_pattern": {"k_proj": 2, "layers.1.mlp.gate_proj": 20},
        "alpha_pattern": {"o_proj": 20},
    },
    "one-layer": {"layers_to_transform": [1], "target_modules": ["o_proj", "gate_proj"], "lora_alpha": 16},
}


def make_adapters(model, folder, settings):
    """PEFT's models by name, with the base under the empty one."""
    made = {
        name: make_adapter(model, folder / name, seed, **settings[name]) for seed, name in enumerate(settings)
    }
    return made | {"": model}


def check_mixed_batch(start, base, models, dtype="bfloat16", as_device=lambda model: model, **engine):
    """No row may be further from float32 than 1.5 times the worst of PEFT's own, rounding alike."""
    paths = {name: str(base.parent / name) for name in models if name}
    # The second round could take the first's pages, and may do so only from its own adapter.
    prompt = random_prompt(70)
    with start(base, adapters=paths, dtype=dtype, **(CHUNKED | {"max_batch_size": 8}), **engine) as pipeline:
        requests = [{"prompt": prompt, "adapter_name": name, **SCORED} for name in models]
        scored = pipeline.batch([request | {"prompt_logprobs": VOCAB} for request in requests])
        again = pipeline.batch(requests)
    for (name, model), *responses in zip(models.items(), scored, again, strict=True):
        assert [(r["error"], r["cached_tokens"]) for r in responses] == [(None, 0), (None, 64)]
        for response in responses:
            tokens = prompt + response["token_ids"][:-1]
            expected = reference_logits(model, tokens)
            tolerance = 1.5 * row_errors(reference_logits(as_device(model), tokens, dtype), expected).max()
            actual = logits_of(response["prompt_logprobs"] + response["logprobs"])
            assert row_errors(actual, expected[-len(actual) :]).max() < tolerance, name
        if name:
            assert row_errors(reference_logits(models[""], tokens), expected).median() > tolerance, name


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    model = make_model("qwen2")
    return save(model, folder / "base"), make_adapters(model, folder, VARIED)


@pytest.mark.parametrize(("tp", "dtype"), [(1, "bfloat16"), (2, "float16")])
def test_ranks_targets_and_scales(start, device, varied, tp, dtype):
    check_mixed_batch(start, *varied, dtype, device=device, tp=tp)


def with_int8_inputs(model):
    """As the CPU rounds them for integer weights, but not for the adapter."""

    def round_inputs(_module, inputs):
        scale = inputs[0].float().abs().amax(-1, keepdim=True) / 127
        return ((inputs[0] / scale).round() * scale).to(inputs[0].dtype)

    rounded = copy.deepcopy(model)
    for name, module in rounded.named_modules():
        if type(module) is torch.nn.Linear and ".layers." in name and "lora_" not in name:
            module.register_forward_pre_hook(round_inputs)
    return rounded


@pytest.mark.parametrize(("layout", "tp"), [("awq", 1), ("gptq-act-order", 1), ("gptq-act-order", 2)])
def test_over_a_quantized_base(start, device, tmp_path, layout, tp):
    twin = make_model("qwen2", **SIZES)
    base = save(twin, tmp_path / "base")
    twin.load_state_dict(LAYOUTS[layout].write(twin, base))
    models = make_adapters(
        twin, tmp_path, {"everywhere": VARIED["everywhere"], "patterned": VARIED["patterned"]}
    )
    as_device = with_int8_inputs if device == "cpu" else copy.copy
    check_mixed_batch(start, base, models, as_device=as_device, device=device, tp=tp)


@pytest.mark.parametrize("tp", [1, 2])
def test_phi3s_fused_modules(start, device, tmp_path, tp):
    model = make_model("phi3", pad_token_id=0)
    models = make_adapters(model, tmp_path, {"all": {}, "qkv": {"r": 4, "target_modules": ["qkv_proj"]}})
    check_mixed_batch(start, save(model, tmp_path / "base"), models, device=device, tp=tp)


@pytest.mark.parametrize(
    ("family", "tp"),
    [
        ("qwen3-next", 2),
        ("qwen3.5", 2),
        ("gpt-oss", 1),
        ("gemma4-shared", 2),
        ("deepseek-v3", 2),
        ("glm4", 1),
    ],
)
def test_other_families(start, device, tmp_path, family, tp):
    model, base = tiny_families.make(family, tmp_path / "base")
    targets = [
        name
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear and ".layers." in name and "kv_b_proj" not in name
    ]
    models = make_adapters(model, tmp_path, {"all": {"target_modules": targets}})
    check_mixed_batch(start, base, models, "float16", device=device, tp=tp)


@pytest.mark.parametrize("tp", [1, 2])
def test_internlm2s_grouped_module(start, device, tmp_path, tp):
    """An adapter of wqkv is one of q, k and v with a shared first matrix."""
    model = make_model()
    rewrite_as_internlm2(save(model, tmp_path / "base"))
    models = make_adapters(model, tmp_path, {"grouped": {"target_modules": ["q_proj", "k_proj", "v_proj"]}})
    tensors = {}
    for index, layer in enumerate(models["grouped"].base_model.model.model.layers):
        parts = [getattr(layer.self_attn, f"{part}_proj") for part in "qkv"]
        shrink = parts[0].lora_A.default.weight.data
        for part in parts:
            part.lora_A.default.weight.data = shrink
        groups = [part.lora_B.default.weight.data.unflatten(0, (2, -1)) for part in parts]
        module = f"base_model.model.model.layers.{index}.attention.wqkv"
        tensors[f"{module}.lora_A.weight"] = shrink
        tensors[f"{module}.lora_B.weight"] = torch.cat(groups, dim=1).flatten(0, 1)
    safetensors.torch.save_file(tensors, tmp_path / "grouped/adapter_model.safetensors")
    edit_config(tmp_path / "grouped", file="adapter_config.json", target_modules=["wqkv"])
    check_mixed_batch(start, tmp_path / "base", models, device=device, tp=tp)


@pytest.mark.parametrize(
    ("settings", "sizes", "cause"),
    [
        ({"use_dora": True}, {}, "(?i)dora"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, {}, "embed_tokens"),
        ({}, {"intermediate_size": 208}, "208"),
        ({}, {"num_hidden_layers": 3}, "layers.2"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(start, tiny_llama, tmp_path, settings, sizes, cause):
    make_adapter(make_model(**sizes), tmp_path, 0, **settings)
    with pytest.raises(StartupError, match=cause) as refusal:
        start(tiny_llama, adapters={"odd": str(tmp_path)})
    assert "the adapter 'odd'" in str(refusal.value)


@pytest.mark.parametrize("method", ["pissa_niter_4", "OLoRA", "astra", "lora_ga"])
def test_a_start_that_changed_the_base_is_refused(start, tiny_llama, tmp_path, method):
    make_adapter(make_model(), tmp_path, 0)
    edit_config(tmp_path, file="adapter_config.json", init_lora_weights=method)
    with pytest.raises(StartupError, match=f'init_lora_weights "{method}"'):
        start(tiny_llama, adapters={"odd": str(tmp_path)})
