"""The commands of three bug reports against LMDeploy's server, on tiny models of their families.

Only the ports differ. On a GPU, all ranks share the first card.
"""

import sys

import pytest

import tiny_models
import tiny_vision_models
from hub.mock_hub import MockHub
from quantized_models import LAYOUTS, SIZES
from server.running_server import Server
from server.test_server_images import INLINE

PARTS = [{"type": "text", "text": "Describe it."}, {"type": "image_url", "image_url": {"url": INLINE}}]


@pytest.fixture
def serve(bin_dir, device, packages_on_path):
    def start(model, name, flags):
        sharing = [f"--device={device}", "--devices=0,0,0,0,0,0,0,0", "--max-cache-tokens=8192"]
        program = [sys.executable, "-m", "lmdeploy"]
        flags = [*flags.split(), *sharing, "--server-name=127.0.0.1"]
        return Server(bin_dir, model, *flags, program=program, name=name)

    return start


@pytest.fixture
def publish(tmp_path, monkeypatch):
    hub = MockHub()
    hub.start("store")
    monkeypatch.setenv("HF_ENDPOINT", hub.start("hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)

    def publish_folder(name, folder):
        hub.repository = name
        hub.publish({path.name: path.read_bytes() for path in folder.iterdir()})
        return hub

    yield publish_folder
    hub.stop()


def make_internvl_on_llama(folder):
    return tiny_vision_models.make("internvl", folder, text={"model_type": "llama"}).folder


def assert_describes_an_image(server, max_tokens):
    def ask(content, max_tokens):
        messages = [{"role": "user", "content": content}]
        create = server.client().chat.completions.create
        return create(model=server.name, messages=messages, temperature=0.0, max_tokens=max_tokens)

    assert "the self-test passed, with text and an image" in server.log()
    assert [model.id for model in server.client().models.list()] == [server.name]
    answer = ask(PARTS, max_tokens)
    assert answer.choices[0].finish_reason in ("stop", "length") and answer.usage.completion_tokens > 0
    assert answer.usage.prompt_tokens > ask(PARTS[:1], 1).usage.prompt_tokens
    assert server.http.get("/health").status_code == 200


def test_the_first_image_on_eight_cards_without_bfloat16(serve, tmp_path, monkeypatch):
    make_internvl_on_llama(tmp_path / "InternVL2-Llama3-76B")
    monkeypatch.chdir(tmp_path)
    flags = "--tp 8 --quant-policy 8 --cache-max-entry-count 0.2 --dtype float16"
    with serve("InternVL2-Llama3-76B", "internvl2-internlm2", flags) as server:
        assert len(server.worker_pids()) == 8
        assert_describes_an_image(server, 8)


@pytest.mark.parametrize(
    ("model_type", "layout", "debug"),
    [("llama", "awq", ""), ("llama", "awq", "DEBUG"), ("qwen2", "gptq", "")],
)
def test_a_4_bit_model_on_two_cards(serve, publish, tmp_path, monkeypatch, model_type, layout, debug):
    name = "lmdeploy/llama2-chat-70b-4bit"
    model = tiny_models.make_model(model_type, **SIZES)
    LAYOUTS[layout].write(model, tiny_models.save(model, tmp_path / "model"))
    publish(name, tmp_path / "model")
    monkeypatch.setenv("TM_DEBUG_LEVEL", debug)
    flags = f"--tp 2 --session-len 8192 --model-format {layout} --enable-prefix-caching --quant-policy 4"
    with serve(name, name, flags + " --log-level DEBUG --cache-max-entry-count 0.5") as server:
        browser = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
        assert server.http.options("/v1/completions", headers=browser).is_success
        sampling = {"top_p": 0.9, "top_k": 40, "min_p": 0.05, "temperature": 0.7, "stop": []}
        for _ in range(3):
            reply = server.complete(model=name, prompt="Once upon a time " * 20, max_tokens=32, **sampling)
            assert reply.json()["usage"]["completion_tokens"] == 32


@pytest.mark.parametrize("backend", ["", "--backend pytorch"])
def test_an_image_on_four_cards(serve, publish, tmp_path, monkeypatch, backend):
    name = "OpenGVLab/InternVL2-Llama3-76B"
    hub = publish(name, make_internvl_on_llama(tmp_path / "model"))
    monkeypatch.setenv("HUGGING_FACE_HUB_TOKEN", "made-up")
    with serve(name, name, f"--tp 4 {backend}") as server:
        assert_describes_an_image(server, 300)
    assert hub.requests[0].authorization == "Bearer made-up"
