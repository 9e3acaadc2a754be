"""What this machine has: its card, and the packages that rows need."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata


def versions(names: Iterable[str]) -> dict[str, str]:
    """The version of each of these distributions that is installed."""
    found = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def missing(names: Iterable[str]) -> list[str]:
    wanted = set(names)
    return sorted(wanted - versions(wanted).keys())


def card() -> str:
    """The name of the GPU that torch will use."""
    try:
        import torch
    except ImportError as error:
        raise OSError("timing needs torch, built for CUDA; see docs/performance.md") from error
    if not torch.cuda.is_available():
        raise OSError("timing needs a GPU, and torch sees none; --from-json works without one")
    return torch.cuda.get_device_name()
