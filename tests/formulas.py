"""What each verb should give, in float64 and in plain loops. No arithmetic here is cumoe's."""

import math

import ml_dtypes
import numpy as np

from cumoe import QArray

E4M3 = ml_dtypes.float8_e4m3fn


def blocks(shape, format):
    """The index of each block's scale, with that of its elements."""
    rows, columns = (side or n for side, n in zip(format.block, shape[-2:], strict=True))
    for i, top in enumerate(range(0, shape[-2], rows)):
        for j, left in enumerate(range(0, shape[-1], columns)):
            yield (
                np.s_[..., i : i + 1, j : j + 1],
                np.s_[..., top : top + rows, left : left + columns],
            )


def values(x):
    """The values of an array or a `QArray`."""
    if not isinstance(x, QArray):
        return np.asarray(x).astype(np.float64)
    result = x.data.view(E4M3).astype(np.float64)
    for scale, block in blocks(x.shape, x.format):
        result[block] *= x.scale[scale].astype(np.float64)
    return result


def dynamic_scale(block):
    return np.maximum(np.abs(block).max((-2, -1), keepdims=True), 1e-10) / 448


def round_trip(x, format):
    """`x` after quantizing and dequantizing."""
    if format is None:
        return x
    result = np.empty_like(x)
    for _, block in blocks(x.shape, format):
        scale = dynamic_scale(x[block])
        result[block] = (x[block] / scale).astype(E4M3).astype(np.float64) * scale
    return result


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def activate(gate, up, activation, expert=None):
    alpha, beta, limit = (
        p if isinstance(p, float) else float(p[expert])
        for p in (activation.alpha, activation.beta, activation.limit)
    )
    f = {
        "swiglu": lambda x: np.minimum(x, limit) * sigmoid(alpha * np.minimum(x, limit)),
        "swiglu_step": lambda x: np.minimum(x * sigmoid(x), limit),
        "geglu": lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / 2**0.5)) / 2,
        "relu2": lambda x: np.where(x > 0, x * x, 0),
        "identity": lambda x: x,
    }[activation.kind]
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
):
    """Ids, weights, and whether each token's choice is clear of float32's rounding."""
    ids, weights, clear = [], [], []
    for row in values(logits):
        scores = sigmoid(row) if score == "sigmoid" else np.exp(row) / np.exp(row).sum()
        choice = scores if bias is None else scores + values(bias)
        groups = np.split(np.arange(len(row)), n_groups)
        best = 2 if group_score == "top2" else 1
        merits = [sum(sorted(choice[group])[-best:]) for group in groups]
        kept = sorted(range(n_groups), key=lambda g: -merits[g])[:top_groups]
        ranked = sorted((e for g in kept for e in groups[g]), key=lambda e: (-choice[e], e))
        chosen = scores[ranked[:k]]
        ids.append(ranked[:k])
        weights.append(scale * chosen / (chosen.sum() if normalize else 1))
        clear.append(_apart(sorted(merits)[::-1][: top_groups + 1], choice[ranked[: k + 1]]))
    return np.array(ids), np.array(weights), np.array(clear)


def _apart(*rankings):
    """Whether all neighbours are exactly tied, or further apart than float32 could confuse."""
    gaps = np.concatenate([np.abs(np.diff(r) / np.abs(r).max()) for r in rankings])
    return ((gaps == 0) | (gaps > 2e-6)).all()


def moe(x, experts, ids, weights):
    """The layer, for ids that are local already."""
    format = experts.act_format
    tokens = values(x) if isinstance(x, QArray) else round_trip(values(x), format)
    total = np.zeros(x.shape)

    def linear(rows, w, bias, e):
        return rows @ values(w[e]).T + (0 if bias is None else values(bias[e]))

    for e in range(len(experts)):
        token, slot = np.nonzero(ids == e)
        if len(token) == 0:
            continue
        weight = values(weights)[token, slot, None]
        before, after = (weight, 1) if experts.weight_on_input else (1, weight)
        rows = before * tokens[token]
        gate = None if experts.gate is None else linear(rows, experts.gate, experts.gate_bias, e)
        up = linear(rows, experts.up, experts.up_bias, e)
        hidden = round_trip(activate(gate, up, experts.activation, e), format)
        np.add.at(total, token, after * linear(hidden, experts.down, experts.down_bias, e))
    return total
