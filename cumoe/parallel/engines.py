"""Moving bytes between ranks, by MPI or by NCCL."""

import ctypes
import os
import pickle
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..base import checks
from ..base.dtypes import UINT8
from ..interop.core.captures import is_capturing
from ..interop.core.dlpack import Array, import_cupy

if TYPE_CHECKING:  # Importing it starts MPI.
    from .lockstep import Lockstep

T = TypeVar("T")

Messages = Sequence[tuple[int, Array]]
"""Pairs of a peer's rank and a C-contiguous array."""


class Engine:
    """The link between the ranks of a job, from `connect`. Every rank must make the same calls.

    Attributes:
        rank: This process, from 0.
        size: The number of processes.
    """

    _gpu: int | None = None
    """The one GPU whose arrays it moves, on their stream. None if it moves any, by the host."""

    def __init__(self, lockstep: "Lockstep") -> None:
        self._step, self._comm = lockstep.step, lockstep.comm
        self._layer_numbers = count()
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, which is pickled. This waits for the other hosts."""
        return self._gather("calls `gather`", value)

    def _gather(self, action: str, value: T) -> list[T]:
        own = pickle.dumps(value)  # which may raise, so it is no part of the step
        with self._step(action):
            values = self._comm.allgather(own)
        return list(map(pickle.loads, values))

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        """Within a step, send and fill arrays. Between two ranks, they are paired in order.

        GPU arrays are staged through the host, so MPI need not know of CUDA.
        """
        requests, staged = [], []
        for peer, x in _as_bytes(receives):
            buffer = x if isinstance(x, np.ndarray) else np.empty(x.shape, UINT8)
            if buffer is not x:
                staged.append((x, buffer))
            requests.append(self._comm.Irecv(buffer, peer))
        requests += [self._comm.Isend(to_host(x), peer) for peer, x in _as_bytes(sends)]
        for request in requests:
            request.Wait()
        for x, buffer in staged:
            x.set(buffer)


_communicators: dict[tuple[Any, ...], Any] = {}
"""NCCL's, each with its `Progress`, by their ranks' processes and GPUs. Destroying one would wait
for every graph that captured it, so it serves each later `connect`, and an extra reference keeps it
through the exit."""


class _Nccl(Engine):
    """Works on the current stream, and waits for no host."""

    def __init__(self, lockstep: "Lockstep") -> None:
        super().__init__(lockstep)
        self._cuda = import_cupy().cuda
        self._api = import_module("cupy.cuda.nccl")
        if not self._api.available:
            raise OSError("connect: NCCL was not found: pip install nvidia-nccl-cu12, or -cu13")
        if shares_a_gpu(self):
            raise ValueError(
                "connect: two ranks have the same current GPU, which NCCL refuses; choose each "
                'rank\'s first with cupy.cuda.Device(n).use(), or use connect("mpi")'
            )
        from .progress import Progress  # which imports CuPy

        self._gpu = self._cuda.Device().id
        ranks = tuple(self.gather((socket.gethostname(), os.getpid(), self._gpu)))
        with self._step("starts NCCL"):
            if ranks not in _communicators:
                key = self._comm.bcast(None if self.rank else self._api.get_unique_id())
                nccl = self._api.NcclCommunicator(self.size, key, self.rank)
                _communicators[ranks] = nccl, Progress()
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(_communicators[ranks]))
        self._nccl, self._progress = _communicators[ranks]
        lockstep.watch(self._progress.counts)

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        stream, byte = self._cuda.get_current_stream().ptr, self._api.NCCL_UINT8
        with self._progress.counting() if is_capturing() else nullcontext():
            self._api.groupStart()
            for peer, x in _as_bytes(sends):
                self._nccl.send(x.data.ptr, x.size, byte, peer, stream)
            for peer, x in _as_bytes(receives):
                self._nccl.recv(x.data.ptr, x.size, byte, peer, stream)
            self._api.groupEnd()


_ENGINES = {"mpi": Engine, "nccl": _Nccl}


@contextmanager
def connect(engine: str, comm: Any = None, *, timeout: float | None = 600) -> Iterator[Engine]:
    """Link the processes that `mpiexec` started. Without `mpiexec` there is one rank.

    All ranks enter the block together, and leave it together. If an exception leaves it on one, the
    others raise at their next call, and that rank's exit ends the whole job.

    Args:
        engine: "nccl", between the current GPUs of the ranks, which must all differ; or "mpi",
            for NumPy arrays and for ranks that share a GPU.
        comm: An mpi4py communicator. By default all processes take part.
        timeout: The seconds that a rank waits for the others before it ends the job, or None.
    """
    checks.choice("connect", "engine", engine, _ENGINES)
    if timeout is not None:
        checks.positive("connect", "timeout", timeout)
    try:
        from .lockstep import Lockstep
    except (ImportError, RuntimeError) as error:  # the second, if mpi4py finds no MPI library
        raise OSError(
            "connect: several ranks need mpi4py and an MPI library: install cumoe with its "
            "parallel extra, and `pip install mpich` if the machine has no MPI"
        ) from error
    with Lockstep(comm, timeout) as lockstep:
        link = _ENGINES[engine](lockstep)
        yield link
        if link._gpu is not None:  # A replay may have failed its check, or be waiting for a rank.
            import_cupy().cuda.Device(link._gpu).synchronize()


def shares_a_gpu(engine: Engine) -> bool:
    """Whether any two ranks have the same current GPU."""
    own = socket.gethostname(), import_cupy().cuda.Device().pci_bus_id
    gpus = engine._gather("connects by NCCL", own)
    return len(set(gpus)) < len(gpus)


def to_host(x: Array) -> Array:
    """`x` in NumPy. On a GPU this waits for the current stream."""
    return x if isinstance(x, np.ndarray) else x.get()


def _as_bytes(messages: Messages) -> Messages:
    """As vectors of bytes. Empty ones are not sent."""
    return [(peer, x.reshape(-1).view(UINT8)) for peer, x in messages if x.size]
