"""The parts of the vLLM plug-in that need no vLLM. tests/engine has the rest."""

import subprocess
import sys
import tomllib
from enum import Enum
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoints import writers as w
from support import ROOT, relative_error

import cumoe
from cumoe.base.values import arrays
from cumoe.checkpoints.config import Config
from cumoe.checkpoints.schemes import method_of
from cumoe.interop import vllm as plugin
from cumoe.interop.vllm.activations import PARAMETERS, activation_of

EXPERTS, HIDDEN, WIDTH = 4, 256, 128
LIMITS = {None: 0.015, "e4m3": 0.06, "e2m1": 0.22}
"""By the element of the activations."""

# Each writer, and the axis along which vLLM joins gate and up.
WRITERS = {
    "fp8 block": (w.FP8, 0),
    "fp8 static": (w.FP8_STATIC, 0),
    "gptq": (w.GPTQ, 1),
    "awq": (w.AWQ, 1),
    "packed with zero points": (w.packed_writer(symmetric=False), 0),
    "mxfp4": (w.COMPRESSED_MXFP4, 0),
    "nvfp4": (w.MODELOPT_NVFP4, 0),
}


def test_the_entry_point_is_register():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    [target] = project["entry-points"]["vllm.general_plugins"].values()
    assert EntryPoint("cumoe", target, "").load() is plugin.register


def test_it_imports_nothing_until_it_is_switched_on(monkeypatch):
    monkeypatch.delenv("CUMOE_VLLM", raising=False)
    code = "import sys, cumoe.interop.vllm as plugin; plugin.register(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"vllm", "torch", "cupy", "cumoe.interop.vllm.hooks"} & set(loaded)


@pytest.mark.parametrize(
    ("switch", "version", "cause"),
    [("1", "0.37.0", r"vLLM 0\.36\.0, and this is 0\.37\.0"), ("yes", "0.36.0", "must be 1 or 0")],
)
def test_another_version_or_switch_is_refused(switch, version, cause, monkeypatch):
    monkeypatch.setenv("CUMOE_VLLM", switch)
    monkeypatch.setattr(plugin, "version", lambda _: version)
    with pytest.raises(ValueError, match=cause):
        plugin.register()


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [("mish", {}, "no activation like vLLM's 'mish'"), ("gelu", {"swiglu_limit": 7}, "no limit")],
)
def test_an_activation_that_cumoe_lacks_is_refused(name, fields, cause):
    activation = Enum("Activations", {"ONLY": name}).ONLY
    config = SimpleNamespace(activation=activation, **dict.fromkeys(PARAMETERS) | fields)
    with pytest.raises(ValueError, match=cause):
        activation_of(config, Config({}, "config"))


def drawn(name, rng):
    """A layer's parameters as vLLM's loader leaves them, and the experts that they stand for."""
    writer, axis = WRITERS[name]
    shapes = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
    stacks, values = [], []
    for module, shape in shapes.items():
        tensors, exact = zip(
            *(writer.draw(rng, module, shape) for _ in range(EXPERTS)), strict=True
        )
        stacks.append({key: np.stack([own[key] for own in tensors]) for key in tensors[0]})
        values.append(np.stack(exact).astype(np.float32))
    gate, up, down = stacks
    parameters = {}
    for key in down.keys() - {"g_idx", "weight_shape"}:
        pair = gate[key], up[key]
        joined = np.stack(pair, 1) if up[key].ndim == 1 else np.concatenate(pair, 1 + axis)
        parameters |= {f"w13_{key}": joined, f"w2_{key}": down[key]}
    return parameters, cumoe.Experts(*values)


@pytest.fixture
def prepared(torch, to_torch, rng):
    """A module, the experts that are made of its parameters, and those that they stand for."""
    from cumoe.interop.vllm.weights import experts_of, free_repacked

    def prepare(name):
        (parameters, exact), layer = drawn(name, rng), torch.nn.Module()
        for key, array in parameters.items():
            layer.register_parameter(key, torch.nn.Parameter(to_torch(array), requires_grad=False))
        method = method_of(Config(WRITERS[name][0].config, "config"))
        experts = experts_of(
            {key: x.data for key, x in layer.named_parameters()},
            method("experts.0.up_proj", routed=True),
            activation=cumoe.SWIGLU,
            width=WIDTH,
        )
        free_repacked(layer, experts)
        return layer, experts, exact

    return prepare


def assert_runs_as(experts, exact, to_torch, rng):
    x = rng.normal(size=(24, HIDDEN)).astype(w.BF16)
    ids = np.argsort(rng.random((24, EXPERTS)))[:, :2].astype(np.int32)
    weights = rng.random((24, 2), np.float32)
    got = cumoe.moe(to_torch(x), experts, to_torch(ids), to_torch(weights)).float().cpu().numpy()
    limit = LIMITS[experts.act_format and experts.act_format.element]
    assert relative_error(got, cumoe.moe(x.astype(np.float32), exact, ids, weights)) < limit


@pytest.mark.parametrize("name", WRITERS)
def test_parameters_become_experts_that_can_be_reloaded(name, prepared, to_torch, rng):
    (_, experts, exact), (_, new, new_exact) = prepared(name), prepared(name)
    assert_runs_as(experts, exact, to_torch, rng)
    cumoe.reload(experts, new)
    assert_runs_as(experts, new_exact, to_torch, rng)


@pytest.mark.parametrize("name", WRITERS)
def test_weights_are_held_once(name, prepared):
    layer, experts, _ = prepared(name)
    storages = (x.untyped_storage() for x in (*layer.parameters(), *arrays(experts)))
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    codes = 3 * EXPERTS * HIDDEN * WIDTH * experts.up.format.bits // 8
    assert codes < held < 1.2 * codes
    assert all(matrix.packed() is matrix for matrix in (experts.gate, experts.up, experts.down))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int32"])
def test_one_expert_that_was_not_loaded_is_found(dtype, torch, device):
    from cumoe.interop.vllm.weights import check_loaded, mark_unloaded

    layer, zeros = torch.nn.Module(), torch.zeros(EXPERTS, 8, 16, device=device)
    for name in "w13_weight", "w2_weight":
        layer.register_parameter(name, torch.nn.Parameter(zeros.to(getattr(torch, dtype)), False))
    mark_unloaded(layer)
    layer.w13_weight.copy_(zeros)
    layer.w2_weight[1:].copy_(zeros[1:])
    with pytest.raises(ValueError, match="found no weights"):
        check_loaded(layer)
    layer.w2_weight.copy_(zeros)
    check_loaded(layer)


@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
def test_the_benchmarks_dequantized_model_is_its_quantized_one(scheme, torch, device):
    from benchmarks.vllm import model

    def module(**parameters):
        own = torch.nn.Module()
        for name, (columns, dtype) in parameters.items():
            x = torch.empty(2, 8, columns, dtype=dtype, device=device)
            own.register_parameter(name, torch.nn.Parameter(x, requires_grad=False))
        return own

    format, scale = (cumoe.INT4, torch.bfloat16) if scheme == "int4" else (cumoe.MXFP4, torch.uint8)
    groups = 256 // model.GROUPS[scheme]
    packed = module(w2_weight_packed=(128, torch.uint8), w2_weight_scale=(groups, scale))
    dequantized = module(w2_weight=(256, torch.float32))
    torch.set_default_dtype(torch.bfloat16)  # as while vLLM loads
    try:
        model.fill(packed, scheme)
    finally:
        torch.set_default_dtype(torch.float32)
    model.fill(dequantized, scheme)
    weights = cumoe.QArray(packed.w2_weight_packed.data, packed.w2_weight_scale.data, format)
    assert torch.equal(cumoe.dequantize(weights).float(), dequantized.w2_weight)
