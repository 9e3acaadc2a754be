"""How far a layer's output is from float32, and how far it may be."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..base.values import move
from ..experts import Experts
from ..formats import NVFP4, Format
from ..interop.core.dlpack import Array
from ..layer import MoE
from .report import say


def bound(format: Format | None) -> float:
    """For quantizing either the weights or the activations: see docs/checkpoints.md."""
    if format is None:
        return 0.015  # Rounding the activations to BF16 errs by about 0.005.
    # NVFP4's scales fit a block more closely than MXFP4's powers of two.
    is_like_nvfp4 = (format.element, format.block) == (NVFP4.element, NVFP4.block)
    return 0.22 if is_like_nvfp4 else format.code.error


def check(label: str, got: Array, want: Array, most: float, against: str) -> None:
    """Print the error, and raise if it is over `most`."""
    error = relative_error(got, want)
    say(label, f"{error:.4f} against {against}; bound {most}")
    if not error <= most:
        raise ValueError(f"run: the {label.lower()}, {error:.4f}, is over the bound of {most}")


def relative_error(got: Array, want: Array) -> float:
    want = want.astype(np.float64)
    distance = np.linalg.norm(got.astype(np.float64) - want)
    return float(distance and distance / np.linalg.norm(want))


def finite(command: str, y: Array) -> Array:
    """A layer's output, in NumPy."""
    if not np.isfinite(y := move(y, "cpu")).all():
        raise ValueError(f"{command}: the output holds a NaN or an infinity; check the weights")
    return y


def sample(tokens: int, most: int) -> Array:
    """The indices of at most so many of the tokens, evenly spread."""
    return np.linspace(0, tokens - 1, min(tokens, most)).round().astype(int)


def with_experts(moe: MoE, change: Callable[[Experts], Experts]) -> MoE:
    """With the same change to the routed experts and the shared one."""
    return replace(moe, experts=change(moe.experts), shared=moe.shared and change(moe.shared))
