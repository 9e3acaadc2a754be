"""The kernel of `quantize(search=True)` compiles with no GPU, as the host launches it."""

import re

import numpy as np
import pytest

pytest.importorskip("cupy")

from offline import compile_offline
from sampling import off_hopper

import cumoe
from cumoe import FP8_BLOCK, FP8_ROW, INT4, INT8_ROW, MXFP4, NVFP4
from cumoe.base.dtypes import BF16, FP16, FP32


def launches(gpu, format, dtype=BF16, weighted=False, **options):
    x, importance = gpu.put((np.empty((3, 64, 256), dtype), np.empty((3, 256), FP32)))
    options |= {"search": True, "importance": importance if weighted else None}
    return gpu.launches(lambda: cumoe.quantize(x, format, **options))


@pytest.mark.parametrize(
    ("format", "options"),
    [
        (INT4, {"weighted": True, "zero_points": True}),
        (NVFP4, {"weighted": True}),
        (FP8_ROW, {"dtype": FP16}),
        pytest.param(INT4, {}, marks=pytest.mark.exhaustive),
        pytest.param(MXFP4, {}, marks=pytest.mark.exhaustive),
        pytest.param(INT8_ROW, {"dtype": FP32, "zero_points": True}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_compiles_without_spills(format, options, imaginary_gpu, tmp_path):
    compiled = compile_offline(launches(imaginary_gpu, format, **options)[-1].kernel)
    assert set(re.findall(r"(\d+) bytes (?:stack|spill)", compiled.log)) == {"0"}
    sass = compiled.sass(tmp_path)
    assert sass.index("ACQBULK") < sass.index("LDG")
    assert ".CONSTANT" not in sass


@off_hopper
def test_compiles_off_hopper(architecture, imaginary_gpu):
    kernel = launches(imaginary_gpu, NVFP4)[-1].kernel
    assert compile_offline(kernel, architecture=architecture).cubin.startswith(b"\x7fELF")


def test_one_launch_searches_and_encodes(imaginary_gpu):
    (started,) = launches(imaginary_gpu, INT4, weighted=True)
    assert (started.kernel.name, started.grid.ctas) == ("search_scales", 3 * 64 * 2 * 4 // 256)
    assert {each.kernel.name for each in launches(imaginary_gpu, FP8_BLOCK)} == {
        "activate_quantize"
    }
