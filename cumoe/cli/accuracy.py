"""How far a layer's output is from float32, and how far it may be."""

from dataclasses import replace

import numpy as np

from ..base.dtypes import FP32
from ..experts import Experts
from ..formats import NVFP4, Format
from ..interop.core.dlpack import Array
from ..layer import MoE
from .report import say

CHECKED_TOKENS = 16
"""The reference decodes every expert that a token uses, so it gets a sample."""

ROUNDED_BOUND = 0.015
"""Rounding the activations to BF16 errs by about 0.005."""

BOUNDS = {"int8": 0.06, "e4m3": 0.06, "e5m2": 0.12, "e2m1": 0.3, "int4": 0.4}
"""By element, for quantizing either the weights or the activations: see docs/checkpoints.md."""

NVFP4_BOUND = 0.22
"""Its scales fit a block more closely than MXFP4's powers of two."""


def check_output(moe: MoE, x: Array, y: Array) -> Array:
    """Compare `y` with the same weights in float32. Returns that reference, for the sample."""
    check_finite("run", y)
    shared = None if moe.shared is None else _exact(moe.shared)
    rows = sample(len(x))
    want = replace(moe, experts=_exact(moe.experts), shared=shared)(x[rows].astype(FP32))
    formats = (experts.act_format for experts in (moe.experts, moe.shared) if experts is not None)
    bound = max(map(_bound, formats))
    _check("Error", y[rows], want, bound, f"the float32 reference on {len(rows)} tokens")
    return want


def check_weights(unquantized: MoE, format: Format, x: Array, reference: Array) -> None:
    """Compare the `reference` of weights in `format` with that of the weights as they were."""
    want = unquantized(x[sample(len(x))].astype(FP32))
    _check("Loss", reference, want, _bound(format), f"the weights before {format}")


def check_finite(command: str, y: Array) -> None:
    if not np.isfinite(y.astype(FP32)).all():
        raise ValueError(
            f"{command}: the output holds a NaN or an infinity; check the weights for any"
        )


def _bound(format: Format | None) -> float:
    if format is None:
        return ROUNDED_BOUND
    return NVFP4_BOUND if format == NVFP4 else BOUNDS[format.element]


def _exact(experts: Experts) -> Experts:
    """With unquantized activations, unless their scales are static.

    Those were calibrated on other tokens than ours, and the values that they clip are no error.
    """
    return (
        replace(experts, act_format=None)
        if experts.input_scale is experts.hidden_scale is None
        else experts
    )


def sample(tokens: int, most: int = CHECKED_TOKENS) -> Array:
    return np.linspace(0, tokens - 1, min(tokens, most)).round().astype(int)


def relative_error(got: Array, want: Array) -> float:
    want = want.astype(np.float64)
    distance = np.linalg.norm(got.astype(np.float64) - want)
    return float(distance and distance / np.linalg.norm(want))


def _check(label: str, got: Array, want: Array, bound: float, against: str) -> None:
    error = relative_error(got, want)
    say(label, f"{error:.4f} against {against}; bound {bound}")
    if not error <= bound:
        raise ValueError(f"run: the {label.lower()}, {error:.4f}, is over the bound of {bound}")


def check_ranks(moe: MoE, y: Array, want: Array) -> None:
    """Compare the output of several ranks with that of one process, which has all of `moe`."""
    _check("Error", y, want, _bound(moe.experts.act_format), f"one process on {len(y)} tokens")
