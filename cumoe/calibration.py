"""What real tokens tell of a layer: which columns matter, and what a format costs its output.

The work is done on the layer's device. Tokens may be on any, and measurements come back in NumPy,
which waits for a GPU.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .base import checks
from .base.dtypes import BF16, FP16, FP32, INT32
from .base.values import device_name, first_array, move, on_gpu, view
from .experts import Experts, matrices
from .formats import Format, has_outer_scale
from .groups import Plan
from .interop.core import dlpack
from .interop.core.dlpack import Array
from .interop.core.scopes import scope
from .layer import MoE, experts_input, routed_experts
from .qarray import QArray
from .reference.rows import ranges
from .router import Router, check_token_ids, check_tokens
from .verbs.activate import activate
from .verbs.dispatch import dispatch
from .verbs.matmul import matmul
from .verbs.moe import moe
from .verbs.plan import plan
from .verbs.quantize import quantize

__all__ = ["Importance", "importance", "output_errors", "quantize_experts"]

BATCH_SLOTS = 2**15
"""Tokens are taken in batches that fill at most so many rows."""


class Importance(NamedTuple):
    """How much an error in each column of an expert's weights counts in the layer's output.

    That is the mean over all tokens of the column's squared input, times the square of the token's
    weight for that expert. An expert that no token chose has zeros.

    Attributes:
        input: float32 `[E, H]`, for gate and up.
        hidden: float32 `[E, I]`, for down.
        shared: The same for the layer's shared expert, if it has one.
    """

    input: Array
    hidden: Array
    shared: "Importance | None" = None


@np.errstate(all="ignore")
def importance(layer: MoE, x: Array, token_ids: Array | None = None) -> Importance:
    """What `quantize` takes as the `importance` of a layer's weights, from inputs `[..., H]`."""
    x, token_ids = _checked_tokens("importance", layer, x, token_ids)
    routed, shared = _zeros(layer.experts), None if layer.shared is None else _zeros(layer.shared)
    with scope(first_array(layer)):
        for batch in _batches(layer, x, token_ids):
            _add_squares(routed, layer.experts, batch.routed, len(x))
            if layer.shared and shared and batch.shared:
                _add_squares(shared, layer.shared, batch.shared, len(x))
    for means in (*routed[:2], *(shared or ())[:2]):
        _finite("importance", means)
    return routed._replace(shared=shared)


def quantize_experts(
    experts: Experts,
    format: Format,
    *,
    importance: Importance | None = None,
    zero_points: bool = False,
) -> Experts:
    """The same experts with weights in `format`, and with searched scales, as `load` makes them."""
    checks.instance("quantize_experts", "experts", experts, Experts)
    checks.instance("quantize_experts", "format", format, Format)
    if any(isinstance(w, QArray) for w in matrices(experts)):
        raise ValueError("quantize_experts: these are quantized already; load the unquantized ones")
    if not isinstance(importance, Importance | None):
        raise TypeError("quantize_experts: importance must be what calibration.importance gives")
    weights = experts.gate, experts.up, experts.down
    gate, up, down = search_weights(*weights, format, importance, zero_points)
    return replace(experts, gate=gate, up=up, down=down)


def search_weights(
    gate: Array | None,
    up: Array,
    down: Array,
    format: Format,
    importance: Importance | None = None,
    zero_points: bool = False,
) -> tuple[QArray | None, QArray, QArray]:
    """`quantize_experts` for bare weights, which need not be in a layout that `Experts` takes."""
    inputs, hidden = (None, None) if importance is None else importance[:2]

    def search(w: Array, columns: Array | None) -> QArray:
        columns = move(columns, device_name(dlpack.device_of(w)))
        return quantize(w, format, search=True, importance=columns, zero_points=zero_points)

    if gate is None:
        return None, search(up, inputs), search(down, hidden)
    gate, up = quantize_gate_up((gate, up), format, lambda w: search(w, inputs))
    return gate, up, search(down, hidden)


def quantize_gate_up(
    pair: Iterable[Array], format: Format, quantizer: Callable[[Array], QArray]
) -> Iterator[QArray]:
    """Gate and then up, `[..., I, H]`, as `quantizer` gives them in `format`.

    They are quantized apart, each when it is asked for, so that no block spans both. But they share
    any outer scale, since other runtimes keep only one for the two.
    """
    if not has_outer_scale(format):
        return map(quantizer, pair)
    gate, up = pair
    with scope(up) as owner:
        views = view((gate, up))
        dtype = None if gate.dtype == up.dtype else FP32  # BF16 and FP16 have no common type.
        joined = dlpack.namespace(views[0]).concatenate(views, -2, dtype=dtype)
        both, rows = quantizer(owner.export(joined)), gate.shape[-2]
    return iter([both[..., :rows, :], both[..., rows:, :]])


@np.errstate(all="ignore")
def output_errors(
    layer: MoE, quantized: Experts, x: Array, token_ids: Array | None = None
) -> Array:
    """What each expert adds to a layer's squared error on `x`, if `quantized` replace its experts.

    The result, float64 `[E]`, is the mean over the tokens of
    `norm(weight * (quantized expert's output - expert's output)) ** 2`. Different experts' errors
    are nearly independent, so its sum is close to the mean squared error of their weighted sum.
    """
    x, token_ids = _checked_tokens("output_errors", layer, x, token_ids)
    checks.instance("output_errors", "quantized", quantized, Experts)
    count, inner, hidden = layer.experts.up.shape
    checks.shape("output_errors", "quantized.up", quantized.up, E=count, I=inner, H=hidden)
    errors, device = np.zeros(count), _device(layer)
    with scope(first_array(layer)):
        for batch in _batches(layer, x, token_ids):
            rows, weights, order = batch.routed
            ids = np.full((len(weights), 1), -1, INT32)  # Each row is a token with one choice.
            for expert, own in ranges(order.groups.to("cpu")):
                ids[own] = expert
            slots = move((ids, weights), device)
            want, got = (moe(rows, each, *slots, dtype=FP32) for each in (layer.experts, quantized))
            squares = move(((got - want) ** 2).sum(1), "cpu")
            errors += np.bincount(ids.ravel() + 1, squares, count + 1)[1:]
    return _finite("output_errors", errors / len(x))


class _Rows(NamedTuple):
    """Experts' inputs, `[R, H]`, on the device; and their tokens' weights, `[R, 1]`, in NumPy."""

    x: Array
    weights: Array
    plan: Plan


class _Batch(NamedTuple):
    routed: _Rows
    shared: _Rows | None


def _batches(layer: MoE, x: Array, token_ids: Array | None) -> Iterator[_Batch]:
    """The rows of each expert, for a batch of checked tokens at a time."""
    device, size = _device(layer), max(BATCH_SLOTS // layer.router.k, 1)
    for first in range(0, len(x), size):
        tokens = move(x[first : first + size], device)
        own = None if token_ids is None else move(token_ids[first : first + size], device)
        ids, weights = layer.route(tokens, own)
        has_steps = layer.input_proj is not None or layer.input_norm is not None
        inputs = experts_input(tokens, layer) if has_steps else tokens
        placement = {"expert_offset": layer.expert_offset, "expert_map": layer.expert_map}
        routed, shared = _rows(inputs, ids, weights, len(layer.experts), **placement), None
        if layer.shared is not None and layer.routed_shared:
            first_shared = routed_experts(layer)
            shared = _rows(tokens, ids, weights, len(layer.shared), expert_offset=first_shared)
        elif layer.shared_gate is not None:
            gate = Router(layer.shared_gate, 1, score="sigmoid", normalize=False)
            shared = _rows(tokens, *gate(tokens), 1)
        elif layer.shared is not None:
            ones = np.ones((len(tokens), 1), FP32)
            shared = _rows(tokens, move(np.zeros_like(ones, INT32), device), ones, 1)
        yield _Batch(routed, shared)


def _rows(x: Array, ids: Array, weights: Array, count: int, **placement: Any) -> _Rows:
    order = plan(ids, count, **placement)
    by_row = move(weights, "cpu").ravel()[move(order.slots, "cpu"), None]
    return _Rows(dispatch(x, order), by_row, order)


def _zeros(experts: Experts) -> Importance:
    count, inner, hidden = experts.up.shape
    return Importance(np.zeros((count, hidden), FP32), np.zeros((count, inner), FP32))


def _add_squares(total: Importance, experts: Experts, rows: _Rows, tokens: int) -> None:
    """Add a batch's part of the means over so many tokens."""
    x, weights, groups = rows.x, rows.weights, rows.plan.groups
    if experts.weight_on_input:
        weighted = (move(x, "cpu") * weights).astype(x.dtype)
        x, weights = move(weighted, _device(experts)), np.ones_like(weights)
    gate, up = (
        None if w is None else matmul(x, w, groups, bias=bias, dtype=FP32)
        for w, bias in ((experts.gate, experts.gate_bias), (experts.up, experts.up_bias))
    )
    hidden = activate(gate, up, experts.activation, groups=groups)
    for means, values in zip(total[:2], move((x, hidden), "cpu"), strict=True):
        for expert, own in ranges(groups.to("cpu")):
            means[expert] += np.square(values[own] * weights[own]).sum(0) / tokens


def _checked_tokens(
    call: str, layer: MoE, x: Array, token_ids: Array | None
) -> tuple[Array, Array | None]:
    """In NumPy, as `[T, H]` and `[T]`. A GPU takes no float32, so for one that becomes BF16."""
    checks.instance(call, "layer", layer, MoE)
    x, token_ids = move(x, "cpu"), move(token_ids, "cpu")
    check_tokens(call, x, layer.router)
    check_token_ids(call, token_ids, x, layer.router)
    if not x.size:
        raise ValueError(f"{call}: x must hold at least one token")
    if on_gpu(layer) and x.dtype not in (BF16, FP16):
        x = x.astype(BF16)
    return x.reshape(-1, x.shape[-1]), None if token_ids is None else token_ids.ravel()


def _finite(call: str, result: Array) -> Array:
    if not np.isfinite(result).all():
        raise ValueError(f"{call}: the tokens or the weights hold a NaN or an infinity")
    return result


def _device(value: MoE | Experts) -> str:
    return device_name(dlpack.device_of(first_array(value)))
