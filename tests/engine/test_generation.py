"""A published model in whole engines, against transformers' greedy text."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ["The sky is blue because", "def fibonacci(n):"]
NEW_TOKENS = 24
SECONDS = 900
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 28,
    "gpu_memory_utilization": 0.1,
    "compilation_config": {"custom_ops": ["none"]},
}


def greedy(model):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
    return tokens[:, -NEW_TOKENS:].tolist()


@pytest.fixture(scope="module")
def expected():
    return greedy(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))


@pytest.fixture
def generate(tmp_path, capfd):
    """An engine's tokens, and its log."""

    def run(model, **options):
        request, answer = tmp_path / "request.json", tmp_path / "answer.json"
        request.write_text(json.dumps([OPTIONS | options | {"model": model}, PROMPTS, NEW_TOKENS]))
        script = Path(__file__).with_name("generate.py")
        subprocess.run([sys.executable, script, request, answer], check=True, timeout=SECONDS)
        return json.loads(answer.read_text()), capfd.readouterr().out

    return run


def test_one_rank(expected, generate, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # spares two imports of vLLM
    tokens, log = generate(MODEL)
    assert tokens == expected
    assert log.count("runs the routed experts: float32 weights, unquantized activations") == 1


@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor-parallel", "expert-parallel"])
def test_two_ranks(by_expert, expected, generate):
    tokens, log = generate(MODEL, tensor_parallel_size=2, enable_expert_parallel=by_expert)
    assert tokens == expected
    assert "runs the routed experts" in log


def test_a_model_that_cumoe_quantized(generate, tmp_path):
    from cumoe.interop.transformers import from_pretrained

    folder = tmp_path / "int4"
    command = "quantize", MODEL, folder, "--format", "int4", "--device", "cpu"
    subprocess.run([sys.executable, "-m", "cumoe", *command], check=True)
    tokens, log = generate(str(folder))
    assert "runs the routed experts: INT4 weights" in log
    assert tokens == greedy(from_pretrained(folder, dtype=torch.float32))


def test_vllm_serve(expected, capfd):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--host=127.0.0.1"]
    for name, value in (OPTIONS | {"port": port}).items():
        text = value if isinstance(value, str) else json.dumps(value)
        command.append(f"--{name}" if value is True else f"--{name}={text}")
    body = {"model": MODEL, "prompt": PROMPTS[0], "temperature": 0, "max_tokens": NEW_TOKENS}
    with subprocess.Popen(command) as server:
        try:
            answer = post_when_ready(server, f"http://127.0.0.1:{port}/v1/completions", body)
        finally:
            server.terminate()
    assert answer["choices"][0]["text"] == AutoTokenizer.from_pretrained(MODEL).decode(expected[0])
    assert "runs the routed experts" in capfd.readouterr().out


def post_when_ready(server, url, body):
    deadline = time.monotonic() + SECONDS
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        while server.poll() is None and time.monotonic() < deadline:
            try:
                return session.post(url, json=body, timeout=SECONDS).json()
            except requests.ConnectionError:
                time.sleep(1)
    pytest.fail("the server did not come up")
