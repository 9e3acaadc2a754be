"""The work that the adapters' benchmarks time, at a small size and with no clock."""

from importlib import import_module

import pytest


@pytest.mark.parametrize("device", ["cpu"])
def test_qwen(torch, device):
    transformers = pytest.importorskip("transformers")
    qwen = import_module("benchmarks.frameworks.qwen")
    small = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 16, "head_dim": 8}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.Qwen3MoeConfig(**qwen.SHAPE | small), dtype=torch.bfloat16
    )
    with torch.no_grad():
        assert qwen.check_logits(model.eval(), qwen.random_tokens(model, 2, 32))
        step = qwen.decoder(model, 3)
        assert step().shape == (3, 1, model.config.vocab_size)
        assert torch.equal(step(), step())


def test_ragged_dot(monkeypatch, capsys):
    jax = pytest.importorskip("jax")
    benchmark = import_module("benchmarks.frameworks.ragged_dot")
    small = {"GROUPS": 4, "K": 128, "N": 256, "ROWS": (64,), "LAYERS": 1, "PALLAS": "absent"}
    for name, value in (small | {"microseconds": lambda run: 1}).items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_device(jax.devices("cpu")[0]):
        assert benchmark.main() == 0
    assert capsys.readouterr().out.count("| cumoe") == 4
