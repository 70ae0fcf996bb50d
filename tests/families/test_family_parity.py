"""Each family's logits against transformers', for prompts longer than its window and than a chunk."""

import pytest
import torch
import transformers

from families.tiny_families import FAMILIES
from pipeline.test_parity import (
    SCORED,
    assert_matches,
    check_every_path,
    random_prompt,
    reference_logits,
    row_errors,
)
from pipeline.test_quantized_cache import NOISE, mean_error
from tiny_models import VOCAB


@pytest.mark.parametrize(("dtype", "tp"), [("bfloat16", 1), ("float16", 2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(start, device, tiny, family, dtype, tp):
    model, folder = tiny(family)
    # A delta net resumes only where its state was kept, which is not yet at a first branch.
    branch = 0 if hasattr(model.config, "linear_num_key_heads") else 96
    with start(folder, device=device, dtype=dtype, tp=tp) as pipeline:
        check_every_path(pipeline, model, dtype, hits=(branch, 160, 0))
    assert pipeline.log == ""


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2-moe", {"norm_topk_prob": True}),
        ("qwen3.5", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("gpt-oss", {"swiglu_limit": 100}),
        ("gpt-oss", {"sliding_window": 41}),
        ("gemma3", {"query_pre_attn_scalar": 1800}),
        ("gemma4-shared", {"final_logit_softcapping": 2.2}),
        ("deepseek-v2", {"topk_method": "greedy"}),
        ("deepseek-v3", {"topk_group": 4}),
    ],
)
def test_the_comparison_notices_one_wrong_setting(start, tiny, family, settings):
    model, folder = tiny(family)
    prompt = random_prompt(60)
    with start(folder, dtype="float16", hf_overrides=settings) as pipeline:
        response = pipeline(prompt, prompt_logprobs=VOCAB, **SCORED)
    assert response["error"] is None
    with pytest.raises(AssertionError):
        assert_matches(model, prompt, response, "float16")


@pytest.mark.parametrize("family", ["qwen3-next", "gpt-oss", "gemma4-shared", "deepseek-v3"])
def test_more_ranks_than_heads_or_experts_divide_into(start, device, tiny, family):
    model, folder = tiny(family)
    prompt = random_prompt(70)
    with start(folder, device=device, dtype="float16", tp=5) as pipeline:
        assert_matches(model, prompt, pipeline(prompt, prompt_logprobs=VOCAB, **SCORED), "float16")


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gpt-oss"])
def test_preemption(start, device, tiny, family):
    model, folder = tiny(family)
    prompts = [random_prompt(length, length) for length in (120, 90, 1, 33)]
    with start(folder, device=device, dtype="float16", max_cache_tokens=416) as pipeline:
        responses = pipeline.batch([{"prompt": p, **SCORED, "max_new_tokens": 90} for p in prompts])
        assert pipeline.status["preemptions"] > 0
    for prompt, response in zip(prompts, responses, strict=True):
        assert_matches(model, prompt, response, "float16")


def test_long_rope_switches_for_the_whole_sequence(start, device, tiny):
    model, folder = tiny("phi4-mini")  # trained on 192 tokens
    prompt = random_prompt(230)
    with start(folder, device=device, dtype="float16") as pipeline:
        assert_matches(model, prompt, pipeline(prompt, prompt_logprobs=VOCAB, **SCORED), "float16")
        grown = pipeline(prompt[:187], **SCORED)
    assert grown["cached_tokens"] == 0
    # The sixth token is the last that follows at most 192.
    before = grown | {key: grown[key][:6] for key in ("token_ids", "logprobs")}
    assert_matches(model, prompt[:187], before, "float16")
    assert_matches(model, prompt[:187], grown | {"logprobs": grown["logprobs"][6:]}, "float16")


@torch.no_grad()
def error_of_noisy_cache(model, prompt, noise):
    """Norms after each branch make some families far more sensitive than others, so transformers is asked."""
    generator = torch.Generator().manual_seed(0)

    def shake(x):
        return x + noise * x.square().mean(-1, keepdim=True).sqrt() * torch.randn(
            x.shape, generator=generator
        )

    class NoisyCache(transformers.DynamicCache):
        def update(self, keys, values, *arguments, **options):
            return super().update(shake(keys), shake(values), *arguments, **options)

    noisy = model(torch.tensor([prompt]), past_key_values=NoisyCache(config=model.config)).logits[0]
    return row_errors(noisy, reference_logits(model, prompt)).mean()


@pytest.mark.parametrize(
    ("family", "policy"), [("gpt-oss", "fp8"), ("gemma4-shared", "8"), ("qwen3.5", "8"), ("glm4", "8")]
)
def test_a_quantized_cache_costs_only_its_rounding(start, device, tiny, family, policy):
    model, folder = tiny(family)
    prompt = random_prompt(150)
    with start(folder, device=device, dtype="float16", quant_policy=policy) as pipeline:
        error = mean_error(model, prompt, pipeline(prompt, prompt_logprobs=VOCAB, **SCORED))
    assert NOISE[policy] / 4 < error < 1.5 * error_of_noisy_cache(model, prompt, NOISE[policy])


def test_a_policy_that_latents_ignore_is_warned_of(start, tiny):
    with start(tiny("deepseek-v3")[1], quant_policy="4") as pipeline:
        pass
    assert "--quant-policy has no effect" in pipeline.log
