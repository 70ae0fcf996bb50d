"""Each rank of a server is killed and stopped, at seeded moments. None may hang, and none be silent."""

import json
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from server.running_server import (
    DUMMY,
    TINY_CONFIG,
    Server,
    is_running,
    last_event,
    response_on,
    wait_until,
    write_tiny_shape,
)

RANKS = 3
STALL_S = 2
EXIT_LIMIT_S = 15
SERVING = [*DUMMY, f"--tp={RANKS}", f"--stall-timeout={STALL_S}", "--max-batch-size=1"]
CAUSES = {signal.SIGKILL: "died of signal 9", signal.SIGSTOP: "suspended by a signal, made no progress"}
# 2 GB of weights take seconds to make up.
SLOW_TO_LOAD = TINY_CONFIG | {"hidden_size": 2048, "num_attention_heads": 16, "intermediate_size": 8192}
SLOW_TO_LOAD |= {"num_hidden_layers": 16, "max_position_embeddings": 512}

each_fault = pytest.mark.parametrize("fault", CAUSES, ids=["killed", "stopped"])
each_rank = pytest.mark.parametrize("rank", range(RANKS))


@pytest.fixture
def chance(request):
    return random.Random(request.node.name)


def cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]))


def let_work(pid, chance):
    """Waits until the process has been busy for a seeded while."""
    ticks = cpu_ticks(pid) + chance.randint(2, 8)
    wait_until(lambda: cpu_ticks(pid) >= ticks)


def strike(server, rank, fault, chance):
    """Returns what must be said of the fault, and the time by which the server must be gone."""
    pid = server.worker_pids()[rank]
    let_work(pid, chance)
    os.kill(pid, fault)
    deadline = time.monotonic() + EXIT_LIMIT_S + (STALL_S if fault == signal.SIGSTOP else 0)
    return rf": rank {rank} \(lanner-worker-cpu, process {pid}\),? {CAUSES[fault]}", deadline


def assert_ends(server, workers, account, deadline):
    assert server.process.wait(deadline - time.monotonic()) == 1
    assert re.match(f"lanner: error: the engine failed {account}", server.log().splitlines()[-1]), (
        server.log()
    )
    assert not any(map(is_running, workers))


@each_fault
@each_rank
def test_while_loading(bin_dir, tmp_path, chance, rank, fault):
    with Server(bin_dir, write_tiny_shape(tmp_path, SLOW_TO_LOAD), *SERVING, wait=False) as server:
        wait_until(lambda: " free; weights " in server.log())
        workers = server.worker_pids()
        cause, deadline = strike(server, rank, fault, chance)
        assert_ends(server, workers, "while loading" + cause, deadline)
        assert server.process.stdout.read() == ""


@each_fault
@each_rank
@pytest.mark.parametrize(("phase", "prompt_length"), [("prefill", 400_000), ("decode", 1)])
def test_while_serving(bin_dir, tmp_path, chance, phase, prompt_length, rank, fault):
    with Server(bin_dir, write_tiny_shape(tmp_path), *SERVING) as server:
        workers = server.worker_pids()
        running = server.start_completion(prompt=[7] * prompt_length, stream=True)
        let_work(workers[rank], chance)
        queued = server.start_completion()
        cause, deadline = strike(server, rank, fault, chance)
        account = rf"in step \d+ \({phase} of .*\){cause}"

        refusal = response_on(queued)
        assert server.http.get("/health").status_code == 503
        assert refusal.status >= 500 and re.search(account, json.load(refusal)["message"])
        assert re.search(account, last_event(response_on(running))["error"]["message"])
        assert_ends(server, workers, account, deadline)


def test_a_death_is_noticed_while_idle(bin_dir, tmp_path):
    with Server(bin_dir, write_tiny_shape(tmp_path), *SERVING) as server:
        workers = server.worker_pids()
        os.kill(workers[1], signal.SIGSEGV)
        assert_ends(
            server, workers, "while idle.*rank 1 .* died of signal 11", time.monotonic() + EXIT_LIMIT_S
        )


def test_a_pause_of_the_whole_server_is_no_stall(bin_dir, tmp_path):
    with Server(bin_dir, write_tiny_shape(tmp_path), *SERVING) as server:
        everyone = [server.process.pid, *server.worker_pids()]
        with server.start_completion():
            for pid in everyone:
                os.kill(pid, signal.SIGSTOP)
            time.sleep(STALL_S + 1)
            for pid in everyone:
                os.kill(pid, signal.SIGCONT)
        assert server.complete().status_code == 200


def test_no_rank_outlives_a_sigkill(bin_dir, tmp_path):
    with Server(bin_dir, write_tiny_shape(tmp_path), *SERVING) as server, server.start_completion():
        workers = server.worker_pids()
        os.kill(workers[1], signal.SIGSTOP)  # and the others wait for it
        server.process.kill()
        wait_until(lambda: not any(map(is_running, workers)))


@pytest.mark.parametrize(("tp", "rank"), [(1, 0), (2, 1)])
def test_a_kernel_that_traps(bin_dir, device, tmp_path, tp, rank):
    if device == "cpu":
        pytest.skip("only a GPU has device faults")
    command = [
        bin_dir / "lanner",
        "bench",
        write_tiny_shape(tmp_path),
        "--load-format=dummy",
        "--device=cuda",
    ]
    command += [f"--tp={tp}", "--devices=0,0", "--input-len=8", "--output-len=32", "--num-prompts=1"]
    environment = os.environ | {"LANNER_TEST_GPU_TRAP": f"{rank}:3"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert result.returncode == 1
    assert re.search(rf"in step 3 .*rank {rank} \(lanner-worker-cuda, process \d+\) failed", result.stderr)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_server_tells_its_client_of_a_trap(bin_dir, device, tmp_path, monkeypatch):
    monkeypatch.setenv("LANNER_TEST_GPU_TRAP", "1:200")
    flags = [*DUMMY, f"--device={device}", "--tp=2", "--devices=0,0", "--max-batch-size=1"]
    account = r"in step \d+ .*rank 1 \(lanner-worker-cuda, process \d+\) failed"
    with Server(bin_dir, write_tiny_shape(tmp_path), *flags) as server:
        workers = server.worker_pids()
        running = server.start_completion(stream=True)
        assert re.search(account, last_event(response_on(running))["error"]["message"])
        assert server.http.get("/health").status_code == 503
        assert_ends(server, workers, account, time.monotonic() + EXIT_LIMIT_S)
