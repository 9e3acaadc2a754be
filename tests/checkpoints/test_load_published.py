"""Miniatures of the checkpoints that people most run, against the formulas in `published`."""

import numpy as np
import pytest
from published import CHECKPOINTS, LAYER, Miniature
from safetensors.numpy import load_file
from support import VECTORS, put, relative_error
from writers import BF16

import cumoe

LIMITS = {None: 0.015, "e4m3": 0.06, "e2m1": 0.22}
"""By the element of the routed experts' activations."""


def assert_computes(folder, device, x, output, **inputs):
    """With unquantized activations, and then with the checkpoint's."""
    x = put(x if device == "cpu" else x.astype(BF16), device)
    inputs = {name: put(value, device) for name, value in inputs.items()}
    y = cumoe.load(folder, LAYER, device=device, act_format=None)(x, **inputs)
    assert relative_error(y, output) < (1e-5 if device == "cpu" else LIMITS[None])
    layer = cumoe.load(folder, LAYER, device=device)
    act_format = layer.experts.act_format
    assert relative_error(layer(x, **inputs), output) < LIMITS[act_format and act_format.element]
    return layer


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_miniature(name, device, tmp_path):
    model = Miniature(CHECKPOINTS[name])
    folder, token_ids = model.save(tmp_path), model.token_ids.astype(np.int32)
    layer = assert_computes(folder, device, model.x, model.output, token_ids=token_ids)
    assert isinstance(layer.experts.up, cumoe.QArray) == (CHECKPOINTS[name].writer is not None)


@pytest.mark.parametrize("folder", sorted(VECTORS.glob("published/*")), ids=lambda path: path.name)
def test_a_miniature_that_the_schemes_own_tool_wrote(folder, device):
    expected = load_file(folder / "expected.safetensors")
    layer = assert_computes(folder, device, expected["x"], expected["output"])
    assert layer.experts.up.format.bits == 4
