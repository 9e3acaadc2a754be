"""Moving bytes between ranks, by MPI or by NCCL."""

import ctypes
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from ..base import checks
from ..base.dtypes import UINT8
from ..base.values import device_name
from ..interop.core.dlpack import Array, import_cupy

T = TypeVar("T")

Messages = Sequence[tuple[int, Array]]
"""Pairs of a peer's rank and a C-contiguous array."""


class Engine(ABC):
    """The link between the ranks of a job, from `connect`. Every rank must make the same calls.

    Attributes:
        rank: This process, from 0.
        size: The number of processes.
    """

    def __init__(self, comm: Any) -> None:
        self._comm = comm.Dup()  # so that our messages cannot meet the caller's
        self.rank: int = comm.rank
        self.size: int = comm.size

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, which is pickled. This waits for the other hosts."""
        values: list[T] = self._comm.allgather(value)
        return values

    def _exchange(self, sends: Messages, receives: Messages) -> None:
        """Send and fill arrays, all at once. Between two ranks, they are paired in order."""
        self._move(_as_bytes(sends), _as_bytes(receives))

    def _takes(self, device: str) -> bool:
        """Whether it can move the arrays of a device."""
        return True

    @abstractmethod
    def _move(self, sends: Messages, receives: Messages) -> None:
        """`_exchange`, of vectors of one byte or more."""


class _Mpi(Engine):
    """GPU arrays are staged through the host, so MPI need not know of CUDA."""

    def _move(self, sends: Messages, receives: Messages) -> None:
        outgoing = [(peer, to_host(x)) for peer, x in sends]
        incoming = [
            (peer, x if isinstance(x, np.ndarray) else np.empty(x.shape, UINT8))
            for peer, x in receives
        ]
        requests = [self._comm.Irecv(x, peer) for peer, x in incoming]
        requests += [self._comm.Isend(x, peer) for peer, x in outgoing]
        _import_mpi().Request.Waitall(requests)
        for (_, x), (_, staged) in zip(receives, incoming, strict=True):
            if x is not staged:
                x.set(staged)


class _Nccl(Engine):
    """Works on the current stream, and waits for no host."""

    def __init__(self, comm: Any) -> None:
        super().__init__(comm)
        self._cuda = import_cupy().cuda
        self._api = import_module("cupy.cuda.nccl")
        if not self._api.available:
            raise OSError("connect: NCCL was not found: pip install nvidia-nccl-cu12, or -cu13")
        if shares_a_gpu(self):
            raise ValueError(
                "connect: two ranks have the same current GPU, which NCCL refuses; choose each "
                'rank\'s first with cupy.cuda.Device(n).use(), or use connect("mpi")'
            )
        self._device = device_name(self._cuda.Device().id)
        key = self._comm.bcast(None if self.rank else self._api.get_unique_id())
        self._nccl = self._api.NcclCommunicator(self.size, key, self.rank)
        # Kept until the process ends: destroying it would wait for every graph that captured it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._nccl))

    def _takes(self, device: str) -> bool:
        return device == self._device

    def _move(self, sends: Messages, receives: Messages) -> None:
        stream, byte = self._cuda.get_current_stream().ptr, self._api.NCCL_UINT8
        self._api.groupStart()
        for peer, x in sends:
            self._nccl.send(x.data.ptr, x.size, byte, peer, stream)
        for peer, x in receives:
            self._nccl.recv(x.data.ptr, x.size, byte, peer, stream)
        self._api.groupEnd()


_ENGINES = {"mpi": _Mpi, "nccl": _Nccl}


@contextmanager
def connect(engine: str, comm: Any = None) -> Iterator[Engine]:
    """Link the processes that `mpiexec` started. Without `mpiexec` there is one rank.

    If an exception leaves the block on one of several ranks, that rank's exit ends the whole job.
    The others would wait for it for ever.

    Args:
        engine: "nccl", between the current GPUs of the ranks, which must all differ; or "mpi",
            for NumPy arrays and for ranks that share a GPU.
        comm: An mpi4py communicator. By default all processes take part.
    """
    checks.choice("connect", "engine", engine, _ENGINES)
    mpi = _import_mpi()
    if not isinstance(comm, mpi.Intracomm | None):
        raise TypeError(f"connect: comm is {comm!r}, but must be a communicator of mpi4py")
    try:
        yield _ENGINES[engine](mpi.COMM_WORLD if comm is None else comm)
    except BaseException as error:
        if mpi.COMM_WORLD.size > 1:
            import_module("mpi4py.run").set_abort_status(error)
        raise


def shares_a_gpu(engine: Engine) -> bool:
    """Whether any two ranks have the same current GPU."""
    gpus = engine.gather((socket.gethostname(), import_cupy().cuda.Device().pci_bus_id))
    return len(set(gpus)) < len(gpus)


def to_host(x: Array) -> Array:
    """`x` in NumPy. On a GPU this waits for the current stream."""
    if isinstance(x, np.ndarray):
        return x
    stream = import_cupy().cuda.get_current_stream()
    if stream.ptr and stream.is_capturing():
        raise ValueError(
            'ParallelMoE: this call waits for the host, so a graph cannot capture it; use "nccl" '
            "and give the layer a capacity"
        )
    return x.get()


def _as_bytes(messages: Messages) -> Messages:
    return [(peer, x.reshape(-1).view(UINT8)) for peer, x in messages if x.size]


def _import_mpi() -> Any:
    try:
        return import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the second, if it finds no MPI library
        raise OSError(
            "connect: several ranks need mpi4py and an MPI library: install cumoe with its "
            "parallel extra, and `pip install mpich` if the machine has no MPI"
        ) from error
