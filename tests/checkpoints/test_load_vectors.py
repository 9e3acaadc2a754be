"""Loaded layers against transformers' outputs; see tests/vectors/README.md."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from support import VECTORS, get, put, relative_error

import cumoe
from cumoe.formats import BF16

FP8_FOLDER = VECTORS / "checkpoints/deepseek_v3_fp8_block"
UNQUANTIZED = ["granite_moe_bf16", "llama4_bf16", "qwen3_moe_bf16"]


def error_of(layer, expected, device):
    """The error of the layer's output, once its routing is seen to match."""
    x = put(expected["x"] if device == "cpu" else expected["x"].astype(BF16), device)
    ids, weights = (get(part) for part in layer.route(x))
    order = np.argsort(ids)
    np.testing.assert_array_equal(np.take_along_axis(ids, order, 1), expected["topk_ids"])
    np.testing.assert_allclose(
        np.take_along_axis(weights, order, 1), expected["topk_weights"], rtol=1e-5
    )
    return relative_error(get(layer(x)), expected["output"])


@pytest.mark.parametrize("name", UNQUANTIZED)
def test_unquantized(name, device):
    folder = VECTORS / "checkpoints" / name
    layer = cumoe.load(folder, 1, device=device)
    assert layer.experts.act_format is None
    error = error_of(layer, load_file(folder / "expected.safetensors"), device)
    assert error < (1e-5 if device == "cpu" else 0.015)


def test_block_fp8(device):
    layer = cumoe.load(FP8_FOLDER, 1, device=device)
    assert layer.experts.up.format == cumoe.FP8_BLOCK
    assert layer.experts.act_format == layer.shared.act_format == cumoe.FP8_GROUP
    assert error_of(layer, load_file(FP8_FOLDER / "expected.safetensors"), device) < 0.06


def test_block_fp8_with_unquantized_activations():
    layer = cumoe.load(FP8_FOLDER, 1, act_format=None)
    assert error_of(layer, load_file(FP8_FOLDER / "expected.safetensors"), "cpu") < 1e-5


def test_published_granite_by_name(device):
    path = VECTORS / "real/granite_layer.safetensors"
    with safe_open(path, "numpy") as file:
        about = file.metadata()
    try:
        layer = cumoe.load(
            about["model"], int(about["layer"]), device=device, revision=about["revision"]
        )
    except ConnectionError as error:
        pytest.skip(str(error))
    assert error_of(layer, load_file(path), device) < (1e-5 if device == "cpu" else 0.015)
