"""Runs jobs in a process each: they prepare side by side, then take turns on an idle machine.

A job that crashes or hangs loses only the results it had yet to give.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any


@dataclass(frozen=True)
class Job:
    """Two functions that can be pickled: a slow one, and one that needs the machine to itself."""

    label: str
    prepare: Callable[[], None]
    results: Callable[[], Iterable[Any]]


@dataclass(frozen=True)
class Ready:
    seconds: float


@dataclass(frozen=True)
class Result:
    value: Any


@dataclass(frozen=True)
class Lost:
    reason: str


@dataclass(frozen=True)
class Done:
    pass


Event = Ready | Result | Lost | Done


def run_jobs(
    jobs: Sequence[Job], prepare_limit: float, turn_limit: float
) -> Generator[tuple[Job, Event]]:
    """What happens to each job, as it happens. Closing the generator stops every process.

    All jobs together get `prepare_limit` seconds to prepare, and each gets `turn_limit` after that.
    """
    workers: list[_Worker] = []
    try:
        workers.extend(_Worker(job) for job in jobs)
        deadline = time.monotonic() + prepare_limit
        ready = []
        for worker in workers:
            event = worker.receive(deadline)
            yield worker.job, event
            if isinstance(event, Ready):
                ready.append(worker)
            else:
                worker.stop()
        for worker in ready:
            deadline = time.monotonic() + turn_limit
            worker.give_turn()
            while isinstance(event := worker.receive(deadline), Result):
                yield worker.job, event
            yield worker.job, event
            worker.stop()
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    """The parent's end of a job's process."""

    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.job = job
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs))
        self._process.start()
        theirs.close()

    def give_turn(self) -> None:
        with suppress(ConnectionError):  # if it has died, `receive` says so
            self._pipe.send("go")

    def receive(self, deadline: float) -> Event:
        try:
            if self._pipe.poll(max(0, deadline - time.monotonic())):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            self.stop()
            return Lost(f"the process ended with status {self._process.exitcode}")
        return Lost("it ran out of time")

    def stop(self) -> None:
        """Kill the process and any compilers it started, and wait until its memory is free."""
        if self._pipe.closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # it may not have made its group yet
        self._process.join()
        self._pipe.close()


def _serve(job: Job, pipe: Connection) -> None:
    os.setpgrp()
    try:
        started = time.monotonic()
        job.prepare()
        pipe.send(Ready(time.monotonic() - started))
        pipe.recv()
        for value in job.results():
            pipe.send(Result(value))
        pipe.send(Done())
    except Exception:
        with suppress(ConnectionError):  # the parent may be gone
            pipe.send(Lost(traceback.format_exc()))
