import json
import runpy
from pathlib import Path

SOURCES = ["text/grammar/schema*.cpp"]
WORDS = ["(?:", "[^", "{2,3}", "\\d", "\\W", "\\u00e9", "\\x41", "*?", "#/$defs/"]

SCHEMAS = runpy.run_path(Path(__file__).parents[3] / "bench/schemas.py")["SCHEMAS"]
MERGED = {"allOf": [{"minimum": 0.5}, {"$ref": "#/$defs/a"}], "$defs": {"a": {"type": "integer"}}}
SEEDS = [*map(json.dumps, [*SCHEMAS.values(), MERGED]), r"^(?:\d{3}-[^a-f\s]+|é.\\)?$"]
