"""`cumoe info`."""

import platform

from .. import __version__
from ..runtime.architecture import ARCHITECTURES
from . import machine
from .report import say

PACKAGES = {
    "Core": ("numpy", "ml_dtypes", "huggingface_hub"),
    "CUDA": (*machine.CUPY, "numba-cuda", "cuda-bindings"),
    "NVRTC": ("nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc"),
    "Optional": ("torch", "jax"),
}


def info() -> None:
    """Print what is installed, what is missing and how to get it."""
    say("cumoe", f"{__version__}, on Python {platform.python_version()}")
    for label, names in PACKAGES.items():
        found = [f"{name} {version}" for name in names if (version := machine.version(name))]
        say(label, ", ".join(found) or "none")
    driver = machine.driver_version()
    say("Driver", f"for CUDA {driver}" if driver else "none")
    problems = machine.gpu_problems()
    say("Device", machine.describe("cpu" if problems else "cuda"))
    say("Supports", ", ".join(f"sm_{number}" for number in ARCHITECTURES))
    say("Missing", *problems or ["nothing"])
