"""Every MoE architecture of transformers, with all its matrices outside the blocks in FP8.

None of its linear layers may be decoded. By default a few are tried, and `make census` tries all.
"""

import json
import math
import random

import pytest

import cumoe
from cumoe.checkpoints.families import FAMILIES
from cumoe.checkpoints.request import Request

transformers = pytest.importorskip("transformers")
census = pytest.importorskip("census")

import torch  # noqa: E402
from transformers.core_model_loading import revert_weight_conversion  # noqa: E402

from cumoe.interop.transformers.division import Division  # noqa: E402

QUICK = ["aria", "deepseek_v4", "ergo"]


def pytest_generate_tests(metafunc):
    names = list(census.discover()) if metafunc.config.getoption("--exhaustive") else QUICK
    known = [name for name in names if name in transformers.CONFIG_MAPPING and name in FAMILIES]
    metafunc.parametrize("model_type", known)


def write_header(path, tensors):
    """A file of these types and shapes. No weight is read, so they are a hole, and take no room."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * {"F8_E4M3": 1, "F32": 4, "I64": 8}[dtype]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def test_no_quantized_linear_layer_is_left_to_transformers(model_type, tmp_path):
    model = census.build(model_type, random.Random(0), "")
    model.config.dtype = torch.bfloat16
    state = model.state_dict()
    blocks = census.blocks_of(model).values()
    inside = tuple(f"{block.name}.{part}." for block in blocks for part in block.parts)
    stored = {key: x for key, x in state.items() if key not in model.all_tied_weights_keys}
    in_blocks = revert_weight_conversion(
        model, {key: x for key, x in stored.items() if key.startswith(inside)}
    )
    tensors = {}
    for name, x in revert_weight_conversion(model, stored).items():
        tensors[name] = "F32" if x.is_floating_point() else "I64", x.shape
        if name.endswith(".weight") and x.ndim == 2 and name not in in_blocks:
            tensors |= {name: ("F8_E4M3", x.shape), f"{name}_scale": ("F32", ())}
    write_header(tmp_path / "model.safetensors", tensors)
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    division = Division(cumoe.Checkpoint(tmp_path), Request(), None)
    division.divide(model, lambda key: torch.device("cpu"))
    assert len(division.parts) > len(blocks)
    decoded = (name for name in division.state if tensors[name][0] == "F8_E4M3")
    keys = [division.names.key_of(name) for name in decoded]
    owners = {key: model.get_submodule(key.removesuffix(".weight")) for key in keys}
    assert [key for key, owner in owners.items() if isinstance(owner, torch.nn.Linear)] == []
