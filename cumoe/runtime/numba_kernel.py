"""Numba as a compiler: its kernels become cubins, which are cached and launched like the others.

Importing Numba and compiling take seconds, so both happen only when the cache has no cubin.
"""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from ..interop.core.failures import ADVICE
from . import toolchain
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
        # It runs between GEMMs, which could not start beside it on an SM with less shared memory.
        loaded.preferred_shared_memory_carveout = 100
        return loaded

    def cubin(self, architecture: int = 90) -> bytes:
        """From the cache, whose entries are a cubin after its digest, unless that is damaged."""
        path = self.cache_path(architecture)
        with suppress(OSError):
            entry = path.read_bytes()
            if entry.startswith(hashlib.sha256(cubin := entry[_DIGEST_BYTES:]).digest()):
                return cubin
        cubin, _ = toolchain.link(self.ptx(architecture), architecture)
        _write_entry(path, cubin)
        return cubin

    def cache_path(self, architecture: int = 90) -> Path:
        folder = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
        numba = [package.version for package in metadata.distributions(name="numba-cuda")]
        key = f"{self} {architecture} {numba} {toolchain.nvrtc_version()} {_source(self.module)}"
        return Path(folder, f"cumoe_{self.name}_{hashlib.sha256(key.encode()).hexdigest()}.bin")

    def ptx(self, architecture: int = 90) -> str:
        """Compile it, with or without a GPU. PTX for sm_80 or sm_90 suits the later GPUs too."""
        ptx = _compile(self.module, self.settings, (9, 0) if architecture >= 90 else (8, 0))
        if architecture < 90:  # where a kernel starts only when the last has ended
            ptx = re.sub(r"griddepcontrol\.\w+;", "", ptx)
        (mangled,) = re.findall(r"\.entry (\w+)", ptx)
        return ptx.replace(mangled, self.name)


def _compile(module: str, settings: Any, capability: tuple[int, int]) -> str:
    """numba-cuda needs two patches. They last for this call, while its lock holds others off."""
    from unittest.mock import patch

    try:
        from numba import cuda
        from numba.cuda.core.compiler_lock import global_compiler_lock
    except ImportError as error:
        raise OSError(f"numba-cuda cannot be imported ({error}): {ADVICE}") from error

    gpu = SimpleNamespace(compute_capability=capability)
    with (
        global_compiler_lock,
        # Its first compile registers `row_stack`, which NumPy 2.5 has removed.
        patch.object(np, "row_stack", getattr(np, "row_stack", np.vstack), create=True),
        # Device functions ask the GPU for its architecture, whatever `cc` says.
        patch("numba.cuda.dispatcher.get_current_device", lambda: gpu),
    ):
        function, signature = import_module(module).build(settings)
        return str(cuda.compile(function, signature, device=False, abi="numba", cc=capability)[0])


def _source(module: str) -> str:
    """The text that a kernel is compiled from, found without importing it."""
    spec: Any = find_spec(module)
    paths = spec.origin, __file__, toolchain.__file__, Path(__file__).with_name("intrinsics.py")
    return "".join(Path(path).read_text("utf-8") for path in paths)


def _write_entry(path: Path, cubin: bytes) -> None:
    """Other processes see all of it or none. A folder that cannot be written caches nothing."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
