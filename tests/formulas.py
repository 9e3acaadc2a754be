"""What each verb should give, in float64 and in plain loops. No arithmetic here is cumoe's."""

import math
from functools import cache

import numpy as np

from cumoe import QArray


def _floats(exponent_bits, mantissa_bits, finite):
    """The value of each code of a small float type that has `finite` magnitudes; NaN for others."""
    exponent, mantissa = np.divmod(
        np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits
    )
    bias = 2 ** (exponent_bits - 1) - 1
    sizes = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (exponent.clip(1) - bias)
    sizes[finite:] = np.nan
    return np.concatenate([sizes, -sizes])


CODES = {
    "e4m3": _floats(4, 3, 127),
    "e5m2": _floats(5, 2, 124),
    "e2m1": _floats(2, 1, 8),
    "int8": np.r_[0.0:128, -128.0:0],
    "int4": np.arange(16.0) - 8,
    "e8m0": np.append(2.0 ** np.arange(-127, 128), np.nan),
}
"""The value of every code. That of INT4 is for the default zero point."""
CODES["e5m2"][[124, 252]] = np.inf, -np.inf


@cache
def _finite(element):
    """The finite values of an element type in ascending order, and their codes."""
    codes = np.flatnonzero(np.isfinite(CODES[element]))
    finite, first = np.unique(CODES[element][codes], return_index=True)
    return finite, codes[first]


def largest(element):
    return _finite(element)[0][-1]


def nearest(x, element):
    """The values of an element type that are nearest to `x`. A tie goes to the even code."""
    finite, codes = _finite(element)
    above = np.searchsorted(finite, x).clip(1, len(finite) - 1)
    middle = (finite[above - 1] + finite[above]) / 2
    return finite[above - ((x < middle) | ((x == middle) & (codes[above] % 2 == 1)))]


def blocks(shape, format):
    """The index of each block's scale, with that of its elements."""
    rows, columns = (side or n for side, n in zip(format.block, shape[-2:], strict=True))
    for i, top in enumerate(range(0, shape[-2], rows)):
        for j, left in enumerate(range(0, shape[-1], columns)):
            yield (
                np.s_[..., i : i + 1, j : j + 1],
                np.s_[..., top : top + rows, left : left + columns],
            )


def _each_element(by_block, format, shape, group_index=None):
    rows, columns = (side or max(n, 1) for side, n in zip(format.block, shape[-2:], strict=True))
    by_row = by_block[..., np.arange(shape[-2]) // rows, :]
    if group_index is None:
        return by_row.take(np.arange(shape[-1]) // columns, -1)
    return np.take_along_axis(by_row, np.broadcast_to(group_index[..., None, :], shape), -1)


def values(x):
    """The values of an array or a `QArray`."""
    if not isinstance(x, QArray):
        return np.asarray(x).astype(np.float64)
    format, codes = x.format, x.data
    if format.element in ("int4", "e2m1"):
        codes = np.stack([codes % 16, codes // 16], -1).reshape(x.shape)
    result = CODES[format.element][codes]
    if x.zero is not None:
        zero = values(x.zero) - (8 if format.element == "int4" else 0)
        result -= _each_element(zero, format, x.shape, x.group_index)
    scale = values(x.scale) if format.scale == "float32" else CODES[format.scale][x.scale]
    result *= _each_element(scale, format, x.shape, x.group_index)
    if x.outer_scale is not None:
        result *= values(x.outer_scale)
    if x.order is not None:
        np.put_along_axis(result, x.order[..., None, :], result.copy(), -1)
    return result


def dynamic_scale(block, element="e4m3"):
    return np.maximum(np.abs(block).max((-2, -1), keepdims=True), 1e-10) / largest(element)


def round_trip(x, format, static=None):
    """`x` after quantizing and dequantizing. `static` is the scale, or that of E4M3 scales."""
    if format is None or not x.size:
        return x
    scale = np.abs(x)
    for axis, side in zip((-2, -1), format.block, strict=True):
        scale = np.maximum.reduceat(scale, range(0, x.shape[axis], side or x.shape[axis]), axis)
    scale = np.maximum(scale, 1e-10) / largest(format.element)
    if format.scale == "e4m3":
        outer = dynamic_scale(scale) if static is None else values(static).item()
        scale = np.maximum(nearest(scale / outer, "e4m3"), 2.0**-9) * outer
    elif static is not None:
        scale[...] = values(static).item()
    if format.scale == "e8m0":
        scale = 2 ** np.ceil(np.log2(scale))
    scale = _each_element(scale, format, x.shape)
    return nearest(x / scale, format.element) * scale


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def soft_cap(x, cap):
    return x if cap in (None, math.inf) else cap * np.tanh(x / cap)


def normalize(x, norm, expert=None):
    """By an `RMSNorm`, or by none."""
    if norm is None:
        return x
    weight = 1 if norm.weight is None else values(norm.weight) + norm.offset
    weight = weight[expert] if np.ndim(weight) == 2 else weight
    x, after = (x * weight, 1) if norm.weight_first else (x, weight)
    return x / (np.sum(x * x, -1, keepdims=True) / x.shape[-1] + norm.eps) ** 0.5 * after


def activate(gate, up, activation, expert=None):
    alpha, beta, limit, gate_limit = (
        p if isinstance(p, float) else float(p[expert])
        for p in (activation.alpha, activation.beta, activation.limit, activation.gate_limit)
    )
    f = {
        "swiglu": lambda x: np.minimum(x, limit) * sigmoid(alpha * np.minimum(x, limit)),
        "swiglu_step": lambda x: np.minimum(x * sigmoid(x), limit),
        "geglu": lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / 2**0.5)) / 2,
        "swiglu_softcap": lambda x: soft_cap(x, gate_limit) * sigmoid(x),
        "geglu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        "relu2": lambda x: np.where(x > 0, x * x, 0),
        "identity": lambda x: x,
    }[activation.kind]
    if gate is not None and activation.kind == "swiglu_softcap":
        return f(gate) * soft_cap(up, limit)
    return f(up) if gate is None else f(gate) * (np.clip(up, -limit, limit) + beta)


def route(
    logits,
    k,
    score="softmax",
    bias=None,
    n_groups=1,
    top_groups=1,
    group_score="top2",
    normalize=True,
    scale=1.0,
    *,
    expert_scale=None,
    choose_by="scores",
    dropped_score=None,
    logit_scale=1.0,
    softcap=None,
    jitter=0.0,
    ids=None,
):
    """Ids, weights, and whether each token's choice is clear of float32's rounding."""
    given, ids, weights, clear = ids, [], [], []
    for token, row in enumerate(soft_cap(values(logits) * logit_scale, softcap)):
        scores = _SCORES[score](row)
        choice = (row if choose_by == "logits" else scores) + (0 if bias is None else values(bias))
        groups = np.split(np.arange(len(row)), n_groups)
        best = 2 if group_score == "top2" else 1
        merits = [sum(sorted(choice[group])[-best:]) for group in groups]
        kept = sorted(range(n_groups), key=lambda g: -merits[g])[:top_groups]
        allowed = [e for g in kept for e in groups[g]]
        if dropped_score is not None:
            choice[np.setdiff1d(range(len(row)), allowed)] = dropped_score
            allowed = range(len(row))
        ranked = sorted(allowed, key=lambda e: (-choice[e], e))
        own = ranked[:k] if given is None else given[token]
        chosen = scores[own]
        if score == "sparsemixer":
            chosen = np.array([_sparsemixer(row[ranked[slot:]], jitter) for slot in range(k)])
        by_expert = 1 if expert_scale is None else values(expert_scale)[own]
        ids.append(own)
        weights.append(scale * by_expert * chosen / (chosen.sum() if normalize else 1))
        clear.append(_apart(sorted(merits)[::-1][: top_groups + 1], choice[ranked[: k + 1]]))
    return np.array(ids), np.array(weights), np.array(clear)


_SCORES = {
    "softmax": lambda z: np.exp(z) / np.exp(z).sum(),
    "sigmoid": sigmoid,
    "sqrtsoftplus": lambda z: np.log1p(np.exp(z)) ** 0.5,
    "sparsemixer": lambda z: z,
}


def _sparsemixer(left, jitter):
    """The weight of the first and best of these logits."""
    close = [z for z in left if left[0] - z <= 2 * jitter * max(abs(z), left[0])]
    return _SCORES["softmax"](np.array(close))[0]


def _apart(*rankings):
    """Whether all neighbours are exactly tied, or further apart than float32 could confuse."""
    finite = [np.array(r)[np.isfinite(r)] for r in rankings]
    gaps = np.concatenate([np.abs(np.diff(r)) / np.abs(r).max(initial=1e-300) for r in finite])
    return ((gaps == 0) | (gaps > 2e-6)).all()


def moe(x, experts, ids, weights):
    """The layer, for ids that are local already."""
    format = experts.act_format
    tokens, is_local = values(x), (ids >= 0) & (ids < len(experts))
    if not isinstance(x, QArray):
        taken = np.where(is_local.any(1, keepdims=True), tokens, 0)
        tokens = round_trip(taken, format, experts.input_scale)
    token, slot = np.nonzero(is_local)
    owners, weight = ids[token, slot].astype(int), values(weights)[token, slot, None]
    before, after = (weight, 1) if experts.weight_on_input else (1, weight)
    rows = before * tokens[token]

    def linear(rows, w, bias, e):
        return rows @ values(w[e]).T + (0 if bias is None else values(bias[e]))

    hidden, y = np.zeros((len(rows), experts.up.shape[1])), np.zeros(rows.shape)
    for e in np.unique(owners):
        own = rows[owners == e]
        gate = None if experts.gate is None else linear(own, experts.gate, experts.gate_bias, e)
        up = linear(own, experts.up, experts.up_bias, e)
        hidden[owners == e] = activate(gate, up, experts.activation, e)
    hidden = round_trip(hidden, format, experts.hidden_scale)
    for e in np.unique(owners):
        own = linear(hidden[owners == e], experts.down, experts.down_bias, e)
        y[owners == e] = normalize(own, experts.output_norm, e)
    total = np.zeros(x.shape)
    np.add.at(total, token, after * y)
    return total


def project(x, projection):
    """By a `Projection`, or by none."""
    if projection is None:
        return x
    x = round_trip(x, projection.act_format, projection.input_scale)
    return x @ values(projection.weight).T + (
        0 if projection.bias is None else values(projection.bias)
    )


def layer(x, layer, ids, weights):
    """A `MoE`, given its routing."""
    x, weights = values(x), values(weights)
    first_identity = len(layer.router) - layer.identity_experts
    if layer.expert_map is None:
        local = ids - layer.expert_offset
    else:
        local = np.append(layer.expert_map, [-1] * layer.identity_experts)[ids]
    inputs = normalize(project(x, layer.input_proj), layer.input_norm)
    y = moe(inputs, layer.experts, local, weights)
    y += (weights * (ids >= first_identity)).sum(1, keepdims=True) * inputs
    y = project(normalize(y, layer.sum_norm), layer.output_proj)
    if layer.routed_shared:
        y += moe(x, layer.shared, ids - (len(layer.router) - len(layer.shared)), weights)
    elif layer.shared is not None:
        weight = np.ones((len(x), 1))
        if layer.shared_gate is not None:
            weight = sigmoid(x @ values(layer.shared_gate).T)
        y += moe(x, layer.shared, np.zeros((len(x), 1)), weight)
    return normalize(y, layer.output_norm)
