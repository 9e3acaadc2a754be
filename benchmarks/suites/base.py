"""What a suite is: a problem, its sizes, and the rows of its table."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from benchmarks.lazy import lazy
from benchmarks.report import Figure
from benchmarks.router import Router
from cumoe.cli.models import FP8_UE8M0, INT4_32, MODELS
from cumoe.formats import PRESETS

if TYPE_CHECKING:
    from benchmarks.problems import Problem, Run

Options = dict[str, Any]

FEW_TOKENS = 16  # larger batches have other kernels, which another worker can compile

# cumoe's formats, by the benchmark's names for them.
FORMATS = {name.lower(): format for name, format in PRESETS.items()}
FORMATS |= {"int4_32": INT4_32, "fp8_ue8m0": FP8_UE8M0}

# By the format of the activations. The reference does not round them, so that counts as error.
TOLERANCES = {None: 0.02, "int8_row": 0.08, "nvfp4": 0.25} | dict.fromkeys(
    ("fp8_tensor", "fp8_row", "fp8_group", "fp8_ue8m0"), 0.08
)
# INT8 and FP8 have the same peak rate. Hopper has no FP4 arithmetic, so NVFP4 runs in 16 bits.
RATES = {name: "bf16" if name in (None, "nvfp4") else "fp8" for name in TOLERANCES}


@dataclass(frozen=True)
class Row:
    """The fastest correct variant of `function(problem, **options)`, under a name."""

    name: str
    function: str  # its path inside this package
    needs: Sequence[str] = ()  # distributions without which it is not run
    variants: Sequence[Options] | str = ({},)  # or a function of the problem that lists them
    checked: bool = True  # False if its output is not the problem's
    compared: bool = True  # False if it does part of the job, or needs counts on the host
    process: str = "{suite}: {row}"  # cells share a worker if their `worker` is the same
    slow_to_compile: bool = False  # its worker starts before the others
    gigabytes: float | None = None  # in place of its suite's
    sizes: Container[int] = range(1 << 31)  # at others it cannot run, or cannot be the fastest

    @property
    def ours(self) -> bool:
        return self.function.startswith("ours.")

    @property
    def compile_limit(self) -> float:
        """Seconds for one size, with more compilers than cores. cumoe needs no nvcc."""
        return 120 if self.ours else 240

    def worker(self, suite: str, size: int) -> str:
        batches = "small batches" if size <= FEW_TOKENS else "large batches"
        return self.process.format(suite=suite, row=self.name, size=size, batches=batches)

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
    figure: Figure | None = field(default=None, compare=False)  # what its table adds
    # Time eager calls, not the GPU's work, and give this average of them.
    on_host: Literal["median", "mean"] | None = field(default=None, compare=False)


def family(suite: str) -> str:
    return suite.partition("/")[0]


def part(name: str, function: str, needs: Sequence[str] = (), **fields: Any) -> Row:
    """A row that times a piece of a layer, to show where the time goes."""
    return Row(name, function, needs, checked=False, compared=False, **fields)


def together(process: str, *rows: Row) -> list[Row]:
    """The rows in one worker, which saves memory and a start, and loses parallel compiling."""
    return [replace(row, process=process) for row in rows]


def shape_of(name: str) -> dict[str, Any]:
    """The router and the sizes of a model that `cumoe bench` knows, as keywords of a problem."""
    model, defaults = MODELS[name], {"n_groups": 1, "top_groups": 1, "scale": 1.0}
    rule = (model.routing.get(key, default) for key, default in defaults.items())
    router = Router(model.experts, model.k, *rule)
    return {"router": router, "hidden": model.hidden, "inner": model.inner}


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
