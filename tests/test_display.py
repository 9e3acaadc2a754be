"""Values print as a line, and show as a table in a notebook."""

from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from support import put

import cumoe
from cumoe.base.display import Summarized, in_bytes
from cumoe.base.dtypes import BF16
from cumoe.formats import PRESETS


def table(value):
    """The notebook's table, as its heading and its cells by their column."""
    (_, *names), (title, *cells) = ElementTree.fromstring(value._repr_html_()).iter("tr")
    return title.text, {name.text: cell.text for name, cell in zip(names, cells, strict=True)}


@pytest.fixture
def layer():
    w = np.ones((3, 4, 128, 128), BF16)
    experts = cumoe.Experts(*(cumoe.quantize(part, cumoe.MXFP4) for part in w))
    return cumoe.MoE(
        cumoe.Router(np.ones((8, 128), BF16), 2), experts, shared=cumoe.Experts(*w[:, :1])
    )


def test_each_value_has_one_line_and_a_table_of_the_same_facts(layer, device):
    layer, ids = layer.to(device), put(np.zeros((5, 2), np.int32), device)
    where = "cpu" if device == "cpu" else "cuda:0"
    experts = "E=4, I=128, H=128, format=MXFP4, act_format=None, bits/weight=4.25"
    lines = {
        cumoe.NVFP4: "Format(name=NVFP4, element=e2m1, block=1x16, scale=e4m3, bits/weight=4.5)",
        cumoe.Format("e5m2", (1, None)): (
            "Format(element=e5m2, block=1xK, scale=float32, bits/weight=8)"
        ),
        layer.experts.up: (
            "QArray(shape=[4, 128, 128], format=MXFP4, bits/weight=4.25, memory=34.8 kB, "
            f"device={where})"
        ),
        cumoe.plan(ids, 4, capacity=3): f"Plan(T=5, k=2, E=4, R=12, memory=136 B, device={where})",
        layer.experts: f"Experts({experts}, memory=104 kB, device={where})",
        layer: (
            f"MoE(routing=top 2 of 8 by softmax, {experts}, memory=205 kB, device={where}, "
            "shared I=128)"
        ),
    }
    for value, line in lines.items():
        assert repr(value) == line
        title, facts = table(value)
        assert f"{title}({', '.join(map('='.join, facts.items()))})" == line


@pytest.mark.parametrize("format", PRESETS.values(), ids=str)
def test_a_format_gives_the_bits_that_a_large_matrix_takes(format):
    q = cumoe.quantize(np.zeros((128, 8192), BF16), format)
    assert table(format)[1]["bits/weight"] == table(q)[1]["bits/weight"]


def test_experts_name_each_of_their_formats(layer):
    mixed = replace(layer.experts, gate=None, down=np.ones((4, 128, 128), np.float16))
    assert "format=MXFP4/float16, act_format=None, bits/weight=10.1," in repr(mixed)


def test_an_empty_array_has_no_bits_per_weight():
    q = cumoe.quantize(np.ones((0, 32)), cumoe.MXFP4)
    assert repr(q) == "QArray(shape=[0, 32], format=MXFP4, memory=0 B, device=cpu)"


def test_torch_tensors_print_as_arrays_do(layer, device, to_torch):
    assert repr(to_torch(layer.shared)) == repr(layer.shared.to(device))


def test_a_value_prints_inside_jit(layer):
    jax = pytest.importorskip("jax")
    pytest.importorskip("cumoe.interop.jax")
    lines = []
    jax.jit(lambda experts: lines.append(repr(experts)))(layer.shared)
    assert lines == ["Experts(E=1, I=128, H=128, format=bfloat16, act_format=None)"]


def test_text_stays_text():
    text = '<script>alert("&")</script>'

    class Named(Summarized):
        def _facts(self):
            return {text: text}

    assert table(Named()) == ("Named", {text: text})


def test_sizes_have_three_digits():
    sizes = 999, 1000, 999_999, 26_738_688, 1_500_000_000_000
    assert list(map(in_bytes, sizes)) == ["999 B", "1 kB", "1 MB", "26.7 MB", "1500 GB"]
