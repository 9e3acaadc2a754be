"""What is measured: each suite's problem and sizes, and the rows of its table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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

    @property
    def ours(self) -> bool:
        return self.function.startswith("ours.")

    def options(self, problem: Problem) -> Sequence[Options]:
        return lazy(self.variants)(problem) if isinstance(self.variants, str) else self.variants

    def build(self, problem: Problem, options: Options) -> Run:
        return lazy(self.function)(problem, **options)


@dataclass(frozen=True)
class Suite:
    name: str
    problem: Callable[[int], Problem]
    sizes: Sequence[int]
    rate: str  # the ceiling that bounds its arithmetic
    tolerance: float  # the largest relative error of a correct output
    workers: Sequence[Sequence[Row]]  # the rows of one list share a process

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.workers for row in rows]

    def keep(self, wanted: Callable[[Row], bool]) -> Suite:
        """The suite with only the wanted rows."""
        workers = ([row for row in rows if wanted(row)] for rows in self.workers)
        return replace(self, workers=[rows for rows in workers if rows])


def part(name: str, function: str, needs: Sequence[str] = (), **fields: Any) -> Row:
    """A row that times a piece of a layer, to show where the time goes."""
    return Row(name, function, needs, checked=False, compared=False, **fields)


SGLANG = ("sglang", "apache-tvm-ffi", "msgspec")  # every MoE peer takes its glue from here
DEEPGEMM = ("sgl-deep-gemm", "apache-tvm-ffi")
HUMMING = ("humming-kernels",)
VLLM = ("vllm",)

TILES = [{"tile": 64}, {"tile": 128}]
EXACT_TILES = [tile | {"exact": True} for tile in TILES]
GEMMS_ONLY = {"gemms_only": True}
SCALE_ORDERS = [{"m_major": False}, {"m_major": True}]

OUR_MOE = [Row("cumoe", "ours.moe"), part("cumoe router alone", "ours.routing")]
SGLANG_MOE = Row(
    "SGLang Triton", "peers.sglang_triton.moe", SGLANG, "peers.sglang_triton.candidates"
)
SGLANG_ROUTER = part("SGLang router alone", "peers.glue.routing", SGLANG)

DEEPSEEK = Suite(
    "deepseek-v3-fp8",
    lazy("problems.random_moe", format="fp8_block", router=Router(256, 8, 8, 4, 2.5),
         hidden=7168, inner=2048, local=range(64, 96)),
    sizes=(1, 16, 64, 256, 901, 4096, 14107),
    rate="fp8",
    tolerance=0.08,  # the SwiGLU output is rounded to FP8, which the reference does not do
    workers=[
        OUR_MOE,
        [
            Row("DeepGEMM masked", "peers.deepgemm.masked", DEEPGEMM + SGLANG),
            part("DeepGEMM masked, GEMMs alone", "peers.deepgemm.masked", DEEPGEMM + SGLANG,
                 variants=[GEMMS_ONLY]),
        ],
        [Row("DeepGEMM contiguous", "peers.deepgemm.contiguous", DEEPGEMM + SGLANG, TILES)],
        [
            Row("DeepGEMM exact", "peers.deepgemm.contiguous", DEEPGEMM + SGLANG, EXACT_TILES,
                compared=False),
            part("DeepGEMM exact, GEMMs alone", "peers.deepgemm.contiguous", DEEPGEMM + SGLANG,
                 variants=[tile | GEMMS_ONLY for tile in EXACT_TILES]),
        ],
        [Row("DeepGEMM mega", "peers.deepgemm.mega", DEEPGEMM + SGLANG)],
        [SGLANG_MOE],
        [Row("Humming indexed", "peers.humming.indexed", HUMMING + SGLANG)],
        [
            Row("Humming grouped", "peers.humming.grouped", HUMMING + SGLANG, SCALE_ORDERS),
            SGLANG_ROUTER,
        ],
    ],
)  # fmt: skip

QWEN = Suite(
    "qwen3-30b-bf16",
    lazy("problems.random_moe", format="bf16", router=Router(128, 8), hidden=2048, inner=768),
    sizes=(1, 64, 1024, 8192),
    rate="bf16",
    tolerance=0.02,
    workers=[
        OUR_MOE,
        [SGLANG_MOE],
        [
            Row("triton_kernels stock", "peers.openai_triton.stock", VLLM),
            Row("triton_kernels tuned", "peers.openai_triton.tuned", VLLM + SGLANG,
                "peers.openai_triton.candidates"),
        ],
        [Row("torch._grouped_mm", "peers.pytorch.moe", SGLANG), SGLANG_ROUTER],
    ],
)  # fmt: skip

DENSE = Suite(
    "dense-fp8-block",
    lazy("problems.random_gemm", format="fp8_block", n=7168, k=16384),
    sizes=(1, 64, 4096),
    rate="fp8",
    tolerance=0.02,
    workers=[
        [Row("cumoe", "ours.gemm")],
        [Row("DeepGEMM", "peers.deepgemm.gemm", DEEPGEMM,
             [{"compiled_dims": "nk"}, {"compiled_dims": ""}])],
        [
            Row("torch._scaled_mm", "peers.pytorch.gemm"),
            Row("Humming", "peers.humming.gemm", HUMMING, SCALE_ORDERS),
        ],
    ],
)  # fmt: skip

QUANTIZE = Suite(
    "quantize-fp8",
    lazy("problems.random_quantize", k=7168),
    sizes=(8192,),
    rate="fp8",
    tolerance=0.08,
    workers=[
        [Row("cumoe", "ours.quantize")],
        [
            Row("SGLang", "peers.glue.quantize", SGLANG),
            Row("Humming", "peers.humming.quantize", HUMMING),
        ],
    ],
)

SUITES = {suite.name: suite for suite in (DEEPSEEK, QWEN, DENSE, QUANTIZE)}


def select(names: Sequence[str], sizes: Sequence[int], only: Sequence[str]) -> list[Suite]:
    """The named suites at `sizes`, with the rows whose names contain a word of `only`.

    An empty argument restricts nothing. A suite left with no rows is dropped.
    """

    def wanted(row: Row) -> bool:
        return not only or any(word.lower() in row.name.lower() for word in only)

    chosen = (suite.keep(wanted) for name, suite in SUITES.items() if not names or name in names)
    return [
        replace(suite, sizes=sorted(set(sizes or suite.sizes))) for suite in chosen if suite.rows
    ]
