"""What is measured: each suite's problem and sizes, and the rows of its table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from benchmarks.lazy import lazy
from benchmarks.router import Router

if TYPE_CHECKING:
    from benchmarks.problems import Problem, Run

Options = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """The fastest correct variant of `function(problem, **options)`, under a name."""

    name: str
    function: str  # its path inside this package
    needs: Sequence[str] = ()  # distributions without which it is not run
    variants: Sequence[Options] | str = ({},)  # or a function of the problem that lists them
    checked: bool = True  # False if its output is not the problem's
    compared: bool = True  # False if it does part of the job, or needs counts on the host
    process: str = "{suite}: {row}"  # rows share a worker if this comes out the same
    gigabytes: float | None = None  # in place of its suite's

    @property
    def ours(self) -> bool:
        return self.function.startswith("ours.")

    @property
    def compile_limit(self) -> float:
        """Seconds for one size, with more compilers than cores. cumoe needs no nvcc."""
        return 120 if self.ours else 240

    def options(self, problem: Problem) -> Sequence[Options]:
        return lazy(self.variants)(problem) if isinstance(self.variants, str) else self.variants

    def build(self, problem: Problem, options: Options) -> Run:
        return lazy(self.function)(problem, **options)


@dataclass(frozen=True)
class Suite:
    """Rows that do the same job on the same formats. Suites are equal if their names are."""

    name: str  # "family/member", if the docs show it beside others
    problem: Callable[[int], Problem] = field(compare=False)
    sizes: Sequence[int] = field(compare=False)
    rate: str | None = field(compare=False)  # the ceiling that bounds its arithmetic, if any
    tolerance: float = field(compare=False)  # the largest relative error of a correct output
    gigabytes: float = field(compare=False)  # about what a row's tensors take at the largest size
    rows: Sequence[Row] = field(compare=False)
    brief: bool = field(default=False, compare=False)  # a line a size in the docs, not a table


def family(suite: str) -> str:
    return suite.partition("/")[0]


def part(name: str, function: str, needs: Sequence[str] = (), **fields: Any) -> Row:
    """A row that times a piece of a layer, to show where the time goes."""
    return Row(name, function, needs, checked=False, compared=False, **fields)


def together(process: str, *rows: Row) -> list[Row]:
    """The rows in one worker, which saves memory and a start, and loses parallel compiling."""
    return [replace(row, process=process) for row in rows]


SGLANG = ("sglang", "apache-tvm-ffi", "msgspec")  # every MoE peer takes its glue from here
DEEPGEMM = ("sgl-deep-gemm", "apache-tvm-ffi")
HUMMING = ("humming-kernels",)
VLLM = ("vllm",)

# By the format of the activations. The reference does not round them, so that counts as error.
TOLERANCES = {None: 0.02, "int8_row": 0.08, "nvfp4": 0.25} | dict.fromkeys(
    ("fp8_tensor", "fp8_row", "fp8_group"), 0.08
)
# INT8 and FP8 have the same peak rate. Hopper has no FP4 arithmetic, so NVFP4 runs in 16 bits.
RATES = {name: "bf16" if name in (None, "nvfp4") else "fp8" for name in TOLERANCES}

TILES = [{"tile": 64}, {"tile": 128}]
EXACT_TILES = [tile | {"exact": True} for tile in TILES]
GEMMS_ONLY = {"gemms_only": True}
SCALE_ORDERS = [{"m_major": False}, {"m_major": True}]

OUR_MOE = Row("cumoe", "ours.moe")
OUR_MOE_AND_ROUTER = together("{suite}: cumoe", OUR_MOE, part("cumoe router alone", "ours.routing"))
OUR_MMA_SYNC = Row("cumoe", "ours.moe", variants=[{"architecture": 80}])
OUR_GEMM = Row("cumoe", "ours.gemm")
SGLANG_MOE = Row(
    "SGLang Triton", "peers.sglang_triton.moe", SGLANG, "peers.sglang_triton.candidates"
)
SGLANG_ROUTER = part("SGLang router alone", "peers.glue.routing", SGLANG)
HUMMING_INDEXED = Row("Humming indexed", "peers.humming.indexed", HUMMING + SGLANG)
HUMMING_GROUPED = Row("Humming grouped", "peers.humming.grouped", HUMMING + SGLANG)
HUMMING_GEMM = Row("Humming", "peers.humming.gemm", HUMMING)
MARLIN = Row("Marlin", "peers.marlin.moe", SGLANG)
MARLIN_INT4 = replace(MARLIN, process="Marlin INT4")  # one long build serves every INT4 suite
TORCH_MOE = Row("torch._grouped_mm", "peers.pytorch.moe", SGLANG)
TRITON_KERNELS = together(
    "{suite}: triton_kernels",
    Row("triton_kernels stock", "peers.openai_triton.stock", VLLM),
    Row("triton_kernels tuned", "peers.openai_triton.tuned", VLLM + SGLANG,
        "peers.openai_triton.candidates"),
)  # fmt: skip


def moe_suite(
    name: str, sizes: Sequence[int], gigabytes: float, rows: Sequence[Row], **problem: Any
) -> Suite:
    act_format = problem.get("act_format")
    return Suite(
        name, lazy("problems.random_moe", **problem), sizes, RATES[act_format],
        TOLERANCES[act_format], gigabytes, rows,
    )  # fmt: skip


def dense_suite(name: str, sizes: Sequence[int], rows: Sequence[Row], **problem: Any) -> Suite:
    """Its input is quantized beforehand, so the reference sees the same values."""
    rate = RATES[problem.get("act_format")]
    return Suite(name, lazy("problems.random_gemm", **problem), sizes, rate, 0.02, 1.5, rows)


DEEPSEEK = moe_suite(
    "deepseek-v3-fp8", (1, 16, 64, 256, 901, 4096, 14107), 4,
    [
        *OUR_MOE_AND_ROUTER,
        *together(
            "DeepGEMM masked",
            Row("DeepGEMM masked", "peers.deepgemm.masked", DEEPGEMM + SGLANG, gigabytes=16),
            part("DeepGEMM masked, GEMMs alone", "peers.deepgemm.masked", DEEPGEMM + SGLANG,
                 variants=[GEMMS_ONLY]),
        ),
        Row("DeepGEMM contiguous", "peers.deepgemm.contiguous", DEEPGEMM + SGLANG, TILES),
        *together(
            "DeepGEMM exact",
            Row("DeepGEMM exact", "peers.deepgemm.contiguous", DEEPGEMM + SGLANG, EXACT_TILES,
                compared=False),
            part("DeepGEMM exact, GEMMs alone", "peers.deepgemm.contiguous", DEEPGEMM + SGLANG,
                 variants=[tile | GEMMS_ONLY for tile in EXACT_TILES]),
        ),
        Row("DeepGEMM mega", "peers.deepgemm.mega", DEEPGEMM + SGLANG),
        SGLANG_MOE,
        HUMMING_INDEXED,
        *together(
            "{suite}: Humming grouped",
            replace(HUMMING_GROUPED, variants=SCALE_ORDERS), SGLANG_ROUTER,
        ),
    ],
    format="fp8_block", act_format="fp8_group", quantized_input=True,
    router=Router(256, 8, 8, 4, 2.5), hidden=7168, inner=2048, local=range(64, 96),
)  # fmt: skip

SIZES = (1, 64, 1024, 8192)
MIXTRAL: dict[str, Any] = {"router": Router(8, 2), "hidden": 4096, "inner": 14336}
GPT_OSS: dict[str, Any] = {"router": Router(32, 4), "hidden": 2880, "inner": 2880}
WITH_HUMMING = [OUR_MOE, HUMMING_INDEXED, HUMMING_GROUPED]

MODELS = [
    moe_suite(
        "qwen3-30b-bf16", SIZES, 3,
        [*OUR_MOE_AND_ROUTER, SGLANG_MOE, *TRITON_KERNELS,
         *together("{suite}: torch", TORCH_MOE, SGLANG_ROUTER)],
        format="bf16", router=Router(128, 8), hidden=2048, inner=768,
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
        "dense-fp8-block", (1, 64, 4096),
        [
            OUR_GEMM,
            Row("DeepGEMM", "peers.deepgemm.gemm", DEEPGEMM,
                [{"compiled_dims": "nk"}, {"compiled_dims": ""}]),
            *together("{suite}: peers", SCALED_MM, replace(HUMMING_GEMM, variants=SCALE_ORDERS)),
        ],
        format="fp8_block", act_format="fp8_group", n=7168, k=16384,
    ),
    dense_suite(
        "dense-fp8-row", (1, 64, 4096),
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

SUITES = {s.name: s for s in (DEEPSEEK, *MODELS, *DENSE, *MIXTRAL_FORMATS, *QUANTIZERS)}


def select(names: Sequence[str], sizes: Sequence[int], only: Sequence[str]) -> list[Suite]:
    """The named suites and families at `sizes`, with the rows whose names contain a word of `only`.

    An empty argument restricts nothing. A suite left with no rows is dropped.
    """

    def wanted(row: Row) -> bool:
        return not only or any(word.lower() in row.name.lower() for word in only)

    chosen = (
        replace(suite, sizes=sorted(set(sizes or suite.sizes)), rows=[*filter(wanted, suite.rows)])
        for name, suite in SUITES.items()
        if not names or name in names or family(name) in names
    )
    return [suite for suite in chosen if suite.rows]
