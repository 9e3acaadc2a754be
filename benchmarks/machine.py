"""What this machine has: its card, and the packages that rows need."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    gigabytes: float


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


def card() -> Card:
    """The first GPU. The driver knows it in a fraction of the time that importing torch takes."""
    if missing(["torch"]):
        raise OSError("timing needs torch, built for CUDA; see benchmarks/README.md")
    no_gpu = OSError("timing needs a GPU, and there is none; --from-json works without one")
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise no_gpu from error
    device, name, size = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_size_t()
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
    ):
        raise no_gpu
    return Card(name.value.decode(), size.value / 1e9)
