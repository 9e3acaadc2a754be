"""Runs jobs in a process each: they prepare side by side, then take turns on an idle machine.

A task that raises, crashes or hangs is lost, and a new process takes over the rest of its job.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import watchdog

CONTEXT_GIGABYTES = 0.7  # what a process holds on the GPU with no tensors


@dataclass(frozen=True)
class Step:
    """A function that can be pickled, and the seconds that it may take."""

    function: Callable[[], Any]
    limit: float


@dataclass(frozen=True, eq=False)
class Task:
    key: Any  # for the caller
    series: str  # once a task hangs, the others of its series are not tried
    prepare: Step  # slow, and run beside other jobs
    result: Step  # run with the machine to itself


@dataclass(frozen=True)
class Job:
    label: str
    tasks: Sequence[Task]
    release: Step  # gives back the memory that preparing, or the turn, took
    gigabytes: float  # about the most that it takes
    slow: bool = False  # to prepare, so it starts before the others


@dataclass(frozen=True)
class Ready:
    label: str
    seconds: float


@dataclass(frozen=True)
class Result:
    key: Any
    value: Any


@dataclass(frozen=True)
class Lost:
    key: Any
    reason: str


Event = Ready | Result | Lost


def run_jobs(jobs: Sequence[Job], gigabytes: float) -> Generator[Event]:
    """A `Result` or a `Lost` for every task. Closing the generator stops every process.

    As many jobs prepare at once as fit in `gigabytes`. If the processes that wait for their turns
    would take over half of that, the jobs go in equal rounds.
    """
    rounds = math.ceil(len(jobs) * CONTEXT_GIGABYTES / (gigabytes / 2))
    for i in range(rounds):
        yield from _round(jobs[i * len(jobs) // rounds : (i + 1) * len(jobs) // rounds], gigabytes)


def _round(jobs: Sequence[Job], gigabytes: float) -> Generator[Event]:
    with TemporaryDirectory() as folder:
        workers = [_Worker(job, Path(folder, f"{i}.log")) for i, job in enumerate(jobs)]
        try:
            yield from _prepare(workers, gigabytes)
            for worker in workers:
                yield from worker.take_turn()
        finally:
            with ThreadPoolExecutor(len(workers)) as pool:
                list(pool.map(_Worker.stop, workers))


def _prepare(workers: Sequence[_Worker], gigabytes: float) -> Iterator[Event]:
    waiting, busy = deque(sorted(workers, key=lambda w: not w.job.slow)), list[_Worker]()

    def fits(worker: _Worker) -> bool:
        contexts = (len(workers) - len(waiting) + 1) * CONTEXT_GIGABYTES
        return contexts + sum(other.job.gigabytes for other in [*busy, worker]) <= gigabytes

    while waiting or busy:
        while waiting and (not busy or fits(waiting[0])):
            busy.append(waiting.popleft())
            busy[-1].begin_preparing()
        signalled = wait([handle for worker in busy for handle in worker.handles])
        for worker in [w for w in busy if any(handle in signalled for handle in w.handles)]:
            for event in worker.continue_preparing():
                if isinstance(event, Ready):
                    busy.remove(worker)
                yield event


class _Worker:
    """Takes a job through its steps, in one process after another if need be."""

    def __init__(self, job: Job, log: Path) -> None:
        self.job, self._log = job, log
        self._unprepared, self._unfinished = deque(job.tasks), list(job.tasks)
        self._process: _Process | None = None

    @property
    def handles(self) -> list[Any]:
        """What `wait` signals when a step is over."""
        assert self._process is not None
        return self._process.handles

    def begin_preparing(self) -> None:
        self._started = time.monotonic()
        self._prepare_next()

    def continue_preparing(self) -> Iterator[Event]:
        """Take the outcome of one step, and start the next."""
        task, outcome = self._preparing, self._outcome()
        # A task that found the memory taken by other workers may yet run in its turn.
        if task and isinstance(outcome, _Failure) and "out of memory" not in outcome.reason:
            yield from self._lose(task, outcome)
        if task and (self._unprepared or self._process):
            self._prepare_next()
        else:
            yield Ready(self.job.label, time.monotonic() - self._started)

    def take_turn(self) -> Iterator[Event]:
        while self._unfinished:
            task = self._unfinished[0]
            self._start(task.result)
            if isinstance(outcome := self._outcome(), _Failure):
                yield from self._lose(task, outcome)
            else:
                self._unfinished.remove(task)
                yield Result(task.key, outcome)
        if self._process:  # it ends with the round: the next turn need not wait for that
            self._start(self.job.release)
            self._outcome()

    def stop(self) -> None:
        if self._process:
            self._process.stop()
        self._process = None

    def _prepare_next(self) -> None:
        self._preparing = self._unprepared.popleft() if self._unprepared else None
        self._start(self._preparing.prepare if self._preparing else self.job.release)

    def _start(self, step: Step) -> None:
        self._process = self._process or _Process(self._log)
        self._process.start(step)

    def _outcome(self) -> Any:
        assert self._process is not None
        if isinstance(outcome := self._process.outcome(), _Failure):
            self.stop()  # after a fault or a failed capture, its CUDA state cannot be trusted
        return outcome

    def _lose(self, task: Task, failure: _Failure) -> Iterator[Lost]:
        series = [other for other in self._unfinished if other.series == task.series]
        for lost in series[series.index(task) :] if failure.hung else [task]:
            self._unfinished.remove(lost)
            with suppress(ValueError):
                self._unprepared.remove(lost)
            yield Lost(lost.key, failure.reason if lost is task else "not tried, after a hang")


@dataclass(frozen=True)
class _Failure:
    reason: str
    hung: bool = False


class _Process:
    """The parent's end of a process that runs one step at a time."""

    def __init__(self, log: Path) -> None:
        # CUDA does not survive a fork, but the server only imports, once for all workers.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([f"{__package__}.preload"])
        self._log = log
        self._log.write_text("")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, log))
        self._process.start()
        theirs.close()
        # The pipe alone would not show its death, since a compiler may keep that open.
        self.handles: list[Any] = [self._pipe, self._process.sentinel]

    def start(self, step: Step) -> None:
        with suppress(ConnectionError):  # if it has died, `outcome` says so
            self._pipe.send(step)

    def outcome(self) -> Any:
        """The step's value, or a `_Failure`."""
        wait(self.handles)
        with suppress(EOFError, ConnectionError):
            if self._pipe.poll():
                return self._pipe.recv()
        self._process.join(5)
        hung, stack = watchdog.read(self._log)
        ending = "it ran out of time" if hung else f"it ended with status {self._process.exitcode}"
        return _Failure("\n".join([*stack, ending]), hung)

    def stop(self) -> None:
        """Kill the process and any compilers it started, and wait until its memory is free."""
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # it may not have made its group yet
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection, log: Path) -> None:
    os.setpgrp()
    watchdog.report_to(log)
    with suppress(EOFError, ConnectionError):  # the parent may be gone
        while True:
            pipe.send(_run(pipe.recv()))


def _run(step: Step) -> Any:
    try:
        with watchdog.limit(step.limit):
            return step.function()
    except Exception:
        return _Failure(traceback.format_exc())
