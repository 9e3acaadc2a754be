"""Numba as a compiler: its kernels become cubins, which are cached and launched like the others.

Importing Numba and compiling take seconds, so both happen only when the cache has no cubin.
"""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from .compile import Kernel

_DIGEST_BYTES = hashlib.sha256().digest_size


class NumbaKernel(Kernel):
    """The kernel that `module.build(settings)` returns, together with its signature.

    `settings` is a named tuple. `module` takes nothing else from the package but the module of
    intrinsics beside this one, since the cache is keyed by the text of those two.
    """

    def __init__(self, module: str, name: str, settings: Any) -> None:
        self.module, self.name, self.settings = module, name, settings

    def __str__(self) -> str:
        settings = (f"{name}={value}" for name, value in self.settings._asdict().items())
        return " ".join((self.name, *settings))

    def load(self, architecture: int) -> Any:
        # The driver reads a private copy, so the cache may be read-only or change meanwhile.
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin(architecture))
            file.flush()
            loaded = cupy.RawModule(path=file.name).get_function(self.name)
            _ = loaded.kernel  # CuPy loads lazily, and the file is about to go.
            return loaded

    def cubin(self, architecture: int = 90) -> bytes:
        path = self.cache_path(architecture)
        cubin = _read_entry(path)
        if cubin is None:
            cubin, _ = link(self.ptx(architecture), architecture)
            _write_entry(path, cubin)
        return cubin

    def cache_path(self, architecture: int = 90) -> Path:
        folder = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
        key = f"{self} {architecture} {_toolchain()} {_source_digest(self.module)}"
        return Path(folder, f"cumoe_{self.name}_{hashlib.sha256(key.encode()).hexdigest()}.bin")

    def ptx(self, architecture: int = 90) -> str:
        """Compile it, with or without a GPU."""
        from unittest import mock

        cuda = import_numba()
        function, signature = import_module(self.module).build(self.settings)
        capability = divmod(architecture, 10)
        # Device functions ask the GPU for its architecture, whatever `cc` says.
        gpu = SimpleNamespace(compute_capability=capability)
        with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: gpu):
            ptx, _ = cuda.compile(function, signature, device=False, abi="numba", cc=capability)
        if architecture < 90:  # where a kernel starts only when the last has ended
            ptx = re.sub(r"griddepcontrol\.\w+;", "", ptx)
        (mangled,) = re.findall(r"\.entry (\w+)", ptx)
        return str(ptx).replace(mangled, self.name)


def import_numba() -> Any:
    """`numba.cuda`, ready to compile."""
    if not hasattr(np, "row_stack"):  # NumPy 2.5 removed it, and numba-cuda 0.30 needs it.
        vars(np)["row_stack"] = np.vstack
    try:
        return import_module("numba.cuda")
    except ImportError as error:
        raise OSError(
            f"numba-cuda cannot be imported ({error}); install cumoe[cu12] or cumoe[cu13]"
        ) from error


def link(ptx: str, architecture: int = 90) -> tuple[bytes, str]:
    """A cubin, and a log of its registers and spills. A driver rejects PTX newer than itself."""
    from cuda.bindings import nvjitlink

    options = [f"-arch=sm_{architecture}", "-Xptxas=-v"]
    linker = nvjitlink.create(len(options), options)
    try:
        text = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin), log.decode()


@cache
def _source_digest(module: str) -> str:
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise OSError(f"{module} has no source file; reinstall cumoe")
    paths = Path(spec.origin), Path(__file__), Path(__file__).with_name("intrinsics.py")
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def _toolchain() -> str:
    """The versions that shape a cubin, found without importing the compilers."""
    versions = [f"cupy {cupy.__version__}"]
    for name in "numba", "numba-cuda", "cuda-bindings", "cuda-toolkit":
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return ", ".join(versions)


def _read_entry(path: Path) -> bytes | None:
    """An entry is a cubin after its own digest. None if it is missing or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, cubin = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _write_entry(path: Path, cubin: bytes) -> None:
    """Other processes see all of it or none. A folder that cannot be written caches nothing."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
