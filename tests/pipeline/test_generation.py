"""Sampling settings, stops and refusals, through the whole engine."""

import collections
import functools
import random

import pytest
import tokenizers
import torch
import transformers

from tiny_models import EOS, VOCAB, edit_config, edit_weights, make_model, save

PROMPT = "The lanner falcon hunts"
LONG = {"max_new_tokens": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def pipeline(start, device, tiny_llama):
    with start(tiny_llama, device=device, dtype="float16") as started:
        yield started


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return tokenizers.Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))


@pytest.fixture(scope="module")
def letters(tokenizer):
    """Settings that make the model write a seeded string of a, b and c."""
    bias = {tokenizer.token_to_id(c): 50 for c in "abc"}
    return {"logit_bias": bias, "do_sample": True, "temperature": 2, "random_seed": 1, "max_new_tokens": 80}


def test_answers_are_the_same_alone_in_a_batch_and_from_the_cache(start, device, tiny_llama):
    start = functools.partial(start, device=device, deterministic=device == "cuda")
    rng = random.Random(0)
    requests = [
        {"prompt": rng.choices(range(VOCAB), k=rng.randint(1, 200)), "logprobs": 3, **LONG}
        | {"do_sample": i % 2 == 1, "random_seed": i, "repetition_penalty": 1.3}
        for i in range(32)
    ]

    def answers(responses):
        return [(response["token_ids"], response["logprobs"]) for response in responses]

    with start(tiny_llama, enable_prefix_caching=False, threads=1) as pipeline:
        alone = answers(pipeline(**request) for request in requests)
    with start(tiny_llama, max_prefill_token_num=37, threads=3) as pipeline:
        assert answers(pipeline.batch(requests)) == alone
        again = pipeline.batch(requests)
        assert answers(again) == alone
        assert any(response["cached_tokens"] for response in again)
    with start(tiny_llama, max_cache_tokens=512, cache_block_seq_len=32) as pipeline:
        assert answers(pipeline.batch(requests)) == alone
        assert pipeline.status["preemptions"] > 0


def test_a_seed_repeats_and_no_seed_does_not(pipeline):
    def sample(**seed):
        return pipeline(PROMPT, do_sample=True, temperature=1.5, **seed, **LONG)["token_ids"]

    assert sample(random_seed=2**64 - 1) == sample(random_seed=2**64 - 1) != sample(random_seed=5)
    assert sample() != sample()


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_limiting_settings_are_greedy(pipeline, settings):
    greedy = pipeline(PROMPT, repetition_penalty=5, **LONG)
    assert pipeline(PROMPT, do_sample=True, **settings, **LONG)["token_ids"] == greedy["token_ids"]


def test_draws_come_from_the_tokens_that_transformers_keeps(pipeline):
    settings = {"temperature": 0.7, "top_k": 12, "top_p": 0.8, "min_p": 0.1}
    top = pipeline(PROMPT, max_new_tokens=1, logprobs=VOCAB)["logprobs"][0]["top"]
    scores = torch.tensor([[logprob for _, logprob in sorted(top)]])
    warpers = ["Temperature", "TopK", "TopP", "MinP"]
    for warper, value in zip(warpers, settings.values(), strict=True):
        scores = getattr(transformers, f"{warper}LogitsWarper")(value)(None, scores)
    request = {"prompt": PROMPT, "do_sample": True, "max_new_tokens": 1, "ignore_eos": True, **settings}
    responses = pipeline.batch([request | {"random_seed": seed} for seed in range(600)])
    assert {r["token_ids"][0] for r in responses} == set(scores[0].isfinite().nonzero().flatten().tolist())


def test_penalties(pipeline, tokenizer):
    penalties = {"repetition_penalty": 1.4, "presence_penalty": 0.3, "frequency_penalty": 0.2}
    response = pipeline(PROMPT, do_sample=True, temperature=0, **penalties, **LONG)
    prompt = tokenizer.encode(PROMPT).ids
    with torch.no_grad():
        logits = make_model()(torch.tensor([prompt + response["token_ids"]])).logits[0, len(prompt) - 1 :]
    for step, chosen in enumerate(response["token_ids"]):
        output = response["token_ids"][:step]
        penalize = transformers.RepetitionPenaltyLogitsProcessor(1.4)
        row = penalize(torch.tensor([prompt + output]), logits[step][None])[0]
        for token, times in collections.Counter(output).items():
            row[token] -= 0.3 + 0.2 * times
        assert row[chosen] > row.max() - 0.02  # float16's error in a logit is a tenth of that


def test_stop_strings_match_across_tokens(pipeline, letters):
    text = pipeline(PROMPT, **letters)["text"]
    stop = text[30:36]
    cut = text.index(stop)
    stopped = pipeline(PROMPT, stop_words=["zz", stop], **letters)
    assert (stopped["text"], stopped["finish_reason"]) == (text[:cut], "stop")
    kept = pipeline(PROMPT, stop_words=[stop], include_stop_str_in_output=True, **letters)
    assert kept["text"] == text[:cut] + stop
    assert pipeline(PROMPT, stop_words=[text[-3:] + "z", ""], **letters)["text"] == text
    assert pipeline(PROMPT, stop_words=[stop], ignore_eos=True, **letters)["text"] == text
    assert pipeline.status["pages_in_use"] == 0


def test_stop_tokens(pipeline):
    eager = {"logit_bias": {EOS: 100}, "max_new_tokens": 9}
    at_once = pipeline(PROMPT, **eager)
    assert (at_once["token_ids"], at_once["generate_token_len"], at_once["finish_reason"]) == ([], 0, "stop")
    assert len(pipeline(PROMPT, min_new_tokens=4, **eager)["token_ids"]) == 4
    kept = pipeline(PROMPT, include_stop_str_in_output=True, skip_special_tokens=False, **eager)
    assert (kept["token_ids"], kept["text"]) == ([EOS], "</s>")
    ignored = pipeline(PROMPT, ignore_eos=True, **eager)
    assert (ignored["token_ids"], ignored["text"], ignored["finish_reason"]) == ([EOS] * 9, "", "length")
    assert pipeline(PROMPT, logit_bias={7: 100}, stop_token_ids=[7])["token_ids"] == []
    assert pipeline(PROMPT, logit_bias={256: 100}, stop_words=["<s>"])["token_ids"] == []


def test_every_declared_eos_stops(start, tmp_path):
    edit_config(save(make_model(), tmp_path), eos_token_id=5)
    edit_config(tmp_path, file="generation_config.json", eos_token_id=[6, 7])
    with start(tmp_path) as pipeline:
        lengths = [
            len(pipeline(PROMPT, logit_bias={t: 100}, max_new_tokens=3)["token_ids"])
            for t in (5, 6, 7, EOS, 8)
        ]
    assert lengths == [0, 0, 0, 0, 3]


def test_bad_words_are_never_drawn(pipeline, tokenizer, letters):
    assert (
        pipeline(PROMPT, bad_words=["a"], bad_token_ids=[tokenizer.token_to_id("c")], **letters)["text"]
        == "b" * 80
    )


def test_a_repeating_ngram_stops(pipeline):
    response = pipeline(PROMPT, logit_bias={7: 100}, repetition_ngram_size=3, repetition_ngram_threshold=4)
    assert (response["token_ids"], response["finish_reason"]) == ([7] * 6, "stop")


def test_text_is_the_decoding_of_the_tokens(pipeline, tokenizer):
    response = pipeline(PROMPT, do_sample=True, top_k=0, random_seed=3, max_new_tokens=400, ignore_eos=True)
    assert response["text"] == tokenizer.decode(response["token_ids"])


def test_the_answer_is_clipped_to_the_session(pipeline):
    for budget in (None, 2**31 - 1):
        response = pipeline([1] * 500, max_new_tokens=budget, ignore_eos=True)
        assert (response["generate_token_len"], response["finish_reason"]) == (12, "length")


def test_scoring_alone(pipeline):
    response = pipeline([4, 5, 6], max_new_tokens=0, prompt_logprobs=0)
    assert [position["token"] for position in response["prompt_logprobs"]] == [5, 6]
    assert (response["token_ids"], response["finish_reason"]) == ([], "length")


def test_cancelling_frees_the_pages_and_spares_the_rest(pipeline):
    request = {"prompt": PROMPT, "max_new_tokens": 400, "ignore_eos": True}
    responses = pipeline.batch([request | {"cancel": True}, request])
    assert [response["finish_reason"] for response in responses] == ["abort", "length"]
    assert pipeline.status["pages_in_use"] == 0


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"prompt": [1] * 512}, "has 512 tokens, but the context holds 512"),
        ({"prompt": "a" * 10_000_000}, "has at least"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": [1, VOCAB]}, f"token id {VOCAB}"),
        ({"prompt": [-1]}, "token id -1"),
        ({"temperature": 2.5}, "temperature must be from 0 to 2"),
        ({"top_k": -1}, "top_k must be at least 0"),
        ({"top_p": 1.5}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"logprobs": 1025}, "logprobs"),
        ({"logit_bias": {VOCAB: 1}}, "logit_bias"),
        ({"stop_words": ["x"] * 257}, "257 stop strings; the limit is 256"),
        ({"stop_words": ["x" * 1025]}, "the limit is 1024"),
        ({"bad_words": ["falcon"]}, "'falcon' is not a single token"),
        ({"bad_token_ids": list(range(VOCAB))}, "every token"),
    ],
)
def test_a_bad_request_fails_alone(pipeline, request_, cause):
    bad, good = pipeline.batch([{"prompt": PROMPT} | request_, {"prompt": PROMPT, **LONG}])
    assert cause in bad["error"]
    assert good["finish_reason"] == "length"


def test_overflow_fails_that_request_and_names_the_cure(start, device, tmp_path):
    def overflow(tensors):
        tensors["model.embed_tokens.weight"][9] = 1e6
        return tensors

    edit_weights(save(make_model(), tmp_path), overflow)
    requests = [{"prompt": [9] + [1] * 100, **LONG}, {"prompt": [1] * 70, "bad_token_ids": [9], **LONG}]
    with start(tmp_path, device=device, dtype="float16", max_cache_tokens=512) as pipeline:
        for _ in range(3):  # later rounds reuse the pages that hold NaN
            bad, good = pipeline.batch(requests)
            assert "--dtype" in bad["error"]
            assert (bad["text"], good["finish_reason"]) == ("", "length")
    with start(tmp_path, device=device, dtype="bfloat16") as pipeline:
        assert pipeline(**requests[0])["finish_reason"] == "length"
