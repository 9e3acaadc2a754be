"""NVIDIA's compilers: NVRTC for raw CUDA, and nvJitLink for the PTX that Numba writes.

Each is a package of its own, and torch pins them to its release, so their versions may differ.
"""

import re

import cupy
from cuda.bindings import nvjitlink

from ..interop.core.failures import ADVICE

OLDEST_NVRTC = 12, 4


def nvrtc_version() -> tuple[int, ...]:
    try:
        return tuple(cupy.cuda.nvrtc.getVersion())
    except RuntimeError as error:
        raise OSError(f"NVRTC was not found: {ADVICE}") from error


def linker_version() -> tuple[int, ...]:
    try:
        return tuple(nvjitlink.version())
    except RuntimeError as error:
        raise OSError(f"nvJitLink was not found: {ADVICE}") from error


def check_nvrtc(architecture: int) -> None:
    """Raise unless the installed NVRTC can compile the kernels for this GPU."""
    major, minor = nvrtc_version()
    if (major, minor) < OLDEST_NVRTC:
        raise OSError(f"NVRTC {major}.{minor} is too old for cumoe's kernels: {ADVICE}")
    if architecture not in cupy.cuda.nvrtc.getSupportedArchs():
        raise OSError(f"NVRTC {major}.{minor} does not know this GPU, sm_{architecture}: {ADVICE}")


def target_options(architecture: int) -> tuple[str, ...]:
    """NVRTC's options for a GPU. CuPy adds a plain `-arch`, but Hopper's wgmma needs sm_90a."""
    if nvrtc_version() >= (12, 9):  # takes the first of two `-arch`, where older ones fail
        return ("-arch=sm_90a" if architecture == 90 else f"-arch=sm_{architecture}",)
    if architecture == 90:
        return "--pre-include=ptx/target_sm_90a.cuh", "--ptxas-options=-arch=sm_90a"
    return ()


def link(ptx: str, architecture: int = 90) -> tuple[bytes, str]:
    """A cubin, and a log of its registers and spills. A driver rejects PTX newer than itself."""
    from cuda.core import Linker, LinkerOptions, ObjectCode  # slow to import, and seldom needed

    (release,) = re.findall(r"compilation tools, release (\d+)\.(\d+)", ptx)
    if linker_version() < tuple(map(int, release)):
        # NVVM states the newest PTX version that it knows, but uses no more than CUDA 12.3's here.
        ptx = re.sub(r"(?m)^\.version .*", ".version 8.3", ptx)
    options = LinkerOptions(arch=f"sm_{architecture}", ptxas_options="-v")
    try:
        linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
        return linker.link("cubin").code, linker.get_info_log()
    except nvjitlink.nvJitLinkError as error:
        raise OSError(f"nvJitLink cannot build for sm_{architecture}: {ADVICE}") from error
