"""Which kernels a call uses."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


@contextmanager
def trace(*, dry_run: bool = False) -> Iterator[list[str]]:
    """A list that holds, once the block ends, a line for each kernel launched within it.

    A line has the kernel's name and the types and constants that it was compiled with. The lines
    are for people to read, and their form may change. Calls on NumPy arrays launch nothing.

    With `dry_run` the kernels are only named, not compiled or launched, so results hold garbage.
    """
    lines: list[str] = []
    if not _may_launch():
        yield lines
        return
    from .runtime import launch

    with launch.trace(dry_run) as launches:
        try:
            yield lines
        finally:
            lines.extend(map(str, launches))


def _may_launch() -> bool:
    """CuPy takes a second to import, so ask for the driver first."""
    if sys.modules.get("cupy") is None:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            return False
    return all(find_spec(package) is not None for package in ("cupy", "cuda"))
