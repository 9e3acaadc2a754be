"""Small checkpoints through vLLM's own loader, against `load`."""

import json
from dataclasses import replace
from functools import partial
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import writers as w
from blocks import Block, BlockLoader, as_rank, engine_config, error_of, synthetic, tensors_of
from safetensors.torch import save_file
from support import VECTORS
from test_load_schemes import SCHEMES
from vllm.model_executor.layers.quantization import moe_wna16
from vllm.model_executor.layers.quantization.inc.schemes import inc_wna16_moe

import cumoe

REFUSED_BY_VLLM = {"mixtral_gptq_int8_actorder": "desc_act", "w4afp8": "divisible by 256"}
FOLDERS = [
    folder
    for kind in ("checkpoints", "compressed_tensors")
    for folder in sorted((VECTORS / kind).iterdir())
    if folder.name not in REFUSED_BY_VLLM
]

# Keys that real checkpoints have and vLLM asks for, though `load` does without them.
MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"]}
QUARK = {
    "export": {"weight_format": "real_quantized", "kv_cache_group": []},
    "exclude": ["lm_head"],
    "layer_quant_config": {},
    "layer_type_quant_config": {},
}
QUARK_MXFP4 = w.QUARK_MXFP4 | {"is_dynamic": False}

AS_THEY_ARE = (
    "fp8 block ue8m0",
    "fp8 tensor dynamic",
    "fp8 tensor static",
    "gptq symmetric",
    "gptq whole rows",
    "auto-round",
    "auto-round awq",
    "ct fp8 tensor static",
    "ct int8 channel",
    "ct packed 8 bits",
    "ct packed channel",
    "ct packed w4a8",
    "ct nvfp4",
    "ct mxfp4",
    "ct mxfp4 by fp8",
)
WRITERS = {name: SCHEMES[name][0] for name in AS_THEY_ARE} | {
    "fp8 with mxfp4 experts": w.Writer(w.FP8.config | {"store_dtype": "mxfp4"}, w.unpacked_mxfp4),
    "awq": w.AWQ.but(zero_point=True),
    "ct int8 with 4-bit weights": w.compressed(
        "int-quantized",
        w.arguments("int", 4, "channel"),
        w.INT8_TOKENS,
        partial(w.by_row, dtype=np.int8, narrow=True),
    ),
    "modelopt fp8": w.MODELOPT_FP8.but(**MODELOPT),
    "modelopt nvfp4": w.MODELOPT_NVFP4.but(**MODELOPT),
    "modelopt w4a16 nvfp4": SCHEMES["modelopt w4a16 nvfp4"][0].but(**MODELOPT),
    "modelopt mxfp8": SCHEMES["modelopt mxfp8"][0].but(**MODELOPT),
    "minimax nvfp4": w.MINIMAX_NVFP4.but(ignored_layers=["lm_head"]),
    "quark mxfp4": w.quark(QUARK_MXFP4, QUARK_MXFP4 | {"is_dynamic": True}, w.unpacked_mxfp4).but(
        **QUARK
    ),
    "quark fp8": SCHEMES["quark fp8 static"][0].but(**QUARK),
}


@pytest.fixture(autouse=True)
def integer_loaders_as_on_a_gpu(monkeypatch):
    """On a CPU vLLM loads neither AutoRound's experts, nor AWQ's in sizes unfit for Marlin."""
    gpu = Mock(is_cpu=lambda: False, is_xpu=lambda: False)
    gpu.get_device_capability().to_int.return_value = 90
    for module in inc_wna16_moe, moe_wna16:
        monkeypatch.setattr(module, "current_platform", gpu)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_checkpoint_of_other_writers(folder):
    assert error_of([Block(engine_config(folder))], folder) < 1e-5


@pytest.mark.parametrize(("name", "cause"), REFUSED_BY_VLLM.items())
def test_vllm_refuses_the_other_checkpoints(name, cause):
    [folder] = VECTORS.glob(f"*/{name}")
    with pytest.raises((ValueError, AssertionError), match=cause):
        Block(engine_config(folder))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_unquantized_experts(dtype, tmp_path):
    folder, stored = synthetic(tmp_path), getattr(torch, dtype)
    tensors = {name: tensor.to(stored, copy=True) for name, tensor in tensors_of(folder)}
    save_file(tensors, folder / "model.safetensors")
    block = Block(engine_config(folder, dtype=dtype))
    assert block.experts.up.dtype == stored
    assert error_of([block], folder) < 1e-5


@pytest.mark.parametrize("name", WRITERS)
def test_a_scheme(name, tmp_path):
    folder = synthetic(tmp_path, WRITERS[name])
    assert error_of([Block(engine_config(folder))], folder) < 1e-5


@pytest.mark.parametrize(
    ("format", "options"),
    [
        (cumoe.INT4, {"zero_points": True}),
        (cumoe.FP8_BLOCK, {"act_format": cumoe.FP8_GROUP}),
        (cumoe.MXFP4, {}),
        (cumoe.NVFP4, {}),
    ],
    ids=str,
)
def test_what_cumoe_writes(format, options, tmp_path):
    folder = cumoe.quantize_checkpoint(whole(tmp_path), tmp_path / "new", format, **options)
    assert error_of([Block(engine_config(folder))], folder) < 1e-5


def test_vllm_refuses_the_gpt_oss_that_cumoe_writes(tmp_path):
    folder = cumoe.quantize_checkpoint(whole(tmp_path, "gpt_oss"), tmp_path / "new", cumoe.INT4)
    with pytest.raises(ValueError, match="same quantization scheme"):
        Block(engine_config(folder))


def test_an_expert_that_was_not_loaded_is_refused(tmp_path):
    folder = synthetic(tmp_path, w.FP8)
    others = {name: x.clone() for name, x in tensors_of(folder) if ".experts.5." not in name}
    save_file(others, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts: .* found no weights"):
        Block(engine_config(folder))


def whole(parent, model_type="qwen3_moe"):
    """An unquantized checkpoint with a block in each of its two layers."""
    folder = synthetic(parent / "source", None, model_type)
    tensors = dict(tensors_of(folder))
    first = {name.replace("layers.1", "layers.0"): x.clone() for name, x in tensors.items()}
    save_file(first | tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("scales_first", [False, True])
def test_w4afp8_keeps_the_static_scales_that_vllm_drops(model_type, scales_first, tmp_path):
    folder = synthetic(tmp_path, w.W4AFP8, model_type)
    tensors = sorted(tensors_of(folder), key=lambda x: x[0].endswith("input_scale") != scales_first)
    with patch.object(BlockLoader, "get_all_weights", return_value=tensors):
        block = Block(engine_config(folder))
    assert block.experts.act_format == cumoe.FP8_TENSOR
    assert error_of([block], folder) < 1e-5


@pytest.mark.parametrize("projection", ["w1", "w2", "w3"])
def test_one_static_scale_that_differs_or_is_missing_is_noticed(projection, tmp_path):
    folder = synthetic(tmp_path, w.W4AFP8)
    tensors = {name: x.clone() for name, x in tensors_of(folder)}
    tensors[name := f"model.layers.1.mlp.experts.5.{projection}.input_scale"] *= 2
    save_file(tensors, folder / "model.safetensors")
    block = Block(engine_config(folder))
    assert block.experts.act_format == cumoe.FP8_ROW
    assert error_of([block], folder) < 1e-5
    del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match="found no input_scale"):
        Block(engine_config(folder))


def test_gpt_oss_keeps_the_activation_that_vllm_drops(tmp_path):
    folder = synthetic(tmp_path, w.MXFP4, "gpt_oss")
    config = json.loads((folder / "config.json").read_text())
    config |= {"swiglu_limit": 0.5, "swiglu_alpha": 1.25}
    (folder / "config.json").write_text(json.dumps(config))
    block = Block(engine_config(folder))
    assert (block.experts.activation.alpha, block.experts.activation.limit) == (1.25, 0.5)
    assert error_of([block], folder) < 1e-5


@pytest.mark.parametrize("name", ["gptq v1 4 bits", "gptq v2 4 bits", "gptq v1 8 bits"])
def test_gptq_with_zero_points(name, tmp_path):
    folder = synthetic(tmp_path, SCHEMES[name][0])
    assert error_of([Block(engine_config(folder, quantization="moe_wna16"))], folder) < 1e-5


def test_modelopt_config_in_its_own_file(tmp_path):
    folder = synthetic(tmp_path, w.MODELOPT_NVFP4)
    config = json.loads((folder / "config.json").read_text())
    keys = config.pop("quantization_config") | {"exclude_modules": ["lm_head"]}
    own = {"producer": {"name": "modelopt"}, "quantization": keys | {"kv_cache_quant_algo": None}}
    (folder / "hf_quant_config.json").write_text(json.dumps(own))
    (folder / "config.json").write_text(json.dumps(config))
    assert error_of([Block(engine_config(folder))], folder) < 1e-5


@pytest.mark.parametrize(
    ("writer", "model_type", "width"),
    [
        (w.FP8, "qwen3_moe", 384),
        (w.GPTQ, "qwen3_moe", 384),
        (w.AWQ.but(zero_point=True), "qwen3_moe", 192),
        (WRITERS["modelopt nvfp4"], "qwen3_moe", 256),
        (w.MXFP4, "gpt_oss", 96),
    ],
    ids=["fp8 block", "gptq", "awq", "nvfp4", "gpt-oss"],
)
def test_tensor_parallel_shares_add_up(writer, model_type, width, tmp_path):
    """Most of these widths put the cut within a block. Activations would be grouped otherwise."""
    folder, blocks = synthetic(tmp_path, writer, model_type, width), []
    for rank in range(2):
        with as_rank(tp_size=2, tp_rank=rank):
            blocks.append(Block(engine_config(folder)))
        method = blocks[-1].routed.quant_method
        method.experts = replace(
            method.experts, act_format=None, input_scale=None, hidden_scale=None
        )
    assert error_of(blocks, folder, act_format=None) < 1e-5


@pytest.mark.parametrize("writer", [w.FP8, w.W4AFP8], ids=["fp8 block", "w4afp8"])
def test_expert_parallel_shares_add_up(writer, tmp_path):
    folder, blocks = synthetic(tmp_path, writer), []
    for rank in range(3):
        with as_rank(ep_size=3, ep_rank=rank, use_ep=True):
            blocks.append(Block(engine_config(folder)))
    assert [len(block.experts) for block in blocks] == [3, 3, 2]
    assert error_of(blocks, folder) < 1e-5
