"""Compile a kernel as CuPy would, with no GPU, and read what the compiler made of it.

The results are kept in `~/.cache/cumoe-tests`, which may be deleted at any time.
"""

import hashlib
import os
import pickle
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cuda.bindings import nvrtc
from cuda.pathfinder import (
    find_nvidia_binary_utility,
    find_nvidia_header_directory,
    load_nvidia_dynamic_lib,
)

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


def compile_offline(kernel, appended="", architecture=90):
    source, headers = kernel.source + appended, find_nvidia_header_directory("cudart")
    flags = [*options(architecture), "-ftz=true", "--ptxas-options=-v", f"-I{headers}"]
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
