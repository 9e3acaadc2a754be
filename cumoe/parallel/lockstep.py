"""Keeping the ranks in step: before they communicate, each says what it is about to do.

Messages are paired only by their order. Unchecked, a rank that had missed a call would take one
layer's rows for another's, or leave the others waiting for ever.
"""

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status

_STEP = np.dtype("S256")
"""What a rank says. With a fixed size it takes one collective, and that can be timed out."""

_unfinished: list[Any] = []
"""Requests that nobody waits for. They hold buffers that MPI may still write to."""


class Lockstep:
    """The steps that the ranks of a communicator take together.

    Attributes:
        comm: A copy of the communicator, whose messages cannot meet the caller's. Use it only
            within a `step`.
    """

    def __init__(self, comm: Any, timeout: float | None) -> None:
        comm = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(comm, MPI.Intracomm):
            raise TypeError(f"connect: comm is {comm!r}, but must be a communicator of mpi4py")
        self._timeout, self._lock = timeout, threading.Lock()
        self._refusal = ""  # why there can be no more steps
        self._left = threading.Event()
        with _or_abort(comm):
            self.comm, request = comm.Idup()
            self._wait(request, "connects")

    @contextmanager
    def step(self, action: str) -> Iterator[None]:
        """Wait until every rank has named the same `action`, such as "calls layer 2".

        If one names another, all raise, now and at every later step. An exception within the step
        aborts the job: the others may be in a receive by then, where nothing else reaches them.
        """
        with self._lock, _or_abort(self.comm):
            self._refusal = self._refusal or self._compare(action)
            if not self._refusal:
                yield
                return
        raise ValueError(self._refusal)

    def watch(self, counts: Any) -> None:
        """Until the block ends, end the job if a GPU stays within one exchange for the timeout.

        `counts` holds how many exchanges that GPU has begun, and how many it has ended.
        """

        def run(timeout: float) -> None:
            last, since = None, time.monotonic()
            with _or_abort(MPI.COMM_WORLD):
                while not self._left.wait(min(timeout / 4, 1)):
                    begun, ended = counts.tolist()
                    if begun == ended or ended != last:
                        last, since = ended, time.monotonic()
                    elif time.monotonic() - since > timeout:
                        raise TimeoutError(
                            f"connect: this rank's GPU has waited {timeout:g} s for the others in "
                            "a graph. All must replay the same graphs, in the same order"
                        )

        if self._timeout is not None:
            name = "cumoe watchdog"
            threading.Thread(target=run, args=[self._timeout], name=name, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Leaving is the last step. After an error it waits for no one: the others raise later."""
        self._left.set()
        if error is None or (isinstance(error, SystemExit) and not error.code):
            with self.step("leaves the `with` block"):
                self.comm.Free()
        elif MPI.COMM_WORLD.size > 1:
            _abort_at_exit(error)
            if not self._refusal:
                _unfinished.append(self._announce(f"failed with {error!r}"))
        self._refusal = "connect: the `with` block has ended, and its engine and layers with it"

    def _announce(self, action: str) -> tuple[Any, Any]:
        """A request, and the array that it fills with every rank's action."""
        own = np.array([action.encode(errors="replace")], _STEP)
        actions = np.empty(self.comm.size, _STEP)
        return self.comm.Iallgather([own, MPI.BYTE], [actions, MPI.BYTE]), actions

    def _compare(self, action: str) -> str:
        """How the ranks' actions differ, or nothing if they do not."""
        request, said = self._announce(action)
        self._wait(request, action)
        actions = [text.decode(errors="replace") for text in said.tolist()]
        for rank, other in enumerate(actions):
            if other != action:
                _abort_at_exit(1)
                return (
                    f"connect: the ranks are out of step: rank {self.comm.rank} {action}, but rank "
                    f"{rank} {other}. All must make the same calls, in the same order"
                )
        return ""

    def _wait(self, request: Any, action: str) -> None:
        start = time.monotonic()
        while not request.Test():
            if self._timeout is not None and time.monotonic() - start > self._timeout:
                raise TimeoutError(
                    f"connect: this rank {action}, but not all the others have come after "
                    f"{self._timeout:g} s. If they need longer, pass a larger timeout"
                )
            os.sched_yield()


def _abort_at_exit(status: BaseException | int) -> None:
    """Or else MPI would wait for the other ranks as this process exits."""
    set_abort_status(status)
    atexit.unregister(_let_output_through)
    atexit.register(_let_output_through)


def _let_output_through() -> None:
    """When a rank aborts, `mpiexec` drops the output that it has not passed on yet."""
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.5)


@contextmanager
def _or_abort(comm: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if comm.size > 1:
            ending = f"cumoe: rank {comm.rank} has left the others waiting, so it ends the job\n"
            try:
                sys.stderr.write(traceback.format_exc() + ending)
                _let_output_through()
            finally:  # even if a pipe is closed
                MPI.COMM_WORLD.Abort(1)
        raise
