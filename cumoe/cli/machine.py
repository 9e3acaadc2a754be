"""What this machine has for running the kernels."""

import ctypes
from importlib import metadata

from ..base.values import check_device
from ..interop.core import dlpack

CUPY = ("cupy-cuda12x", "cupy-cuda13x", "cupy")


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def driver_version() -> str | None:
    """The newest CUDA that the NVIDIA driver supports, or None if there is no driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(number)) or not number.value:
        return None
    return f"{number.value // 1000}.{number.value % 1000 // 10}"


def missing_packages() -> list[str]:
    """What the GPU needs installed and lacks, each with the command that installs it."""
    found = [name for name in CUPY if version(name)]
    problems = []
    if not found:
        problems.append('CuPy is not installed: pip install "cupy-cuda12x>=14.2"')
    elif len(found) > 1:
        problems.append(f"two CuPys clash: pip uninstall {' '.join(found)}, then install one")
    if not (version("numba-cuda") and version("cuda-bindings")):
        numba = f"numba-cuda[cu{13 if 'cupy-cuda13x' in found else 12}]>=0.30.4,<0.31"
        problems.append(f'numba-cuda is not installed: pip install "{numba}"')
    return problems


def gpu_problems() -> list[str]:
    """Why the kernels cannot run on the current GPU, each with the way out. Empty if they can."""
    problems = missing_packages()
    if driver_version() is None:
        return [
            "no NVIDIA driver was found; the kernels need one, and an Ampere GPU or a later one",
            *problems,
        ]
    if problems:
        return problems
    try:
        dlpack.import_cupy()
        from ..runtime import device, toolchain

        device.architecture(device.current())
        toolchain.linker_version()
    except (OSError, RuntimeError) as error:
        return [f"the kernels cannot run: {' '.join(str(error).split())}"]
    return []


def choose(device: str | None) -> tuple[str, list[str]]:
    """`device` or else the best there is, and lines that describe it and say why it is no GPU."""
    problems = [] if device else gpu_problems()
    device = device or ("cpu" if problems else "cuda")
    return device, [describe(device), *(f"No GPU: {problem}" for problem in problems[:1])]


def describe(device: str) -> str:
    """A line on "cpu", "cuda" or "cuda:N"."""
    index = check_device(device)
    if index is None:
        return "CPU, with NumPy"
    facts = dlpack.import_cupy().cuda.runtime.getDeviceProperties(index)
    return (
        f"cuda:{index}, {facts['name'].decode()} (sm_{facts['major']}{facts['minor']}, "
        f"{facts['totalGlobalMem'] / 2**30:.0f} GiB)"
    )
