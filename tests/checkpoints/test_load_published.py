"""Miniatures of the checkpoints that people most run, against the formulas in `published`."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import writers as w
from published import CHECKPOINTS, INKLINGS, LAYER, Miniature
from safetensors.numpy import load_file
from support import VECTORS, put, relative_error
from test_load_slices import assert_loads_what_cut_gives, slices

import cumoe
from cumoe.base.values import arrays

LIMITS = {None: 0.015, "e4m3": 0.06, "e2m1": 0.22}
"""By the element of the routed experts' activations."""

ALL = CHECKPOINTS | INKLINGS
V4 = CHECKPOINTS["deepseek-ai/DeepSeek-V4-Pro"]


@cache
def miniature(name):
    return Miniature(ALL[name])


def assert_computes(folder, device, x, output, **inputs):
    """With unquantized activations, and then with the checkpoint's."""
    x = put(x if device == "cpu" else x.astype(w.BF16), device)
    inputs = {name: put(value, device) for name, value in inputs.items()}
    y = cumoe.load(folder, LAYER, device=device, act_format=None)(x, **inputs)
    assert relative_error(y, output) < (1e-5 if device == "cpu" else LIMITS[None])
    layer = cumoe.load(folder, LAYER, device=device)
    act_format = layer.experts.act_format
    assert relative_error(layer(x, **inputs), output) < LIMITS[act_format and act_format.element]
    return layer


@pytest.mark.parametrize("name", ALL)
def test_a_miniature(name, device, tmp_path):
    model = miniature(name)
    folder, token_ids = model.save(tmp_path), model.token_ids.astype(np.int32)
    layer = assert_computes(folder, device, model.x, model.output, token_ids=token_ids)
    assert isinstance(layer.experts.up, cumoe.QArray) == (ALL[name].writer is not None)


@pytest.mark.parametrize("name", sorted(path.name for path in (VECTORS / "published").iterdir()))
def test_a_miniature_that_another_project_wrote_or_read(name, device):
    """See tests/vectors/README.md."""
    folder = VECTORS / "published" / name
    expected = load_file(folder / "expected.safetensors")
    layer = assert_computes(folder, device, expected["x"], expected["output"])
    assert isinstance(layer.experts.up, cumoe.QArray)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_config_alone_tells_the_format_and_the_size(name, tmp_path):
    checkpoint = cumoe.Checkpoint(miniature(name).save(tmp_path))
    experts, told = checkpoint.layer(LAYER).experts, checkpoint.survey()[LAYER].routed
    assert {part.weights for part in told} == {str(getattr(experts.up, "format", "unquantized"))}
    held = sum(x.nbytes for x in arrays((experts.gate, experts.up, experts.down)))
    assert sum(part.nbytes for part in told) == pytest.approx(held, 0.05)


@pytest.mark.parametrize(
    ("writer", "format"),
    [
        (w.deepseek_v4(routed=w.deepseek_fp8), cumoe.FP8_BLOCK),
        (w.deepseek_v4(routed=w.FP8.draw, expert_dtype="fp8"), cumoe.FP8_BLOCK),
        (w.deepseek_v4(routed=w.MODELOPT_NVFP4.draw, moe_quant_algo="NVFP4"), cumoe.NVFP4),
        (w.deepseek_v4(moe_quant_algo="NVFP4"), cumoe.MXFP4),
    ],
    ids=["left in fp8", "base", "nvfp4", "left in mxfp4"],
)
def test_deepseek_v4_with_other_experts(writer, format, tmp_path):
    model = Miniature(replace(V4, writer=writer))
    layer = assert_computes(model.save(tmp_path), "cpu", model.x, model.output)
    assert layer.experts.up.format == format


def test_a_missing_outer_scale_is_not_taken_for_another_scheme(tmp_path):
    draw = w.respelled(w.MODELOPT_NVFP4.draw, weight_scale_2=None)
    model = Miniature(replace(V4, writer=w.deepseek_v4(routed=draw, moe_quant_algo="NVFP4")))
    with pytest.raises(ValueError, match=r"has no tensor .*experts\.0\.w1\.weight_scale_2"):
        cumoe.load(model.save(tmp_path), LAYER)


def test_the_static_scales_of_stacks_are_kept(tmp_path):
    for name in ("meta-models/Muse-Spark-Open-816B-A42B-NVFP4", "Inkling"):
        experts = cumoe.load(miniature(name).save(tmp_path), LAYER).experts
        scales = np.concatenate([experts.input_scale, experts.hidden_scale])
        np.testing.assert_allclose(scales, [5.5 / 2688, 33 / 2688], rtol=1e-6)


@pytest.mark.parametrize("name", ["deepseek-ai/DeepSeek-V4.1-Flash", "Inkling-2 NVFP4"])
def test_a_share_is_what_cutting_gives(name, tmp_path):
    assert_loads_what_cut_gives(miniature(name).save(tmp_path), slices(4)[1:2])
