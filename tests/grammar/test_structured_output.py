"""Random models, which break every rule that is not enforced."""

import json
import random
import re
import runpy
from pathlib import Path

import jsonschema
import pytest

import tiny_models
from pipeline.pipeline_probe import Pipeline
from tokenizer.tokenizer_folders import mistral_proto, save_sentencepiece

SCHEMAS = runpy.run_path(Path(__file__).parents[2] / "bench/schemas.py")["SCHEMAS"]
PATTERNS = [
    r"\d{3}-[a-f]{2,4}",
    r"(yes|no)!?",
    r".{3}",
    r"[ a]{4}",
    r"[^a-z]é[α-ω]{1,3}",
    r"(\n|\t|\\)\"",
    "",
]
OPEN, CLOSE, OTHER = "<call>", "</call>", "<other>"
IDS = {OPEN: 258, CLOSE: 259, OTHER: 260, "\n": 198, '"': 1, "a": 64}
SAMPLED = {"prompt": "Hi", "do_sample": True, "temperature": 1.5, "top_k": 0, "max_new_tokens": 1500}


def json_schema(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, "strict": strict}}


def regex(pattern):
    return {"type": "regex_schema", "regex_schema": pattern}


def structural(*elements):
    return {"type": "structural_tag", "format": {"type": "sequence", "elements": elements}}


def sample(pipeline, response_format, count, **settings):
    settings = SAMPLED | {"response_format": response_format} | settings
    responses = pipeline.batch([settings | {"random_seed": seed} for seed in range(count)])
    assert [(r["finish_reason"], r["error"]) for r in responses] == [("stop", None)] * count
    return responses


def texts(*arguments, **settings):
    return [response["text"] for response in sample(*arguments, **settings)]


def check(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny_models.make_model(vocab_size=270, max_position_embeddings=2048, num_hidden_layers=1)
    folder = tiny_models.save(model, tmp_path_factory.mktemp("model"))
    tiny_models.save_tokenizer(folder, [OPEN, CLOSE, OTHER])
    return folder


@pytest.fixture(scope="module")
def start(bin_dir, device):
    return lambda folder, **config: Pipeline(
        bin_dir, folder, **({"device": device, "threads": 1, "grammar_timeout_s": 120} | config)
    )


@pytest.fixture(scope="module")
def pipeline(start, folder):
    with start(folder) as pipeline:
        yield pipeline


@pytest.mark.parametrize("name", SCHEMAS)
def test_answers_fit_their_schema(pipeline, name):
    answers = texts(pipeline, json_schema(SCHEMAS[name]), 12)
    assert len(set(answers)) > 1
    for answer in answers:
        check(answer, SCHEMAS[name])


def test_a_range_is_kept_or_refused(pipeline):
    chance = random.Random(0)
    ends = [0, 1e-7, 1e-6, 3e-6, 0.1234567, 0.5, 1, 1.5, 7, 2**53 + 1, 2**63 - 1, 2**64 - 1, 1e30]
    schemas = []
    for _ in range(150):
        low, high = sorted(chance.choice(ends) * chance.choice([1, 1, -1]) for _ in range(2))
        schemas.append(
            {
                "type": chance.choice(["integer", "number", ["integer", "number"]]),
                chance.choice(["minimum", "exclusiveMinimum"]): low,
                chance.choice(["maximum", "exclusiveMaximum"]): high,
            }
        )
    for schema in schemas:
        request = SAMPLED | {"response_format": json_schema(schema)}
        for response in pipeline.batch([request | {"random_seed": seed} for seed in range(4)]):
            if response["error"] is None:
                check(response["text"], schema)
            else:
                assert "range" in response["error"], schema


@pytest.mark.parametrize(
    "bounds", [{"minimum": 0, "maximum": 2**64 - 1}, {"exclusiveMinimum": 0.5, "maximum": 2.5}]
)
def test_an_integers_bounds_may_be_huge_or_fractions(pipeline, bounds):
    schema = {"type": "integer"} | bounds
    answers = texts(pipeline, json_schema(schema), 12)
    assert len(set(answers)) > 1
    for answer in answers:
        check(answer, schema)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_answers_match_their_pattern(pipeline, pattern):
    for answer in texts(pipeline, regex(pattern), 12):
        assert re.fullmatch(pattern, answer)


def test_any_object(pipeline):
    for answer in texts(pipeline, {"type": "json_object"}, 12, logit_bias={IDS['"']: 4, 92: 3}):
        assert isinstance(json.loads(answer), dict)


def test_a_format_changes_no_other_answer(pipeline):
    free = SAMPLED | {"random_seed": 1, "max_new_tokens": 20}
    alone = pipeline(**free)["token_ids"]
    formats = [regex("a{30}"), None, {"type": "text"}, regex("(")]
    forced, *unforced, refused = pipeline.batch([free | {"response_format": f} for f in formats])
    assert (forced["text"], forced["finish_reason"]) == ("a" * 20, "length")
    assert [response["token_ids"] for response in unforced] == [alone] * 2
    assert refused["error"].startswith("response_format: ")


def test_a_model_that_favours_newlines_ends(pipeline):
    for answer in texts(pipeline, json_schema(SCHEMAS["person"]), 2, logit_bias={IDS["\n"]: 100}):
        check(answer, SCHEMAS["person"])
        assert {len(run) for run in re.findall("\n+", answer)} == {20}


def test_how_an_answer_ends(pipeline):
    def answer(pattern, **settings):
        eager = {"logit_bias": {tiny_models.EOS: 100}}
        return texts(pipeline, regex(pattern), 1, **(eager | settings))[0]

    assert answer("a{2,6}") == "aa"
    assert answer("a{2,6}", min_new_tokens=4) == "aaaa"
    assert answer("a{2,6}", min_new_tokens=50) == answer("a{2,6}", ignore_eos=True) == "a" * 6
    assert answer("abcd", stop_words=["c"]) == "ab"
    assert answer("[ab]{3}", stop_token_ids=[IDS["a"]], logit_bias={IDS["a"]: 100}) == "bb"


def test_a_request_with_no_token_left_fails_alone(pipeline):
    settings = [{"bad_token_ids": [IDS["a"]]}, {}]
    stuck, other = pipeline.batch([{"prompt": "Hi", "response_format": regex("bab")} | s for s in settings])
    assert (stuck["text"], stuck["finish_reason"], other["text"]) == ("b", "error", "bab")
    assert pipeline.status["pages_in_use"] == 0


@pytest.mark.parametrize("string", [{}, {"maxLength": 30}, {"pattern": "^.{0,30}$"}])
def test_special_tokens_are_markers_and_never_part_of_a_string(pipeline, string):
    schema = {"type": "string"} | string
    call = {"type": "tag", "begin": f"{OPEN}\n", "content": {"type": "json_schema", "json_schema": schema}}
    calls = {
        "type": "tags_with_separator",
        "tags": [call | {"end": CLOSE}],
        "separator": "",
        "at_least_one": True,
    }
    bias = {IDS[marker]: 50 for marker in (OPEN, CLOSE, OTHER)} | {IDS['"']: 3, tiny_models.EOS: 100}
    for response in sample(pipeline, structural(calls), 6, logit_bias=bias, skip_special_tokens=False):
        ids = response["token_ids"]
        assert (ids[0], ids[-1]) == (IDS[OPEN], IDS[CLOSE]) and max(ids[1:-1]) < 256
        check(response["text"][len(OPEN) : -len(CLOSE)], schema)


@pytest.mark.parametrize("end", [CLOSE, "\n", {"type": "token", "token": CLOSE}])
def test_only_what_follows_the_reasoning_is_constrained(pipeline, end):
    free = {"type": "any_text" if isinstance(end, str) else "any_tokens"}
    marker = end if isinstance(end, str) else CLOSE
    answer = {"type": "response_format", "response_format": json_schema(SCHEMAS["matrix"])}
    both = structural({"type": "tag", "begin": "", "content": free, "end": end}, answer)
    bias = {IDS[marker]: 3, IDS[OTHER]: 100, tiny_models.EOS: 100}
    parts = [t.split(marker, 1) for t in texts(pipeline, both, 6, logit_bias=bias, skip_special_tokens=False)]
    assert any(thought for thought, _ in parts)
    for thought, value in parts:
        assert OTHER not in thought
        check(value, SCHEMAS["matrix"])


def test_speculation_changes_no_answer(start, folder, device):
    formats = [json_schema(SCHEMAS["line"]), json_schema(SCHEMAS["matrix"]), regex("(abc){9}d(abc){3,9}")]
    runs = []
    for config in ({}, {"speculative_algorithm": "ngram"}):
        with start(folder, **config) as pipeline:
            runs.append([texts(pipeline, f, 4, temperature=t) for f in formats for t in (0, 1)])
    assert 0 < pipeline.status["accepted_draft_tokens"] < pipeline.status["draft_tokens"]
    for answer in runs[1][0] + runs[1][1]:
        check(answer, SCHEMAS["line"])
    # A GPU's rounding depends on the batch.
    assert device != "cpu" or runs[0] == runs[1]


def test_sentencepiece(start, tmp_path):
    """It has byte tokens beside whole characters, and drops a space after a special token."""
    tiny_models.make_model(
        vocab_size=32064, hidden_size=64, num_hidden_layers=1, eos_token_id=2
    ).save_pretrained(tmp_path)
    save_sentencepiece(tmp_path, mistral_proto())
    with start(tmp_path) as pipeline:
        for prompt in ([1], [1, 500]):
            for pattern in PATTERNS[2:5]:
                for answer in texts(pipeline, regex(pattern), 8, prompt=prompt):
                    assert re.fullmatch(pattern, answer)
            for answer in texts(pipeline, json_schema(SCHEMAS["headers"]), 8, prompt=prompt):
                check(answer, SCHEMAS["headers"])


def test_dummy_weights_without_a_tokenizer_or_an_eos(start, folder, tmp_path):
    config = json.loads((folder / "config.json").read_text()) | {"eos_token_id": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with start(tmp_path, load_format="dummy") as pipeline:
        for answer in texts(pipeline, json_schema(SCHEMAS["person"]), 4):
            check(answer, SCHEMAS["person"])


def test_limits_are_settings_and_are_named(start, folder):
    levels = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(60)} | {"d60": False}
    slow = json_schema({"$ref": "#/$defs/d0", "$defs": levels})
    with start(folder, grammar_timeout_s=0.5, max_stop_strings=2, max_stop_string_bytes=3) as pipeline:
        for settings, message in [
            ({"response_format": slow}, "over 0.5 s; simplify it, or raise --grammar-timeout"),
            ({"stop_words": ["a", "b", "c"]}, "the limit is 2 (--max-stop-strings)"),
            ({"stop_words": ["abcd"]}, "the limit is 3 (--max-stop-string-bytes)"),
        ]:
            assert message in pipeline("Hi", **settings)["error"]
        assert pipeline("Hi", stop_words=["abc", "d"], max_new_tokens=1)["error"] is None
