"""The GEMMs compile with no GPU, and their main loops are as the hardware needs them.

Each table's sample has every main loop and decoder that the table is about, and every kind of GPU.
"""

import ctypes
import re

import ml_dtypes
import pytest

pytest.importorskip("cupy")

from offline import compile_offline
from sampling import sampled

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
from cumoe.formats import ELEMENTS
from cumoe.gpu.gemm import choice
from cumoe.gpu.gemm import config as tiles
from cumoe.gpu.gemm.config import Operands
from cumoe.gpu.gemm.gemv import gemv_kernel, gemv_settings
from cumoe.gpu.gemm.launch import gemm_kernel
from cumoe.gpu.gemm.product import Epilogue
from cumoe.gpu.matmul import tile_list_kernel
from cumoe.packing.scales import Scaling
from cumoe.runtime.architecture import ARCHITECTURES, Gpu
from cumoe.runtime.sources import literal, program_text, struct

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
    "int4g128_fraction_x_fp16": Operands(UINT4, TABLE, FP32, 128, FP32, token=FP16),
    "e5m2g16_x_fp16": Operands(E5M2, TABLE, FP32, 16, token=FP16),
    "mxfp4_x_bf16": Operands(E2M1, TABLE, E8M0, 32, factors=True),
    "nvfp4_x_bf16": Operands(E2M1, TABLE, E4M3, 16, factors=True),
    "int4g128_x_fp8row": Operands(UINT4, TABLE, BF16, 128, token=E4M3),
    "mxfp4_x_fp8row": Operands(E2M1, TABLE, E8M0, 32, factors=True, token=E4M3),
}

ALIKE = {"fp16", "e5m2_x_fp8row", "int4g128_x_bf16", "mxfp4_x_fp8row"}
"""Other cases have their loops and decoders too."""

FIRST = Epilogue(BF16, "swiglu", gated=True, gather=True)
SECOND = Epilogue(BF16)
HOPPER = Gpu.of(90)
GEMV = tiles.Tile(tiles.FEW_ROWS)
MMA = re.compile(r"[HIQ]G?MMA\.")


def main_loops(sass):
    """The loops with an MMA that no inner loop has: from a label to the first jump back to it."""
    labels = {label[1]: label.end() for label in re.finditer(r"(?m)^(\.L_x_\d+):", sass)}
    ends = {}
    for jump in re.finditer(r"BRA(?:\.U)? (?:!?UP\d, )?`\((\.L_x_\d+)\)", sass):
        if labels[jump[1]] < jump.start():
            ends.setdefault(labels[jump[1]], jump.start())
    loops = [(a, b) for a, b in ends.items() if "STG" not in sass[a:b]]
    around = ([(a, b) for a, b in loops if a < mma.start() < b] for mma in MMA.finditer(sass))
    innermost = {max(found) for found in around}  # which raises if an MMA is in no loop
    assert innermost
    return [sass[a:b] for a, b in innermost]


def assert_clean(kernel, architecture=90):
    """No wgmma is serialized, and no main loop spills."""
    compiled = compile_offline(kernel, architecture=architecture)
    assert not re.search(r"C75\d\d", compiled.log)
    # With no stack it spills nowhere, and disassembling takes longer than compiling a GEMV.
    if set(re.findall(r"(\d+) bytes (?:stack|spill)", compiled.log)) != {"0"}:
        for loop in main_loops(compiled.sass()):
            assert "STL" not in loop and "LDL" not in loop
    return compiled


def assert_gemm_clean(operands, epilogue, tile=None, architecture=90):
    """Also, the descriptors stay in uniform registers. By default the tile is the widest."""
    gpu = Gpu.of(architecture)
    kernel = gemm_kernel(operands, epilogue, tile or choice.widest_tile(operands, gpu), gpu)
    loops = main_loops(assert_clean(kernel, architecture).sass())
    for loop in loops:
        assert "GMMA" not in loop or loop.count("R2UR") < loop.count("GMMA")
    return loops


def make_gemv(operands, epilogue, tile=GEMV, gpu=HOPPER, ids=None, k=4096):
    pipeline = tiles.gemv_pipeline(tile, operands, k, gpu, epilogue.biased)
    return gemv_kernel(gemv_settings(operands, epilogue, tile, gpu, pipeline, ids))


def pairs(architectures, sample):
    """All operands on each of these GPUs that multiplies them. `sample` has names for some GPUs."""
    cases = {
        f"{name}-sm_{architecture}": (operands, architecture)
        for architecture in architectures
        for name, operands in OPERANDS.items()
        if operands.token not in (E4M3, E5M2) or Gpu.of(architecture).fp8
    }
    chosen = [f"{name}-sm_{number}" for number, names in sample.items() for name in names]
    return pytest.mark.parametrize(("operands", "architecture"), sampled(cases, chosen))


@pairs(
    ARCHITECTURES,
    {
        80: ["bf16", "int4g128_x_bf16"],
        89: ["fp8block_x_fp8group"],
        90: ["bf16", "int4g128_x_bf16", "mxfp4_x_fp8row"],
    },
)
def test_the_widest_tile(operands, architecture):
    assert_gemm_clean(operands, FIRST, architecture=architecture)


@pairs([80, 90, 120], {80: ["int8row_x_int8row"], 90: set(OPERANDS) - ALIKE, 120: ["mxfp4_x_bf16"]})
def test_the_narrow_tile(operands, architecture):
    assert_gemm_clean(operands, SECOND, tiles.NARROW, architecture)


TWO_ON_AN_SM = {
    f"{name}-{tile.rows}": (operands, tile)
    for name, operands in OPERANDS.items()
    for tile in (tiles.NARROW._replace(rows=rows, ctas_per_sm=2) for rows in (32, 48))
    if choice._shares_sm(tile, tiles.Gemm(operands, 4096, 4096), HOPPER)
}


@pytest.mark.parametrize(
    ("operands", "tile"), sampled(TWO_ON_AN_SM, ["mxfp4_x_bf16-48", "int4g128_x_bf16-32"])
)
def test_two_narrow_tiles_on_an_sm(operands, tile):
    assert_gemm_clean(operands, FIRST, tile)


@pytest.mark.parametrize("is_router", [True, False], ids=["router", "second GEMM"])
def test_gemv_with_a_guest(is_router):
    def settings(operands, epilogue, tile, ids=None, warps=0):
        pipeline = tiles.gemv_pipeline(tile, operands, 4096, HOPPER, False, warps)
        return gemv_settings(operands, epilogue, tile, HOPPER, pipeline, ids)

    plain = OPERANDS["bf16"]
    if is_router:
        tile = GEMV._replace(cluster_k=4)
        host, guest = settings(plain, SECOND, tile), settings(plain, FIRST, tile, warps=8)
    else:
        host = settings(OPERANDS["int4g128_x_bf16"], SECOND, GEMV, ids=(INT32, None))
        guest = settings(plain, SECOND, GEMV, warps=8)
    assert_clean(gemv_kernel(host, guest))


@pairs(ARCHITECTURES, {86: ["fp8block_x_bf16"], 90: set(OPERANDS) - ALIKE, 100: ["mxfp4_x_bf16"]})
def test_gemv(operands, architecture):
    assert_clean(make_gemv(operands, FIRST, gpu=Gpu.of(architecture)), architecture)


@pytest.mark.parametrize(
    "operands",
    sampled({name: (x,) for name, x in OPERANDS.items() if x.weight_bits > 4}, ["bf16"]),
)
def test_gemv_with_a_short_k(operands):
    assert_clean(make_gemv(operands, SECOND, k=256))


@pytest.mark.parametrize(
    "operands",
    sampled(
        {name: (x,) for name, x in OPERANDS.items() if x.token.itemsize == 1},
        ["fp8block_x_fp8group", "int8row_x_int8row"],
    ),
)
def test_gemv_that_quantizes_its_tokens(operands):
    quantizing = operands._replace(token=BF16, quantized_to=operands.token)
    assert_clean(make_gemv(quantizing, FIRST, ids=(INT64, INT32)))
    assert_clean(make_gemv(quantizing, SECOND, GEMV._replace(invariant=True), ids=(INT32, None)))


@pytest.mark.parametrize("architecture", [80, 86, 90])
@pytest.mark.parametrize(
    ("name", "epilogue"), [("int4g128_x_bf16", FIRST), ("mxfp4_x_bf16", SECOND)]
)
def test_gemv_with_no_plan_spills_nothing(name, epilogue, architecture):
    """On Hopper it has half the registers, since two CTAs share an SM."""
    kernel = make_gemv(OPERANDS[name], epilogue, gpu=Gpu.of(architecture), ids=(INT32, None))
    assert " 0 bytes spill stores" in compile_offline(kernel, architecture=architecture).log


@pairs(
    [80, 90, 120],
    {
        80: ["fp8block_x_bf16", "int8row_x_int8row"],
        90: ["bf16", "mxfp4_x_bf16", "int4g128_x_fp8row", "mxfp4_x_fp8row"],
    },
)
def test_invariant_gemv(operands, architecture):
    tile, gpu = GEMV._replace(invariant=True), Gpu.of(architecture)
    assert_clean(make_gemv(operands, FIRST, tile, gpu), architecture)
    if operands.weight_bits == 16 and architecture == 90:
        assert_clean(make_gemv(operands, SECOND, tile._replace(rows=16, cluster_k=8)))


@pytest.mark.parametrize(
    "operands",
    sampled({name: (x,) for name, x in OPERANDS.items()}, ["bf16"]),
)
def test_cluster_split_k(operands):
    multicast = 1 if operands.decoded else 2
    for tile in tiles.Tile(32, cluster_k=8), tiles.Tile(64, multicast, cluster_k=3):
        assert_gemm_clean(operands, SECOND, tile)
    if operands.token.itemsize == 2:
        assert_clean(make_gemv(operands, SECOND, tiles.Tile(16, cluster_k=5)))


EPILOGUES = {
    "fp8 from everything": (
        "fp8block_x_fp8group",
        FIRST._replace(result=E4M3, biased=True, weighted=True),
    ),
    "fp8 to float32": ("fp8block_x_fp8group", Epilogue(FP32, biased=True)),
    "bf16": ("bf16", SECOND),
    "bf16 to float32": ("bf16", Epilogue(FP32, biased=True)),
    "fp16 first": ("fp16", FIRST._replace(result=FP32, biased=True, weighted=True)),
    "fp16 second": ("fp16", Epilogue(FP32, token_factors=True)),
    "zero points first": ("int4g32_zero_x_fp16", FIRST._replace(result=FP32)),
    "zero points second": ("int4g32_zero_x_fp16", Epilogue(FP32, token_factors=True)),
    "int4": ("int4g128_x_bf16", SECOND),
    "gpt-oss": ("mxfp4_x_bf16", FIRST._replace(biased=True)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "epilogue"), EPILOGUES.values(), ids=EPILOGUES)
def test_epilogues_leave_the_main_loops_clean(name, epilogue):
    assert_gemm_clean(OPERANDS[name], epilogue)


@pytest.mark.parametrize("epilogue", [FIRST._replace(result=E4M3), SECOND], ids=["first", "second"])
def test_no_addition_of_a_full_fp8_tile_reads_one_register_bank_thrice(epilogue):
    """Even registers are one bank and odd ones the other, and each gives one value a cycle."""
    loops = assert_gemm_clean(OPERANDS["fp8block_x_fp8group"], epilogue)
    (loop,) = (loop for loop in loops if "GMMA.64x128" in loop)
    sources = re.findall(r"FFMA\S* R\d+, R(\d+)\S*, R(\d+)\S*, R(\d+)", loop)
    assert [len({int(register) % 2 for register in three}) for three in sources] == [2] * 128


def test_16_bit_results_are_stored_16_bytes_at_a_time():
    sass = compile_offline(gemm_kernel(OPERANDS["bf16"], SECOND, tiles.NARROW, HOPPER)).sass()
    assert set(re.findall(r"STG\.E(\.128|\.64|\.U16)?", sass)) == {".128", ".U16"}  # or at an edge


@pytest.mark.parametrize("kind", sampled({kind: (kind,) for kind in KINDS}, ["relu2"]))
def test_every_activation_with_no_gate(kind):
    assert_gemm_clean(OPERANDS["bf16"], Epilogue(BF16, kind), tiles.NARROW)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["geglu_tanh", "swiglu_softcap"])
def test_the_longest_activations_fit_the_widest_tile_and_a_gemv(kind):
    operands, epilogue = OPERANDS["mxfp4_x_bf16"], FIRST._replace(activation=kind)
    assert_gemm_clean(operands, epilogue)
    assert_clean(make_gemv(operands, epilogue))


def test_a_narrow_tile_with_all_that_an_epilogue_can_have():
    epilogue = FIRST._replace(result=FP32, biased=True, weighted=True)
    assert_gemm_clean(OPERANDS["fp16"], epilogue, tiles.NARROW)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_stage_fits_twice_in_shared_memory(architecture):
    gpu, largest = Gpu.of(architecture), Operands(UINT4, TABLE, FP32, 16, FP32)
    for operands in *OPERANDS.values(), largest, largest._replace(weight=INT8):
        for tile in tiles.NARROW, choice.widest_tile(operands, gpu):
            pipeline = tiles.pipeline(tile, operands, gpu)
            assert pipeline.stages >= 2
            assert pipeline.shared_bytes <= gpu.shared_bytes


def test_a_file_can_hold_two_gemms():
    first, second = (
        gemm_kernel(OPERANDS[name], SECOND, tiles.NARROW, HOPPER)
        for name in ("bf16", "fp8block_x_fp8group")
    )
    (settings,) = re.findall(r"#define SETTINGS (.*)", second.source)
    appended = f"""
    constexpr GemmConfig SECOND = {settings};
    extern "C" __global__ __launch_bounds__(THREADS, 1)
    void second(const __grid_constant__ TensorMaps maps, const __grid_constant__ GemmParams p) {{
      run_gemm<SECOND>(maps, p);
    }}
    """
    kinds = set(re.findall(r"[HQ]GMMA", compile_offline(first, appended).sass()))
    assert kinds == {"HGMMA", "QGMMA"}


def test_settings_that_break_a_precondition_do_not_compile():
    tile = tiles.Tile(32, multicast=2)
    with pytest.raises(AssertionError, match="clusters need Hopper"):
        compile_offline(gemm_kernel(OPERANDS["bf16"], SECOND, tile, Gpu.of(80)))


def test_a_setting_that_the_kernel_lacks_is_refused():
    with pytest.raises(TypeError, match="no setting called width"):
        program_text("gemm/tile_list.cu", {"width": 1})


def test_elements_have_the_traits_that_the_host_gives_them():
    claims = [
        f"static_assert({literal(code.dtype)}.largest == {code.largest});"
        for code in ELEMENTS.values()
    ]
    for dtype in FP32, BF16, FP16, E5M2, E4M3, E2M1, E8M0:
        name, info = literal(dtype), ml_dtypes.finfo(dtype)
        bias = 2 ** (info.nexp - 1) - 1
        claims.append(f"static_assert({name}.bits == {info.bits} && {name}.bias == {bias});")
        claims.append(f"static_assert({name}.mantissa == {info.nmant});")
    assert compile_offline(tile_list_kernel(), "\n".join(claims)).cubin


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
        (make_gemv(OPERANDS["bf16"], SECOND), "GemmParams"),
        (make_gemv(OPERANDS["bf16"], SECOND), "GemvParams"),
        (tile_list_kernel(), "ListParams"),
    ],
    ids=["GemmParams", "GemvParams", "ListParams"],
)
def test_the_host_lays_out_parameters_as_the_compiler_does(kernel, name):
    assert compile_offline(kernel, "\n".join(layout_assertions(name))).cubin
