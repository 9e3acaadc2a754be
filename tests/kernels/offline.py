"""Compile a kernel as CuPy would, with no GPU, and read what the compiler made of it.

The results are kept in `~/.cache/cumoe-tests`, which may be deleted at any time.
"""

import hashlib
import os
import pickle
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_binary_utility, load_nvidia_dynamic_lib
from cupy._core.core import compile_with_cache
from cupy.cuda import compiler

from cumoe.runtime.compile import options
from cumoe.runtime.device import ok

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cumoe-tests")


def cached(key, make):
    """`make()`, kept on disk under `key`. Other processes see a whole entry or none."""
    path = CACHE / hashlib.sha256(repr(key).encode()).hexdigest()
    if not path.exists():
        entry = pickle.dumps(make())
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(entry)
        draft.replace(path)
    return pickle.loads(path.read_bytes())


@dataclass
class Compiled:
    log: str
    cubin: bytes

    def sass(self, folder=None):
        tool = find_nvidia_binary_utility("nvdisasm")

        def disassemble():
            with tempfile.NamedTemporaryFile(suffix=".cubin", dir=folder) as file:
                Path(file.name).write_bytes(self.cubin)
                return subprocess.check_output([tool, "-c", file.name], text=True)

        return cached((self.cubin, os.path.getsize(tool)), disassemble)


class Unloaded(compiler.function.Module):
    """Keeps the cubin, where CuPy's own module would load it into a GPU."""

    def load(self, cubin):
        self.cubin = cubin


@contextmanager
def raw_module_compiler(architecture):
    """`compile(code, options)`: CuPy's own way from a `RawModule` to a cubin, with no GPU."""
    for_any_gpu = compiler._get_arch_for_options_for_nvrtc.__wrapped__  # not memoized by device
    with (
        patch.object(compiler, "_get_arch_for_options_for_nvrtc", for_any_gpu),
        patch.object(compiler.function, "Module", Unloaded),
    ):
        yield partial(compile_with_cache, arch=str(architecture), prepend_cupy_headers=False)


@cache
def final_options(ours, architecture):
    """What NVRTC gets for these options of a `RawModule`, seen as CuPy compiles an empty one."""
    with (
        raw_module_compiler(architecture) as compile,
        patch.dict(os.environ, CUPY_CACHE_IN_MEMORY="1"),
        patch.object(compiler.nvrtc, "compileProgram", wraps=compiler.nvrtc.compileProgram) as seen,
    ):
        compile("", ours)
    return seen.call_args.args[1]


def compile_offline(kernel, appended="", architecture=90):
    source = kernel.source + appended
    flags = [*final_options(options(architecture), architecture), "--ptxas-options=-v"]
    # NVRTC does not tell its patch level, but the size of its file does.
    compiler = nvrtc.nvrtcVersion()[1:], os.path.getsize(load_nvidia_dynamic_lib("nvrtc").abs_path)
    # The source holds a digest of each header, so clones in other folders share their entries.
    key = source, [flag for flag in flags if not flag.startswith("-I")], compiler
    return Compiled(*cached(key, lambda: run_nvrtc(source, flags)))


def run_nvrtc(source, flags):
    program = ok(nvrtc.nvrtcCreateProgram(source.encode(), b"k.cu", 0, [], []))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
    log = b" " * ok(nvrtc.nvrtcGetProgramLogSize(program))
    nvrtc.nvrtcGetProgramLog(program, log)
    assert not status, log.decode()
    cubin = b" " * ok(nvrtc.nvrtcGetCUBINSize(program))
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return log.decode(), cubin
