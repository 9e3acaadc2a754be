"""The kernels of `quantize`, `dequantize`, `activate` and `reorder` compile with no GPU."""

import re

import pytest

pytest.importorskip("cupy")

from offline import compile_offline
from sampling import off_hopper

from cumoe import FP8_BLOCK, FP8_GROUP, FP8_TENSOR, INT4, INT8_ROW, MXFP4, MXFP8, NVFP4, Format
from cumoe.base.dtypes import BF16, E4M3, E8M0, FP16, FP32, INT8, UINT8
from cumoe.gpu.rowwise.passes import codec_constants
from cumoe.gpu.rowwise.strips import block_width
from cumoe.runtime.compile import cuda_kernel

E5M2_TENSOR = Format("e5m2", (None, None))


def pass_kernel(dtype, kind, gated, mode, format, width, aligned, striding=False):
    measured = E4M3 if format.code.has_nan else INT8
    return cuda_kernel(
        "rowwise/activate_quantize.cu",
        input=dtype,
        activation=kind,
        gated=gated,
        mode=mode,
        **codec_constants(format) | ({"code": measured} if mode == "measure" else {}),
        powers=False,
        width=width,
        aligned=aligned,
        striding=striding,
    )


def dequantize_kernel(format, scale, out, zero=None, outer=FP32, act_order="none", aligned=True):
    return cuda_kernel(
        "rowwise/dequantize.cu",
        **codec_constants(format),
        held_scale=scale,
        zero=FP32 if zero is None else zero,
        outer=outer,
        out=out,
        has_zeros=zero is not None,
        act_order=act_order,
        width=block_width(format),
        aligned=aligned,
    )


def quantizer(mode, format, width):
    return pass_kernel(BF16, "identity", False, mode, format, width, True)


# The instructions and registers within which each keeps up with an H100's memory. A thread has 32
# elements, and that memory leaves it time for over 700 instructions.
BUDGETS = {
    "FP8_GROUP": (quantizer("lanes", FP8_GROUP, 128), 360, 48),
    "INT4": (quantizer("lanes", INT4, 128), 480, 48),
    "MXFP4": (quantizer("lanes", MXFP4, 32), 600, 48),
    "NVFP4": (quantizer("lanes", NVFP4, 16), 640, 48),
    "INT8_ROW": (quantizer("tiles", INT8_ROW, 1024), 520, 40),
    "FP8_BLOCK": (quantizer("tiles", FP8_BLOCK, 128), 400, 40),
    "amax": (quantizer("measure", FP8_TENSOR, 1024), 320, 32),
}

# Between them these have every instruction that an architecture might lack.
PORTABLE = [
    pass_kernel(BF16, "swiglu", True, "lanes", NVFP4, 16, True),
    pass_kernel(FP16, "identity", False, "long_tiles", E5M2_TENSOR, 1024, True),
    quantizer("measure", MXFP4, 128),
    dequantize_kernel(MXFP8, UINT8, BF16),
    cuda_kernel("rowwise/fill_scales.cu", given=BF16, scale=E8M0),
    cuda_kernel("rowwise/reorder.cu", staged=True, aligned=True),
]

OTHERS = [
    pass_kernel(BF16, "swiglu", True, "lanes", FP8_GROUP, 128, True, striding=True),
    pass_kernel(BF16, "identity", False, "lanes", NVFP4, 16, True, striding=True),
    quantizer("encode_whole", FP8_TENSOR, 0),
    pass_kernel(FP16, "identity", False, "lanes", NVFP4, 16, True),
    pass_kernel(FP32, "swiglu_step", True, "encode", INT4, 3, False),
    pass_kernel(BF16, "swiglu", True, "tiles", INT8_ROW, 1024, True),
    pass_kernel(FP16, "geglu", True, "store", FP8_TENSOR, 0, False),
    dequantize_kernel(NVFP4, UINT8, FP16, outer=BF16),
    dequantize_kernel(INT4, FP16, BF16, zero=UINT8, act_order="group_index"),
    dequantize_kernel(INT8_ROW, FP32, FP32, zero=INT8, act_order="order", aligned=False),
    cuda_kernel("rowwise/reorder.cu", staged=False, aligned=False),
]


def assert_no_spills(compiled):
    assert set(re.findall(r"(\d+) bytes (?:stack|spill)", compiled.log)) == {"0"}


@pytest.mark.parametrize(("kernel", "instructions", "registers"), BUDGETS.values(), ids=BUDGETS)
def test_presets_are_lean(kernel, instructions, registers, tmp_path):
    compiled = compile_offline(kernel)
    assert_no_spills(compiled)
    assert int(re.search(r"Used (\d+) registers", compiled.log)[1]) <= registers
    sass = compiled.sass(tmp_path).split("\n$__internal")[0]  # without the reciprocal's slow path
    assert len(re.findall(r"/\*[0-9a-f]{4}\*/ +(?!NOP)\S", sass)) <= instructions
    assert sass.index("ACQBULK") < sass.index("LDG")
    assert ".CONSTANT" not in sass


@pytest.mark.parametrize("kernel", OTHERS + PORTABLE, ids=str)
def test_compiles_without_spills(kernel):
    assert_no_spills(compile_offline(kernel))


@off_hopper
@pytest.mark.parametrize("kernel", PORTABLE, ids=str)
def test_compiles_off_hopper(kernel, architecture):
    assert compile_offline(kernel, architecture=architecture).cubin.startswith(b"\x7fELF")
