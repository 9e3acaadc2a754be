"""The work that the adapters' benchmarks time, at a small size and with no clock."""

from importlib import import_module

import pytest


def broken(*_):
    raise RuntimeError("this variant is broken")


@pytest.fixture
def qwen(monkeypatch):
    pytest.importorskip("transformers")
    benchmark = import_module("benchmarks.frameworks.qwen")
    shape = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 16, "head_dim": 8}
    small = {"SHAPE": benchmark.SHAPE | shape, "PREFILL": (2, 32), "DECODE_BATCHES": (1, 3)}
    clocks = dict.fromkeys(("called", "replayed"), lambda step: step().numel())
    for name, value in (small | clocks).items():
        monkeypatch.setattr(benchmark, name, value)
    return benchmark


@pytest.fixture
def ragged_dot(monkeypatch):
    jax = pytest.importorskip("jax")
    benchmark = import_module("benchmarks.frameworks.ragged_dot")
    small = {"GROUPS": 4, "K": 128, "N": 256, "ROWS": (64,), "LAYERS": 1}
    for name, value in (small | {"microseconds": lambda run: 1}).items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield benchmark


@pytest.mark.parametrize("device", ["cpu"])
def test_qwens_attention_and_decode_step(qwen, torch, device):
    model = qwen.build(device)
    tokens, step = qwen.random_tokens(model, 2, 32), qwen.decoder(model, 3)
    with torch.no_grad():
        prefilled, decoded = qwen.prefill(model, tokens), step()
        model.set_attn_implementation("sdpa")
        assert torch.equal(prefilled, qwen.prefill(model, tokens))
        assert decoded.shape == (3, 1, model.config.vocab_size) and torch.equal(decoded, step())


@pytest.mark.parametrize(("backend", "failures"), [(None, 0), ("batched_mm", 4), ("cumoe", 7)])
def test_qwen_outlasts_a_backend(backend, failures, qwen, monkeypatch, capsys):
    if backend:
        backends = import_module("transformers.integrations.moe").ExpertsInterface._global_mapping
        monkeypatch.setitem(backends, backend, broken)
    assert qwen.compare(qwen.build("cpu")) == (backend != "cumoe")
    printed = capsys.readouterr()
    assert printed.out.count("| Decode") == 4 and printed.out.count("failed") == failures
    assert ("is broken" in printed.err) == bool(backend)


def test_the_whole_models_contenders_have_the_same_weights(capsys):
    pytest.importorskip("transformers")
    race, side = (import_module(f"benchmarks.frameworks.{n}") for n in ("whole_model", "contender"))
    results = {name: {} for name in race.CONTENDERS}
    for name in ("cumoe, BF16", "grouped_mm", "cumoe, FP8 with attention"):
        contender = side.Contender(side.Workload(**race.TINY), *race.CONTENDERS[name])
        with import_module("torch").no_grad():
            results[name] = contender.decode()
    race.print_table(results)
    assert results["cumoe, BF16"]["error"] < 0.02 < results[name]["error"] < 0.1
    assert results["cumoe, BF16"]["ratio"] > 0 and "ratio" not in results["grouped_mm"]
    assert race.ROWS["ratio"] in capsys.readouterr().out


@pytest.mark.parametrize(("part", "failures"), [(None, 0), ("transposing", 1), ("packed", 2)])
def test_ragged_dot_outlasts_a_variant(part, failures, ragged_dot, monkeypatch, capsys):
    if part:
        monkeypatch.setattr(ragged_dot, part, broken)
    assert ragged_dot.main() == bool(part)
    table = capsys.readouterr().out
    assert table.count("| cumoe") == 4 and table.count("failed") == failures
    assert "| `jax.lax.ragged_dot` | 1 | 0.00" in table
