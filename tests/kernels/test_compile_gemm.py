"""The GEMM compiles with no GPU, and its main loops are as the hardware needs them."""

import ctypes
import re

import pytest

pytest.importorskip("cupy")

from offline import compile_offline

from cumoe import tiles
from cumoe.activations import KINDS
from cumoe.formats import BF16, E4M3, FP16, FP32
from cumoe.gpu.gemm import gemm_kernel
from cumoe.gpu.matmul import tile_list_kernel
from cumoe.runtime.sources import struct

FIRST = {"activation": "swiglu", "gated": True, "gather": True}
EXTRAS = {"biased": True, "weighted": True}

KERNELS = [
    gemm_kernel(tiles.WIDE, E4M3, E4M3, **FIRST),
    gemm_kernel(tiles.WIDE, E4M3, E4M3, **FIRST, **EXTRAS),
    gemm_kernel(tiles.WIDE, E4M3, BF16),
    gemm_kernel(tiles.WIDE, E4M3, FP32, biased=True),
    gemm_kernel(tiles.WIDE_ROW_SCALES, E4M3, E4M3, **FIRST, row_scales=True),
    gemm_kernel(tiles.WIDE, BF16, BF16, **FIRST),
    gemm_kernel(tiles.WIDE, FP16, FP16, **FIRST, **EXTRAS),
    gemm_kernel(tiles.WIDE, BF16, BF16),
    gemm_kernel(tiles.WIDE, BF16, FP32, biased=True),
    gemm_kernel(tiles.DECODE, E4M3, E4M3, **FIRST),
    gemm_kernel(tiles.DECODE, E4M3, FP16, row_scales=True),
    gemm_kernel(tiles.DECODE, FP16, FP32),
    *(gemm_kernel(tiles.DECODE, BF16, BF16, activation=kind, gather=True) for kind in KINDS),
]


def main_loops(sass):
    """The innermost loops that multiply: from a label to the first conditional jump back to it."""
    pattern = r"^(\.L_x_\d+):(?=(.*?)P\d+ BRA(?:\.U)? `\(\1\))"
    loops = re.findall(pattern, sass, re.DOTALL | re.MULTILINE)
    bodies = [body for _, body in loops if "GMMA" in body]
    return [body for body in bodies if not any(o != body and o in body for o in bodies)]


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_main_loops_are_clean(kernel, tmp_path):
    compiled = compile_offline(kernel)
    assert not re.search(r"C75\d\d", compiled.log)
    loops = main_loops(compiled.sass(tmp_path))
    assert len(loops) == 1 + kernel.constants["ROWS"] // 16  # one for 8 rows, and for each 16 more
    for loop in loops:
        assert "STL" not in loop and "LDL" not in loop
        assert loop.count("R2UR") < loop.count("GMMA")  # descriptors stay in uniform registers


def layout_assertions(name):
    yield f"static_assert(sizeof({name}) == {ctypes.sizeof(struct(name))});"
    for member, kind in struct(name)._fields_:
        yield f"static_assert(sizeof({name}::{member}) == {ctypes.sizeof(kind)});"
        if issubclass(kind, ctypes.Structure):
            yield from layout_assertions(kind.__name__)


@pytest.mark.parametrize(
    ("kernel", "name"), [(KERNELS[-1], "GemmParams"), (tile_list_kernel(), "ListParams")], ids=str
)
def test_the_host_lays_out_parameters_as_the_compiler_does(kernel, name):
    assert compile_offline(kernel, "\n".join(layout_assertions(name))).cubin
