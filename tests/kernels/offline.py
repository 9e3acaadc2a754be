"""Compile a kernel as CuPy would, with no GPU, and read what the compiler made of it."""

import subprocess
from dataclasses import dataclass

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_binary_utility, find_nvidia_header_directory

from cumoe.runtime.compile import options
from cumoe.runtime.device import ok


@dataclass
class Compiled:
    log: str
    cubin: bytes

    def sass(self, folder):
        path = folder / "kernel.cubin"
        path.write_bytes(self.cubin)
        command = [find_nvidia_binary_utility("nvdisasm"), "-c", path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def compile_offline(kernel, appended="", architecture=90):
    headers = find_nvidia_header_directory("cudart")
    flags = [*options(architecture), "-ftz=true", "--ptxas-options=-v", f"-I{headers}"]
    program = ok(nvrtc.nvrtcCreateProgram((kernel.source + appended).encode(), b"k.cu", 0, [], []))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
    log = b" " * ok(nvrtc.nvrtcGetProgramLogSize(program))
    nvrtc.nvrtcGetProgramLog(program, log)
    assert not status, log.decode()
    cubin = b" " * ok(nvrtc.nvrtcGetCUBINSize(program))
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return Compiled(log.decode(), cubin)
