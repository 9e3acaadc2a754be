"""Models that ModelOpt, Quark and AutoRound quantized and saved; see tests/vectors/README.md."""

import json

import pytest
from safetensors.numpy import load_file
from support import VECTORS, relative_error

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, FP8_ROW, FP8_TENSOR, MXFP4, MXFP8, NVFP4, Format
from cumoe.checkpoints.config import Config
from cumoe.checkpoints.schemes import find_method, read_linear
from cumoe.checkpoints.storage.folder import Folder
from cumoe.checkpoints.storage.safetensors import Shards
from cumoe.checkpoints.storage.tensors import Tensors

INT4, INT8 = Format("int4", (1, 32)), Format("int8", (1, 32))
KEY = "model.layers.0.self_attn.k_proj"

# The weights and the activations of the experts, and then of attention if they differ.
EXPORTS = {
    "auto_round_asym": [(INT4, None)],
    "auto_round_awq": [(INT4, None)],
    "auto_round_gptq": [(INT4, None), (INT8, None)],
    "auto_round_gptq_asym": [(INT4, None)],
    "modelopt_fp8": [(FP8_TENSOR, FP8_TENSOR)],
    "modelopt_fp8_blocks": [(FP8_BLOCK, FP8_GROUP)],
    "modelopt_fp8_rows": [(FP8_ROW, FP8_ROW)],
    "modelopt_mixed": [(NVFP4, None), (FP8_TENSOR, FP8_TENSOR)],
    "modelopt_mxfp4": [(MXFP4, MXFP4)],
    "modelopt_mxfp8": [(MXFP8, MXFP8)],
    "quark_mxfp4": [(MXFP4, MXFP4), (FP8_ROW, FP8_ROW)],
    "quark_mxfp4_fp8": [(MXFP4, FP8_TENSOR), (FP8_TENSOR, FP8_TENSOR)],
}


def assert_multiplies(weights, module, folder):
    expected = load_file(folder / "expected.safetensors")
    y = cumoe.matmul(expected["x"][:, : weights.shape[1]], weights)
    assert relative_error(y, expected[module]) < 1e-5


def method_in(folder):
    config = json.loads((folder / "config.json").read_text())
    return find_method(Folder(folder), Config(config, "config.json"))


def test_every_folder_is_listed():
    assert sorted(EXPORTS) == sorted(path.name for path in (VECTORS / "exports").iterdir())


@pytest.mark.parametrize("name", EXPORTS)
def test_experts(name):
    folder = VECTORS / "exports" / name
    experts = cumoe.load(folder, 0).experts
    for role in ("gate", "up", "down"):
        for e, weights in enumerate(getattr(experts, role)):
            assert_multiplies(weights, f"model.layers.0.mlp.experts.{e}.{role}_proj", folder)
    stated = method_in(folder).stated("model.layers.0.mlp.experts.0.up_proj", routed=True)
    assert (stated.format, stated.act_format) == EXPORTS[name][0]
    assert method_in(folder).stated("model.layers.0.mlp.gate") is None


@pytest.mark.parametrize("name", EXPORTS)
def test_attention(name):
    folder = VECTORS / "exports" / name
    tensors = Tensors(Shards(Folder(folder)), [""])
    layer = read_linear(tensors, KEY, method_in(folder))
    assert_multiplies(layer.weight, KEY, folder)
    assert (layer.weight.format, layer.act_format) == EXPORTS[name][-1]
    assert layer.names == {name for name in tensors if name.startswith(KEY)}
