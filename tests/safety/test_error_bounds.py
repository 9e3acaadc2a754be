"""What quantizing may cost in each format, as the table in docs/guarantees.md has it."""

import re
from fractions import Fraction

import formulas
import numpy as np
import pytest
from support import ROOT, put, relative_error, wide

import cumoe
from cumoe.base.dtypes import BF16
from cumoe.formats import PRESETS


def table():
    """Each preset's largest error over its block's amax, and its error on normal values."""
    text = (ROOT / "docs/guarantees.md").read_text("utf-8")
    rows = re.findall(r"^\| ((?:`\w+`,? )+)\| (\d+/\d+) \| (0\.\d+) \|$", text, re.M)
    return {
        name: (float(Fraction(most)), float(usual))
        for names, most, usual in rows
        for name in re.findall(r"\w+", names)
    }


@pytest.mark.parametrize("name", PRESETS)
def test_the_documented_errors_hold_and_are_nearly_reached(name, device, rng):
    format, (most, usual) = PRESETS[name], table()[name]
    x = rng.standard_normal((256, 1024)).astype(BF16)
    assert 0.9 < relative_error(round_trip(x, format, device), x) / usual < 1.1

    x = (rng.uniform(-1, 1, (256, 1024)) * 2 ** rng.uniform(-2, 2, (256, 1))).astype(BF16)
    errors, sizes = np.abs(round_trip(x, format, device) - wide(x)), np.abs(wide(x))
    worst = max(errors[own].max() / sizes[own].max() for _, own in formulas.blocks(x.shape, format))
    assert 0.9 * most < worst <= most * (1 + 2.0**-14)  # float32 may round a tie either way


def round_trip(x, format, device):
    return wide(cumoe.dequantize(cumoe.quantize(put(x, device), format)))
