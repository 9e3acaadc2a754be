"""Time this checkout's cumoe beside that of another, in turns within one process."""

from __future__ import annotations

import argparse
import gc
import importlib.util
import multiprocessing
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple
from functools import cache
from importlib.machinery import ModuleSpec
from itertools import product
from pathlib import Path
from types import ModuleType

import torch

from benchmarks import ours
from benchmarks.problems import Problem, Run, random_weight
from benchmarks.suites import Row, Suite, select
from benchmarks.suites.base import FEW_TOKENS, FORMATS


@cache
def rows_of(checkout: Path | None) -> ModuleType:
    """`benchmarks.ours`, or a copy of it that calls the cumoe of another checkout."""
    if checkout is None:
        return ours
    name = f"cumoe_{checkout.name}".replace(".", "_")
    other = _load(importlib.util.spec_from_file_location(name, checkout / "cumoe/__init__.py"))
    rows = _load(importlib.util.spec_from_file_location(f"rows_of_{name}", ours.__file__))
    formats = {name: other.Format(*astuple(format)) for name, format in FORMATS.items()}
    vars(rows).update(cumoe=other, FORMATS=formats)
    return rows


def _load(spec: ModuleSpec | None) -> ModuleType:
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(row: Row, problem: Problem, checkout: Path | None) -> Run:
    (options,) = row.options(problem)
    run: Run = getattr(rows_of(checkout), row.function.removeprefix("ours."))(problem, **options)
    return run


def _rows(suite: Suite) -> list[Row]:
    return [row for row in suite.rows if row.ours and row.checked]


def _compile(suite: Suite, sizes: Sequence[int], checkout: Path | None) -> None:
    """Fill the cache of kernels on disk."""
    for size, row in product(sizes, _rows(suite)):
        build(row, suite.problem(size), checkout)()
    random_weight.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


def compile_all(suites: Sequence[Suite], other: Path, workers: int) -> None:
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for suite in suites:
            for is_small in (True, False):
                sizes = [size for size in suite.sizes if (size <= FEW_TOKENS) == is_small]
                for checkout in (None, other):
                    pool.submit(_compile, suite, sizes, checkout)  # timing meets any error again


def compare(suite: Suite, other: Path, turns: int) -> Iterator[str]:
    """A line for each cell. Its ratio is the median of the turns', which alternate who is first."""
    from benchmarks.timing import Replay

    for size in suite.sizes:
        problem = suite.problem(size)
        calls = getattr(problem, "calls", 1)
        for row in _rows(suite):
            timers = [Replay(build(row, problem, checkout), calls) for checkout in (other, None)]
            errors = [problem.error(timer.output()) for timer in timers]
            times: list[list[float]] = [[], []]
            for turn in range(turns):
                for side in (turn % 2, 1 - turn % 2):
                    times[side].append(timers[side].trial() / calls)
            ratio = statistics.median(a / b for a, b in zip(*times, strict=True))
            theirs, own = map(statistics.median, times)
            yield (
                f"{suite.name}, {row.name}, {size}: {theirs:.1f} / {own:.1f} us = {ratio:.3f}; "
                f"errors {errors[0]:.4f} and {errors[1]:.4f}"
            )
            gc.freeze()  # graph capture collects garbage, slowly with this many objects


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    add = parser.add_argument
    add("checkout", type=Path, help="the other one, whose figures come first")
    add("--suite", nargs="+", default=["layers"], metavar="NAME", help="suites or families")
    add("--sizes", nargs="+", default=[], type=int, metavar="N", help="in place of each suite's")
    add("--turns", type=int, default=4, metavar="N", help="of each checkout in a cell; 4")
    add("--workers", type=int, default=8, metavar="N", help="that compile, with 5 GB each; 8")
    args = parser.parse_args(argv)
    suites = [suite for suite in select(args.suite, args.sizes, ()) if not suite.on_host]
    if not suites:
        parser.error(f"no suite that is timed on the GPU is named {' or '.join(args.suite)}")
    if not (args.checkout / "cumoe/__init__.py").exists():
        parser.error(f"{args.checkout} is no checkout of cumoe")
    compile_all(suites, args.checkout, args.workers)
    for suite in suites:
        for line in compare(suite, args.checkout, args.turns):
            print(line, flush=True)


if __name__ == "__main__":
    main()
