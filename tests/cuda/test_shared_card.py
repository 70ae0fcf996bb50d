"""Start-up on a card of which another process, this one, has taken a part."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch

SHAPE = Path(__file__).resolve().parents[2] / "bench" / "shapes" / "qwen2.5-0.5b"
MIB = 1 << 20


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_start_up_adapts_or_refuses_with_numbers(bin_dir, device):
    def run_with(free_bytes):
        taken = torch.empty(torch.cuda.mem_get_info()[0] - free_bytes, dtype=torch.uint8, device=device)
        flags = [f"--device={device}", "--load-format=dummy", "--input-len=64", "--output-len=8", "--json"]
        try:
            command = [bin_dir / "lanner", "bench", SHAPE, "--num-prompts=2", *flags]
            return subprocess.run(command, capture_output=True, text=True, timeout=120)
        finally:
            del taken
            torch.cuda.empty_cache()

    adapted = run_with(3072 * MIB)
    assert adapted.returncode == 0, adapted.stderr
    assert json.loads(adapted.stdout)["peak_memory_bytes"] < 3072 * MIB
    refused = run_with(1280 * MIB)
    assert refused.returncode == 1
    assert re.search(
        r"weights take 9\d\d MiB.* but \d+ MiB is free, which is [\d.]+ .iB short", refused.stderr
    )
