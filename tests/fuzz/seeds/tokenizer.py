import json
import struct

SOURCES = ["text/tokenizer/*.cpp"]
WORDS = [
    "▁",
    "Ġ",
    "<0xC3>",
    "\\\\p{L}",
    "\\\\P{N}",
    "\\\\s+",
    "(?!",
    "(?<=",
    "(?i:",
    "\\\\K",
    "\\\\b",
    "\\\\xC3",
    "*",
    "+",
]
WORDS += ["\u0301", "\ufdfa", "\u1100\u1161\u11a7", '"lstrip":true,', '"single_word":true,', '"invert":true,']

TEXT = "<s>ab a\u0301é 12 <x> b\n"


def folder(files):
    def content(value):
        return (
            value
            if isinstance(value, bytes)
            else json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
        )

    return TEXT.encode() + b"".join(f"\f{name}\n".encode() + content(value) for name, value in files.items())


def step(kind, **settings):
    return {"type": kind, **settings}


def vocabulary(spellings):
    return {spelling: number for number, spelling in enumerate(spellings.split())}


def replace(old, new, kind="String"):
    return step("Replace", pattern={kind: old}, content=new)


def field(number, payload):
    """A Protocol Buffers field of under 128 bytes."""
    return bytes([number << 3 | 2, len(payload)]) + payload


def sentencepiece(model_type, more=()):
    normal, unknown, control, user_defined = 1, 2, 3, 4
    pieces = {"<unk>": unknown, "<s>": control, "</s>": control, "<x>": user_defined}
    pieces |= dict.fromkeys(["▁", "a", "b", "ab", "▁a", "\0"], normal)
    model = b""
    for rank, (text, kind) in enumerate([*more, *pieces.items()]):
        model += field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", -rank) + bytes([0x18, kind]))
    return model + field(2, bytes([0x18, model_type])) + field(3, field(1, b"identity"))


BYTE_LEVEL = step("ByteLevel", add_prefix_space=True, use_regex=True)
BYTES = {
    "vocab": vocabulary("a b Ġ ab Ġa Ã © 1 <|endoftext|>"),
    "merges": ["a b", ["Ġ", "a"]],
    "ignore_merges": True,
}
PIECES = {
    "vocab": vocabulary("<unk> <s> </s> ▁ a b ▁a ab <0xC3> <0xA9>"),
    "merges": ["▁ a", "a b"],
    **{"type": "BPE", "unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True},
}
SPLIT = step("Split", pattern={"Regex": r"\p{L}+|\s+(?!\S)"}, behavior="Isolated", invert=False)
ADDED = [
    {"id": 1, "content": "<s>", "special": True},
    {"id": 12, "content": "<x>", "lstrip": True, "rstrip": True, "single_word": True, "normalized": True},
]
UNDO_PIECES = [
    replace("▁", " "),
    step("ByteFallback"),
    step("Fuse"),
    step("Strip", content=" ", start=1, stop=0),
]
WITH_BOS = step(
    "TemplateProcessing",
    single=[{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}],
    special_tokens={"<s>": {"ids": [1]}},
)
SETTINGS = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False, "eos_token": "</s>"}

SPECS = [
    {"model": BYTES, "pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL, "post_processor": BYTE_LEVEL},
    {
        "model": BYTES,
        "normalizer": step("NFC"),
        "pre_tokenizer": step(
            "Sequence", pretokenizers=[SPLIT, step("Digits", individual_digits=True), BYTE_LEVEL]
        ),
        "decoder": BYTE_LEVEL,
        "added_tokens": ADDED,
    },
    {
        "model": PIECES,
        "normalizer": step(
            "Sequence", normalizers=[step("NFKC"), step("Prepend", prepend="▁"), replace(" +", "▁", "Regex")]
        ),
        "decoder": step("Sequence", decoders=UNDO_PIECES),
        "added_tokens": ADDED,
        "post_processor": step("Sequence", processors=[WITH_BOS]),
    },
    {
        "model": PIECES,
        "pre_tokenizer": step("Metaspace", replacement="▁", prepend_scheme="first", split=True),
        "decoder": replace(".", "a", "Regex"),
    },
]
SEEDS = [folder({"tokenizer.json": spec}) for spec in SPECS] + [
    folder(
        {
            "tokenizer.json": SPECS[2],
            "tokenizer_config.json": SETTINGS | {"added_tokens_decoder": {"11": ADDED[1]}},
        }
    ),
    folder(
        {
            "vocab.json": BYTES["vocab"],
            "merges.txt": "#version: 0.2\na b\r\nĠ a\n".encode(),
            "config.json": {"model_type": "qwen2"},
            "added_tokens.json": {"<x>": 10},
            "special_tokens_map.json": {
                "eos_token": {"content": "<x>"},
                "additional_special_tokens": ["<s>"],
            },
        }
    ),
    folder({"tokenizer.model": sentencepiece(1)}),
    folder({"tokenizer.model": sentencepiece(2, [("▁a", 3)])}),  # a control piece that text spells
    folder({"tokenizer.model": sentencepiece(1, [("\0a", 1)])}),  # an empty key for the trie
    folder(
        {"tokenizer_config.json": SETTINGS | {"add_prefix_space": False}, "tokenizer.model": sentencepiece(2)}
    ),
]
