"""A server for a benchmark to ask."""

import contextlib
import json
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BENCH_DIR = Path(__file__).resolve().parent
LANNER = BENCH_DIR.parent / "build" / "bin" / "lanner"
Json = dict[str, Any]
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serve(lanner: Path, model: Path | str, flags: list[str]) -> Iterator[str]:
    """Gives its URL. The model's name there is `m`."""
    command = [str(lanner), "serve", "api_server", str(model), "--model-name=m", "--server-port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            announcement = server.stdout.readline() if server.stdout else ""
            if not announcement:
                sys.exit("the server did not start")
            yield announcement.split()[-1].rstrip("/")
        finally:
            server.terminate()


def post(url: str, **fields: Any) -> Json:
    body = json.dumps({"model": "m"} | fields).encode()
    with WITHOUT_PROXY.open(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)
