import pyarrow as pa
import pyarrow.parquet as pq

SOURCES = []
WORDS = ["PAR1", "text", "messages", "list", "element"]

CHAT = [{"role": "user", "content": "é"}, {"role": "assistant", "content": None}]
TABLE = pa.table({"id": [1, 2, 3], "text": ["a", None, "a"], "messages": [CHAT, [], None]})


def write(**options):
    sink = pa.BufferOutputStream()
    pq.write_table(TABLE, sink, store_schema=False, write_statistics=False, row_group_size=2, **options)
    return sink.getvalue().to_pybytes()


SEEDS = [
    write(compression=compression, use_dictionary=dictionary, data_page_version=version)
    for compression in ("none", "snappy", "gzip", "zstd")
    for dictionary in (False, True)
    for version in ("1.0", "2.0")
]
