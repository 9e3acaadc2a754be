"""What a worker does with its rows: compile them all, and later check and time each."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from benchmarks.problems import Problem, Run, random_weight, tensors
from benchmarks.report import Record
from benchmarks.suites import Options, Row, Suite
from benchmarks.timing import Replay, warm_up


class Variant(NamedTuple):
    """One config of a row that has given a correct output."""

    options: Options
    replay: Replay
    facts: Record
    trial_us: float


def prepare(suite: Suite, rows: Sequence[Row]) -> None:
    """Run everything once so that it compiles, then give the memory back to the other workers."""
    for size in suite.sizes:
        problem = suite.problem(size)
        for row in rows:
            for options in row.options(problem):
                try:
                    row.build(problem, options)()
                    torch.cuda.synchronize()
                except Exception as error:
                    # `records` meets it again and reports it, unless a kernel has faulted. Then
                    # the CUDA context is lost, and this raises with the error as its cause.
                    error.add_note(f"in {row.name} {options} at size {size}")
                    torch.cuda.synchronize()
                torch.cuda.empty_cache()
    del problem
    warm_up()
    random_weight.cache_clear()
    torch.cuda.empty_cache()
    gc.freeze()  # graph capture collects garbage, slowly with this many objects


def records(suite: Suite, rows: Sequence[Row]) -> Iterator[Record]:
    """One record for each size and row."""
    for size in suite.sizes:
        problem = suite.problem(size)
        for row in rows:
            key = {"suite": suite.name, "size": size, "row": row.name}
            yield key | problem.work() | _measure(row, problem, suite.tolerance)


def _measure(row: Row, problem: Problem, tolerance: float) -> Record:
    """Pick the fastest correct variant, and time it afresh so that a lucky trial does not count."""
    best: Variant | None = None
    failures = []
    for options in row.options(problem):
        try:
            variant = _try(row, problem, options, tolerance)
        except Exception:
            failures.append(f"{options}: {traceback.format_exc(limit=-6)}")
            continue
        if best is None or variant.trial_us < best.trial_us:
            best = variant
    if best is None:
        return {"failures": failures}
    return best.facts | {
        "options": best.options,
        "burst_us": best.replay.burst(),
        "sustained_us": best.replay.sustained(),
        "failures": failures,
    }


def _try(row: Row, problem: Problem, options: Options, tolerance: float) -> Variant:
    run = row.build(problem, options)
    replay = Replay(run)
    facts: Record = {}
    if row.checked:
        facts["error"] = error = problem.error(replay.output())
        if not error <= tolerance:  # NaN fails too
            raise ArithmeticError(f"relative error {error:.3g}, over {tolerance}")
    if row.ours:  # peers allocate theirs beforehand, where this cannot see it
        facts["scratch_bytes"] = _scratch_bytes(run)
    return Variant(options, replay, facts, replay.burst())


def _scratch_bytes(run: Run) -> int:
    """The most that one eager call takes from torch's allocator, less its output."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output_bytes = sum(tensor.nbytes for tensor in tensors(run()))
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before - output_bytes
