"""The suites that cumoe's kernels were tuned on: four models, dense GEMMs and the formats."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from benchmarks.lazy import lazy
from benchmarks.report import INVARIANT
from benchmarks.suites.base import Row, Suite, dense_suite, moe_suite, part, shape_of, together
from benchmarks.suites.rows import (
    DEEPGEMM,
    DEEPGEMM_CONTIGUOUS,
    DEEPGEMM_MASKED,
    FLASHINFER_BF16,
    HUMMING,
    HUMMING_GEMM,
    HUMMING_GROUPED,
    HUMMING_INDEXED,
    MARLIN,
    MARLIN_INT4,
    OUR_GEMM,
    OUR_MMA_SYNC,
    OUR_MOE,
    OUR_MOE_AND_ROUTER,
    SGLANG,
    SGLANG_MOE,
    SGLANG_ROUTER,
    TILES,
    TORCH_MOE,
    TRITON_KERNELS,
)

EXACT_TILES = [tile | {"exact": True} for tile in TILES]
GEMMS_ONLY = {"gemms_only": True}
SCALE_ORDERS = [{"m_major": False}, {"m_major": True}]

DEEPSEEK_V3: dict[str, Any] = {
    "format": "fp8_block", "act_format": "fp8_group", "quantized_input": True,
    **shape_of("deepseek-v3"),
}  # fmt: skip
DEEPSEEK_RANK = DEEPSEEK_V3 | {"local": range(64, 96)}

DEEPSEEK = moe_suite(
    "deepseek-v3-fp8", (1, 16, 64, 256, 901, 4096, 14107), 4,
    [
        *OUR_MOE_AND_ROUTER,
        *together(
            "DeepGEMM masked",
            DEEPGEMM_MASKED,
            part("DeepGEMM masked, GEMMs alone", "peers.deepgemm.masked", DEEPGEMM + SGLANG,
                 variants=[GEMMS_ONLY]),
        ),
        DEEPGEMM_CONTIGUOUS,
        *together(
            "DeepGEMM exact",
            Row("DeepGEMM exact", "peers.deepgemm.contiguous", DEEPGEMM + SGLANG, EXACT_TILES,
                compared=False),
            part("DeepGEMM exact, GEMMs alone", "peers.deepgemm.contiguous", DEEPGEMM + SGLANG,
                 variants=[tile | GEMMS_ONLY for tile in EXACT_TILES]),
        ),
        Row("DeepGEMM mega", "peers.deepgemm.mega", DEEPGEMM + SGLANG, slow_to_compile=True),
        SGLANG_MOE,
        HUMMING_INDEXED,
        *together(
            "{suite}: Humming grouped",
            replace(HUMMING_GROUPED, variants=SCALE_ORDERS), SGLANG_ROUTER,
        ),
    ],
    **DEEPSEEK_RANK,
)  # fmt: skip

SIZES = (1, 64, 1024, 8192)
MIXTRAL = shape_of("mixtral-8x7b")
GPT_OSS = shape_of("gpt-oss-20b")
WITH_HUMMING = [OUR_MOE, HUMMING_INDEXED, HUMMING_GROUPED]

MODELS = [
    moe_suite(
        "qwen3-30b-bf16", SIZES, 3,
        [*OUR_MOE_AND_ROUTER, SGLANG_MOE, *TRITON_KERNELS, *FLASHINFER_BF16,
         *together("{suite}: torch", TORCH_MOE, SGLANG_ROUTER)],
        format="bf16", **shape_of("qwen3-30b"),
    ),
    moe_suite("mixtral-int4/w4a16", SIZES, 3.5, [*WITH_HUMMING, MARLIN_INT4],
              format="int4", **MIXTRAL),
    moe_suite("mixtral-int4/w4a8", SIZES, 3.5, WITH_HUMMING,
              format="int4", act_format="fp8_row", **MIXTRAL),
    moe_suite("gpt-oss-20b-mxfp4/w4a16", SIZES, 2, [*WITH_HUMMING, MARLIN, *TRITON_KERNELS],
              format="mxfp4", **GPT_OSS),
    moe_suite("gpt-oss-20b-mxfp4/w4a8", SIZES, 2, WITH_HUMMING,
              format="mxfp4", act_format="fp8_row", **GPT_OSS),
]  # fmt: skip

# Triton compiles a kernel once in a process, so its row here must have workers to itself.
MMA_SYNC = moe_suite(
    "mma-sync", (64, 8192), 3,
    [OUR_MMA_SYNC,
     Row("SGLang Triton", "peers.sglang_triton.mma_sync", SGLANG,
         "peers.sglang_triton.mma_sync_candidates", process="{suite}: {row}, {size}",
         slow_to_compile=True)],
    format="bf16", **shape_of("qwen3-30b"),
)  # fmt: skip

INVARIANCE_ROWS = together(
    "{suite}",
    Row("cumoe", "ours.moe_from_tokens"),
    Row(INVARIANT, "ours.moe_from_tokens", variants=[{"batch_invariant": True}], compared=False),
)

INVARIANCE = [
    replace(
        suite, name=f"batch-invariant/{suite.name.replace('/', '-')}", rows=INVARIANCE_ROWS,
        sizes=(1, 4, 16, 64, 1024, suite.sizes[-1]), brief=True, figure="invariance",
    )
    for suite in (DEEPSEEK, *MODELS)
]  # fmt: skip

SCALED_MM = Row("torch._scaled_mm", "peers.pytorch.fp8_gemm")

DENSE = [
    dense_suite(
        "dense-w4a16", (1, 16, 128, 4096),
        [
            OUR_GEMM,
            Row("Marlin", "peers.marlin.gemm", SGLANG),
            *together("{suite}: peers", HUMMING_GEMM,
                      Row("cuBLAS, BF16 weights", "peers.pytorch.bf16_gemm")),
        ],
        format="int4", n=8192, k=8192,
    ),
    dense_suite(
        "dense-fp8-block", (1, 64, 128, 4096),
        [
            OUR_GEMM,
            Row("DeepGEMM", "peers.deepgemm.gemm", DEEPGEMM,
                [{"compiled_dims": "nk"}, {"compiled_dims": ""}]),
            *together("{suite}: peers", SCALED_MM, replace(HUMMING_GEMM, variants=SCALE_ORDERS)),
        ],
        format="fp8_block", act_format="fp8_group", n=7168, k=16384,
    ),
    dense_suite(
        "dense-fp8-row", (1, 64, 128, 4096),
        [
            OUR_GEMM,
            *together(
                "{suite}: peers", SCALED_MM,
                replace(SCALED_MM, name="torch._scaled_mm fast", variants=[{"fast_accum": True}]),
                HUMMING_GEMM,
            ),
        ],
        format="fp8_row", act_format="fp8_row", n=7168, k=16384,
    ),
]  # fmt: skip


def mixtral_format(name: str, gigabytes: float, *rows: Row, **problem: Any) -> Suite:
    suite = moe_suite(f"mixtral-formats/{name}", (64, 8192), gigabytes, rows, **MIXTRAL, **problem)
    return replace(suite, brief=True)


MIXTRAL_FORMATS = [
    mixtral_format("nvfp4-w4a16", 3.5, OUR_MOE, HUMMING_GROUPED, format="nvfp4"),
    mixtral_format("nvfp4-w4a4", 3.5, OUR_MOE, format="nvfp4", act_format="nvfp4"),
    mixtral_format("int8-w8a16", 5, OUR_MOE, HUMMING_GROUPED, format="int8_row"),
    mixtral_format("int8-w8a8", 5, OUR_MOE, HUMMING_GROUPED,
                   format="int8_row", act_format="int8_row"),
    mixtral_format("fp8-tensor", 5, OUR_MOE, HUMMING_GROUPED,
                   format="fp8_tensor", act_format="fp8_tensor"),
    mixtral_format("int4-zeros", 3.5, OUR_MOE, HUMMING_GROUPED, format="int4", zeros=True),
    mixtral_format("int4-act-order", 3.5, OUR_MOE, MARLIN_INT4, format="int4", act_order=True),
    mixtral_format("int4-mma-sync", 3.5, OUR_MMA_SYNC, MARLIN_INT4, format="int4"),
    mixtral_format("bf16-mma-sync", 5, OUR_MMA_SYNC, TORCH_MOE, format="bf16"),
]  # fmt: skip

SGLANG_QUANTIZE = Row("SGLang", "peers.glue.quantize", SGLANG)
HUMMING_QUANTIZE = Row("Humming", "peers.humming.quantize", HUMMING)


def quantizer(format: str, tolerance: float, *peers: Row) -> Suite:
    """`tolerance` is a little over what rounding normal values to the format must cost."""
    ours = Row("cumoe", "ours.quantize", process="quantize: cumoe")
    problem = lazy("problems.random_quantize", format=format, k=7168)
    rows = [ours, *together("quantize: peers", *peers)]
    return Suite(f"quantize/{format.upper()}", problem, (8192,), None, tolerance, 1, rows, True)


QUANTIZERS = [
    quantizer("fp8_tensor", 0.03),
    quantizer("fp8_row", 0.03, HUMMING_QUANTIZE),
    quantizer("fp8_group", 0.03, SGLANG_QUANTIZE, HUMMING_QUANTIZE),
    quantizer("fp8_block", 0.03),
    quantizer("int8_row", 0.011, HUMMING_QUANTIZE),
    quantizer("int8_group", 0.008, HUMMING_QUANTIZE),
    quantizer("int4", 0.13),
    quantizer("mxfp8", 0.03),
    quantizer("mxfp4", 0.13),
    quantizer("nvfp4", 0.105),
]

SUITES = [DEEPSEEK, *MODELS, MMA_SYNC, *INVARIANCE, *DENSE, *MIXTRAL_FORMATS, *QUANTIZERS]
