"""Loaded layers against other projects' outputs; see tests/vectors/README.md."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from support import VECTORS, get, put, relative_error

import cumoe
from cumoe.base.dtypes import BF16, FP16
from cumoe.qarray import storage

LIMITS = {None: 0.015, "int8": 0.03, "e4m3": 0.06, "e2m1": 0.22}
"""By the element of the activations."""

BY_TOKEN = cumoe.Format("e2m1", (1, 16))

# Each folder's weights and activations. Where scales are static, each expert has its own.
FOLDERS = {
    "deepseek_v3_fp8_block": (cumoe.FP8_BLOCK, cumoe.FP8_GROUP),
    "gpt_oss_mxfp4": (cumoe.MXFP4, None),
    "granite_moe_bf16": (BF16, None),
    "llama4_bf16": (BF16, None),
    "mixtral_awq": (cumoe.INT4, None),
    "mixtral_fp8_static": (cumoe.FP8_TENSOR, cumoe.FP8_ROW),
    "mixtral_gptq_int8_actorder": (cumoe.Format("int8", (1, 64)), None),
    "qwen2_moe_gptq_int4": (cumoe.INT4, None),
    "qwen3_moe_bf16": (BF16, None),
    "qwen3_moe_nvfp4_ct": (cumoe.NVFP4, BY_TOKEN),
    "qwen3_moe_nvfp4_modelopt": (cumoe.NVFP4, BY_TOKEN),
    "qwen3_moe_w4a16_ct": (cumoe.INT4, None),
    "qwen3_moe_w8a8_int8_ct": (cumoe.INT8_ROW, cumoe.INT8_ROW),
}


def error_of(layer, expected, device):
    """The error of the layer's output, once its routing is seen to match."""
    dtype = FP16 if layer.router.weight.dtype == FP16 else BF16
    x = put(expected["x"] if device == "cpu" else expected["x"].astype(dtype), device)
    ids, weights = (get(part) for part in layer.route(x))
    order = np.argsort(ids)
    np.testing.assert_array_equal(np.take_along_axis(ids, order, 1), expected["topk_ids"])
    np.testing.assert_allclose(
        np.take_along_axis(weights, order, 1), expected["topk_weights"], rtol=1e-5
    )
    return relative_error(get(layer(x)), expected["output"])


def test_every_folder_is_listed():
    assert sorted(FOLDERS) == sorted(path.name for path in (VECTORS / "checkpoints").iterdir())


@pytest.mark.parametrize("name", FOLDERS)
def test_unquantized_activations(name, device):
    folder = VECTORS / "checkpoints" / name
    layer = cumoe.load(folder, 1, device=device, act_format=None)
    assert storage(layer.experts.up) == FOLDERS[name][0]
    error = error_of(layer, load_file(folder / "expected.safetensors"), device)
    assert error < (1e-5 if device == "cpu" else LIMITS[None])


@pytest.mark.parametrize("name", FOLDERS)
def test_the_checkpoints_own_activations(name, device):
    folder, (_, act_format) = VECTORS / "checkpoints" / name, FOLDERS[name]
    layer, expected = (
        cumoe.load(folder, 1, device=device),
        load_file(folder / "expected.safetensors"),
    )
    for experts in [layer.experts] if layer.shared is None else [layer.experts, layer.shared]:
        assert experts.act_format == act_format
        assert experts.input_scale is experts.hidden_scale is None
    error = error_of(layer, expected, device)
    assert error < LIMITS[act_format and act_format.element]
    if act_format is not None:
        assert error > 0.7 * relative_error(expected["output_act_quant"], expected["output"])


@pytest.mark.parametrize(
    ("preset", "format", "act_format"),
    [
        ("fp8", cumoe.FP8_TENSOR, cumoe.FP8_TENSOR),
        ("fp8_block", cumoe.FP8_BLOCK, cumoe.FP8_GROUP),
        ("fp8_dynamic", cumoe.FP8_ROW, cumoe.FP8_ROW),
        ("mxfp4", cumoe.MXFP4, cumoe.MXFP4),
        ("mxfp8", cumoe.MXFP8, cumoe.MXFP8),
        ("w2a16", cumoe.INT4, None),
        ("w3a16", cumoe.INT4, None),
        ("w4a16_asym", cumoe.INT4, None),
        ("w4afp8", cumoe.INT4, cumoe.FP8_ROW),
        ("w8a16", cumoe.INT8_GROUP, None),
    ],
    ids=str,
)
def test_compressed_tensors_presets(preset, format, act_format):
    folder = VECTORS / "compressed_tensors" / preset
    experts, expected = cumoe.load(folder, 0).experts, load_file(folder / "expected.safetensors")
    assert (experts.up.format, experts.act_format) == (format, act_format)
    for name in ("gate", "up", "down"):
        weights = getattr(experts, name)[0]
        y = cumoe.matmul(expected["x"][:, : weights.shape[1]], weights)
        assert relative_error(y, expected[name]) < 1e-5


@pytest.mark.gpu
def test_a_gpu_holds_only_what_the_kernels_read():
    layer = cumoe.load(VECTORS / "checkpoints/mixtral_gptq_int8_actorder", 1, device="cuda")
    for weights in (layer.experts.gate, layer.experts.up, layer.experts.down):
        assert weights.group_index is None
        assert weights.packed() is weights


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_published_granite_by_name(fp8, device):
    formats = {"format": cumoe.FP8_BLOCK, "act_format": cumoe.FP8_GROUP} if fp8 else {}
    path = VECTORS / "real/granite_layer.safetensors"
    with safe_open(path, "numpy") as file:
        about = file.metadata()
    try:
        layer = cumoe.load(
            about["model"],
            int(about["layer"]),
            device=device,
            revision=about["revision"],
            **formats,
        )
    except ConnectionError as error:
        pytest.skip(str(error))
    limit = 0.07 if fp8 else 1e-5 if device == "cpu" else 0.015
    assert error_of(layer, load_file(path), device) < limit
