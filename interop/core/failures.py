"""Why one of CuPy's own kernels, such as those that pack weights, could not be built."""

import os
from pathlib import Path
from typing import Literal

from .dlpack import import_cupy

ADVICE = "install cumoe with its cu12 or cu13 extra; the newest GPUs need cu13"


def explain_failure(kind: object, error: BaseException | None, trace: object) -> Literal[False]:
    """An `__exit__` that raises an `OSError` with the remedy, if the machine is at fault."""
    if error is not None and (cause := _cause_of(error)):
        raise OSError(cause) from error
    return False


def _cause_of(error: BaseException) -> str | None:
    from cuda.pathfinder import DynamicLibNotFoundError

    cuda = import_cupy().cuda
    if isinstance(error, DynamicLibNotFoundError):
        return f"CuPy lacks one of CUDA's libraries, such as NVRTC: {ADVICE}"
    if isinstance(error, cuda.compiler.CompileException):
        architecture, (major, minor) = cuda.Device().compute_capability, cuda.nvrtc.getVersion()
        if int(architecture) not in cuda.nvrtc.getSupportedArchs():
            return f"NVRTC {major}.{minor} does not know this GPU, sm_{architecture}: {ADVICE}"
    if isinstance(error, OSError) and isinstance(error.filename, str):
        cache = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
        if Path(error.filename).parent == Path(os.path.abspath(cache)):
            return (
                f"CuPy cannot save a kernel in {cache} ({error.strerror}): set CUPY_CACHE_DIR to a "
                "folder that can be written, or CUPY_CACHE_IN_MEMORY=1"
            )
    return None
