"""What a worker does with a cell of a table: compile it, and later check and time it."""

from __future__ import annotations

import gc
import traceback
from functools import lru_cache
from typing import NamedTuple

import torch

from benchmarks import watchdog
from benchmarks.problems import Problem, Run, random_weight, tensors
from benchmarks.report import Record
from benchmarks.suites import Options, Row, Suite
from benchmarks.timing import Eager, Replay, free_flush, warm_up

HANG_SECONDS = 15  # launched work takes milliseconds, even on a GPU that all workers share


class Variant(NamedTuple):
    """One config of a row that has given a correct output."""

    options: Options
    timer: Replay | Eager
    facts: Record
    trial_us: float


class WrongOutputError(ArithmeticError):
    pass


def prepare(suite: Suite, row: Row, size: int) -> None:
    """Run every variant once, so that it compiles. Raises if none runs."""
    problem, errors = _problem(suite, size), []
    variants = row.options(problem)
    for options in variants:
        torch.cuda.empty_cache()
        try:
            row.build(problem, options)()
        except Exception as error:
            errors.append(error)
            _finish_launches()  # a kernel's fault raises here, with `error` as its cause
        _finish_launches()
    if len(errors) == len(variants):
        raise errors[-1]


def release() -> None:
    """Give the memory back to the other workers."""
    warm_up()
    free_flush()
    _problem.cache_clear()
    random_weight.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()
    gc.freeze()  # graph capture collects garbage, slowly with this many objects


def record(suite: Suite, row: Row, size: int, sustained: bool) -> Record:
    """Pick the fastest correct variant, and time it afresh so that a lucky trial does not count."""
    problem = _problem(suite, size)
    variants = row.options(problem)
    best: Variant | None = None
    failures: list[str] = []
    errors: list[float] = []
    for number, options in enumerate(variants, 1):
        try:
            variant = _try(suite, row, problem, options, trial=len(variants) > 1)
        except WrongOutputError as error:
            failures.append(f"{options or ''} {error}".lstrip())
        except Exception:
            if best is None and number == len(variants):
                raise
            failures.append(f"{options}\n{traceback.format_exc(limit=-6)}")
            _finish_launches()
        else:
            errors.append(variant.facts.get("error", 0))
            best = variant if best is None or variant.trial_us < best.trial_us else best
    found: Record = ({} if suite.on_host else problem.work()) | {"failures": failures}
    if best is not None:
        calls = _calls(problem)
        found |= best.facts | {"options": best.options, "burst_us": best.timer.burst() / calls}
        if max(errors) > best.facts.get("error", 0):
            found["largest_error"] = max(errors)
        if sustained and suite.figure != "layers":  # whose table has no room for a second time
            found["sustained_us"] = best.timer.sustained() / calls
    return found


@lru_cache(maxsize=1)
def _problem(suite: Suite, size: int) -> Problem:
    return suite.problem(size)


def _calls(problem: Problem) -> int:
    return getattr(problem, "calls", 1)


def _finish_launches() -> None:
    with watchdog.limit(HANG_SECONDS):
        torch.cuda.synchronize()


def _try(suite: Suite, row: Row, problem: Problem, options: Options, trial: bool) -> Variant:
    run = row.build(problem, options)
    timer = Eager(run, suite.on_host) if suite.on_host else Replay(run, _calls(problem))
    facts: Record = {}
    if row.checked:
        facts["error"] = error = problem.error(timer.output())
        if not error <= suite.tolerance:  # NaN fails too
            raise WrongOutputError(f"relative error {error:.3g}, over {suite.tolerance}")
    if row.ours and not suite.on_host:  # peers allocate theirs beforehand, where this cannot see it
        facts["scratch_bytes"] = _scratch_bytes(run)
    return Variant(options, timer, facts, timer.trial() if trial else 0.0)


def _scratch_bytes(run: Run) -> int:
    """The most that one eager call takes from torch's allocator, less its output."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output_bytes = sum(tensor.nbytes for tensor in tensors(run()))
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before - output_bytes
