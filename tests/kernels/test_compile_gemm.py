"""The GEMMs compile with no GPU, and their main loops are as the hardware needs them."""

import ctypes
import re

import pytest

pytest.importorskip("cupy")

from offline import compile_offline

from cumoe.activations import KINDS
from cumoe.base.dtypes import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FP16,
    FP32,
    INT8,
    INT32,
    INT64,
    UINT4,
    UINT8,
)
from cumoe.gpu.gemm import config as tiles
from cumoe.gpu.gemm.config import Operands
from cumoe.gpu.gemm.kernels import Epilogue, gemm_kernel, gemv_kernel
from cumoe.gpu.matmul import tile_list_kernel
from cumoe.packing.scales import Scaling
from cumoe.runtime.architecture import ARCHITECTURES, Gpu
from cumoe.runtime.sources import struct

BLOCK, TABLE = Scaling.BLOCK, Scaling.TABLE

# Every decoder and every main loop, named weights first.
OPERANDS = {
    "bf16": Operands(BF16),
    "fp16": Operands(FP16, token=FP16),
    "fp8block_x_fp8group": Operands(E4M3, BLOCK, FP32, 128, token=E4M3, token_groups=True),
    "fp8group_x_fp8group": Operands(E4M3, TABLE, FP32, 128, token=E4M3, token_groups=True),
    "e5m2_x_fp8row": Operands(E5M2, factors=True, token=E4M3),
    "int8row_x_int8row": Operands(INT8, factors=True, token=INT8),
    "fp8block_x_bf16": Operands(E4M3, BLOCK, FP32, 128),
    "int8g64_zero_x_fp16": Operands(INT8, TABLE, FP16, 64, INT8, token=FP16),
    "int4g128_x_bf16": Operands(UINT4, TABLE, BF16, 128),
    "int4g32_zero_x_fp16": Operands(UINT4, TABLE, FP16, 32, UINT8, token=FP16),
    "mxfp4_x_bf16": Operands(E2M1, TABLE, E8M0, 32, factors=True),
    "nvfp4_x_bf16": Operands(E2M1, TABLE, E4M3, 16, factors=True),
    "int4g128_x_fp8row": Operands(UINT4, TABLE, BF16, 128, token=E4M3),
    "mxfp4_x_fp8row": Operands(E2M1, TABLE, E8M0, 32, factors=True, token=E4M3),
}

FIRST = Epilogue(BF16, "swiglu", gated=True, gather=True)
SECOND = Epilogue(BF16)
HOPPER = Gpu.of(90)
THIN = tiles.Tile(tiles.FEW_ROWS)


def main_loops(sass):
    """The innermost loops that multiply: from a label to the first jump back to it."""
    pattern = r"^(\.L_x_\d+):(?=(.*?)BRA(?:\.U)? (?:!?UP\d, )?`\(\1\))"
    loops = re.findall(pattern, sass, re.DOTALL | re.MULTILINE)
    bodies = [body for _, body in loops if re.search(r"[HIQ]G?MMA\.", body) and "STG" not in body]
    return [body for body in bodies if not any(o != body and o in body for o in bodies)]


def assert_clean(kernel, folder, architecture=90):
    """Returns the main loops."""
    compiled = compile_offline(kernel, architecture=architecture)
    assert not re.search(r"C75\d\d", compiled.log)
    loops = main_loops(compiled.sass(folder))
    assert loops
    for loop in loops:
        assert "STL" not in loop and "LDL" not in loop
    return loops


def assert_gemm_clean(operands, epilogue, tile, architecture, folder):
    kernel = gemm_kernel(operands, epilogue, tile, Gpu.of(architecture))
    skips_one = kernel.constants["TOKENS_AS_M"] and kernel.constants["PROMOTED"]
    widths = 1 + tile.rows // 16 - skips_one  # 8 rows, and each 16 more
    halves_one = architecture == 90 and tile == tiles.NARROW
    loops = assert_clean(kernel, folder, architecture)
    assert len(loops) == widths + halves_one
    for loop in loops:
        assert "GMMA" not in loop or loop.count("R2UR") < loop.count("GMMA")  # uniform descriptors


def thin_kernel(operands, epilogue, tile=THIN, gpu=HOPPER, ids=None, k=4096):
    pipeline = tiles.thin_pipeline(tile, operands, k, gpu)
    return gemv_kernel(operands, epilogue, tile, gpu, pipeline, ids)


def pairs(architectures):
    for architecture in architectures:
        for name, operands in OPERANDS.items():
            if operands.token not in (E4M3, E5M2) or Gpu.of(architecture).fp8:
                yield pytest.param(operands, architecture, id=f"{name}-sm_{architecture}")


@pytest.mark.parametrize(("operands", "architecture"), list(pairs(ARCHITECTURES)))
def test_the_widest_tile(operands, architecture, tmp_path):
    tile = tiles.widest_tile(operands, Gpu.of(architecture))
    assert_gemm_clean(operands, FIRST, tile, architecture, tmp_path)


@pytest.mark.parametrize(("operands", "architecture"), list(pairs([80, 90, 120])))
def test_the_narrow_tile(operands, architecture, tmp_path):
    assert_gemm_clean(operands, SECOND, tiles.NARROW, architecture, tmp_path)


@pytest.mark.parametrize(("operands", "architecture"), list(pairs(ARCHITECTURES)))
def test_gemv(operands, architecture, tmp_path):
    gpu = Gpu.of(architecture)
    assert_clean(thin_kernel(operands, FIRST, gpu=gpu), tmp_path, architecture)
    if operands.weight_bits > 4 and architecture == 90:
        assert_clean(thin_kernel(operands, SECOND, k=256), tmp_path)
    if operands.token.itemsize == 1 and architecture == 90:
        rounding = operands._replace(token=BF16, rounded=operands.token)
        assert_clean(thin_kernel(rounding, FIRST, ids=(INT64, INT32)), tmp_path)


@pytest.mark.parametrize("architecture", [80, 86, 90])
@pytest.mark.parametrize(
    ("name", "epilogue"), [("int4g128_x_bf16", FIRST), ("mxfp4_x_bf16", SECOND)]
)
def test_gemv_with_no_plan_spills_nothing(name, epilogue, architecture):
    """It has half the registers, since two blocks share an SM."""
    kernel = thin_kernel(OPERANDS[name], epilogue, gpu=Gpu.of(architecture), ids=(INT32, None))
    assert " 0 bytes spill stores" in compile_offline(kernel, architecture=architecture).log


@pytest.mark.parametrize(("operands", "architecture"), list(pairs([80, 90, 120])))
def test_invariant_gemv(operands, architecture, tmp_path):
    tile, gpu = THIN._replace(invariant=True), Gpu.of(architecture)
    assert_clean(thin_kernel(operands, FIRST, tile, gpu), tmp_path, architecture)
    if operands.token.itemsize == 1 and architecture == 90:
        rounding = operands._replace(token=BF16, rounded=operands.token)
        assert_clean(thin_kernel(rounding, SECOND, tile, ids=(INT32, None)), tmp_path)
    if operands.weight_bits == 16 and architecture == 90:
        assert_clean(thin_kernel(operands, SECOND, tile._replace(rows=16, team=8)), tmp_path)


@pytest.mark.parametrize(
    "name", ["bf16", "fp8block_x_fp8group", "int4g128_x_bf16", "mxfp4_x_fp8row"]
)
def test_teams(name, tmp_path):
    operands = OPERANDS[name]
    for tile in tiles.Tile(32, team=8), tiles.Tile(64, team=3):
        assert_gemm_clean(operands, SECOND, tile, 90, tmp_path)
    if operands.weight_bytes == 128:
        for rows in 32, 64:
            assert_gemm_clean(operands, SECOND, tiles.Tile(rows, 2, team=2), 90, tmp_path)
    if operands.token.itemsize == 2:
        assert_clean(thin_kernel(operands, SECOND, tiles.Tile(16, team=5)), tmp_path)


@pytest.mark.parametrize(
    ("name", "epilogue"),
    [
        ("fp8block_x_fp8group", FIRST._replace(result=E4M3)),
        ("fp8block_x_fp8group", FIRST._replace(result=E4M3, biased=True, weighted=True)),
        ("fp8block_x_fp8group", SECOND),
        ("fp8block_x_fp8group", Epilogue(FP32, biased=True)),
        ("bf16", SECOND),
        ("bf16", Epilogue(FP32, biased=True)),
        ("fp16", FIRST._replace(result=FP32, biased=True, weighted=True)),
        ("fp16", Epilogue(FP16, weighted=True)),
        ("int4g32_zero_x_fp16", FIRST._replace(result=FP32)),
        ("int4g32_zero_x_fp16", Epilogue(FP16, weighted=True)),
        ("int4g128_x_bf16", SECOND),
        ("mxfp4_x_bf16", FIRST._replace(biased=True)),
    ],
    ids=str,
)
def test_epilogues_leave_the_main_loops_clean(name, epilogue, tmp_path):
    operands = OPERANDS[name]
    assert_gemm_clean(operands, epilogue, tiles.widest_tile(operands, HOPPER), 90, tmp_path)


@pytest.mark.parametrize("epilogue", [FIRST._replace(result=E4M3), SECOND], ids=["first", "second"])
def test_no_addition_of_a_full_fp8_tile_reads_one_register_bank_thrice(epilogue, tmp_path):
    """Even registers are one bank and odd ones the other, and each gives one value a cycle."""
    operands = OPERANDS["fp8block_x_fp8group"]
    kernel = gemm_kernel(operands, epilogue, tiles.widest_tile(operands, HOPPER), HOPPER)
    (loop,) = (loop for loop in assert_clean(kernel, tmp_path) if "GMMA.64x128" in loop)
    sources = re.findall(r"FFMA\S* R\d+, R(\d+)\S*, R(\d+)\S*, R(\d+)", loop)
    assert [len({int(register) % 2 for register in three}) for three in sources] == [2] * 128


def test_16_bit_results_are_stored_16_bytes_at_a_time(tmp_path):
    kernel = gemm_kernel(OPERANDS["bf16"], SECOND, tiles.NARROW, HOPPER)
    sass = compile_offline(kernel).sass(tmp_path)
    assert set(re.findall(r"STG\.E(\.128|\.64|\.U16)?", sass)) == {".128", ".U16"}  # or at an edge


@pytest.mark.parametrize("kind", KINDS)
def test_every_activation_with_no_gate(kind, tmp_path):
    assert_gemm_clean(OPERANDS["bf16"], Epilogue(BF16, kind), tiles.NARROW, 90, tmp_path)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_largest_stage_fits_twice_in_shared_memory(architecture):
    gpu, operands = Gpu.of(architecture), Operands(UINT4, TABLE, FP32, 16, FP32)
    for tile in tiles.NARROW, tiles.widest_tile(operands, gpu):
        pipeline = tiles.pipeline(tile, operands, gpu)
        assert pipeline.stages >= 2
        assert pipeline.shared_bytes <= gpu.shared_bytes


def layout_assertions(name):
    yield f"static_assert(sizeof({name}) == {ctypes.sizeof(struct(name))});"
    for member, kind in struct(name)._fields_:
        yield f"static_assert(sizeof({name}::{member}) == {ctypes.sizeof(kind)});"
        kind = getattr(kind, "_type_", kind) if issubclass(kind, ctypes.Array) else kind
        if issubclass(kind, ctypes.Structure):
            yield from layout_assertions(kind.__name__)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (thin_kernel(OPERANDS["bf16"], SECOND), "GemmParams"),
        (thin_kernel(OPERANDS["bf16"], SECOND), "GemvParams"),
        (tile_list_kernel(), "ListParams"),
    ],
    ids=["GemmParams", "GemvParams", "ListParams"],
)
def test_the_host_lays_out_parameters_as_the_compiler_does(kernel, name):
    assert compile_offline(kernel, "\n".join(layout_assertions(name))).cubin
