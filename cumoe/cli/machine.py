"""What this machine has for running the kernels."""

import ctypes
from importlib import metadata

from ..base.values import check_device
from ..interop.core import dlpack

CUPY = ("cupy-cuda12x", "cupy-cuda13x", "cupy")
NO_DRIVER = "no NVIDIA driver was found; the kernels need one, and an Ampere GPU or a later one"


def version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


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
    """What is wrong with the packages that the GPU needs, and the command that mends it."""
    found = [name for name in CUPY if version(name)]
    if len(found) > 1:
        return [f"two CuPys clash: pip uninstall {' '.join(found)}, then install one"]
    if found and version("numba-cuda"):
        return []
    missing = "numba-cuda" if found else "CuPy"
    extra = "cu13" if "cupy-cuda13x" in found else "cu12"
    return [f'{missing} is not installed: pip install ".[{extra}]" in a clone of cumoe']


def gpu_problems() -> list[str]:
    """Why the kernels cannot run on the current GPU, each with the way out. Empty if they can."""
    problems = missing_packages()
    if driver_version() is None:
        problems.insert(0, NO_DRIVER)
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
