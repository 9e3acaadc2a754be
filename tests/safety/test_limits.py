"""Sizes at the stated limits work, and those past them are refused before any work."""

import numpy as np
import pytest
from paths import LOOPS, check, problem
from support import put

import cumoe
from cumoe import FP8_ROW, SWIGLU
from cumoe.base.dtypes import BF16, FP32, INT32, UINT8

EXPERTS, ROWS, WIDTH = 4096, 2**31 - 2**20, 2**24


def huge(*shape, dtype=BF16):
    """An array that takes no memory. Any work on it would not end in time."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def experts(count=1, inner=16, hidden=16):
    return cumoe.Experts(None, huge(count, inner, hidden), huge(count, hidden, inner))


def moe(local, tokens=1, k=1):
    x = huge(tokens, local.up.shape[2])
    return cumoe.moe(x, local, huge(tokens, k, dtype=INT32), huge(tokens, k))


def plan(rows):
    one = huge(1, dtype=INT32)
    return cumoe.Plan(cumoe.Groups(one, one), one[None], huge(rows, dtype=INT32), one)


PAST_A_LIMIT = {
    "Experts: the number of experts is 4097": lambda: experts(EXPERTS + 1),
    "route: the number of experts is 4097": lambda: cumoe.route(huge(1, EXPERTS + 1), 1),
    "Router: the number of experts is 4097": lambda: cumoe.Router(huge(EXPERTS + 1, 16), 1),
    "plan: num_experts is 4097": lambda: cumoe.plan(huge(1, 1, dtype=INT32), EXPERTS + 1),
    "route: k is 9, but must be from 1 to 8": lambda: cumoe.route(huge(1, 8), 9),
    "route: this takes 2147483648 rows": lambda: cumoe.route(huge(2**28, 8), 8),
    "plan: this takes 2147483648 rows": lambda: cumoe.plan(huge(2**28, 8, dtype=INT32), 8),
    "moe: this takes 2147483648 rows": lambda: moe(experts(), 2**28, 8),
    "workspace_size: this takes 2147483648 rows": lambda: cumoe.workspace_size(experts(), 2**28, 8),
    "Router: this takes 2147483648 rows": lambda: cumoe.Router(huge(8, 16), 8)(huge(2**28, 16)),
    "MoE: this takes 2147483648 rows": (
        lambda: cumoe.MoE(cumoe.Router(huge(8, 16), 8), experts())(huge(2, 2**27, 16))
    ),
    "quantize: x is [2, 1073741824, 16]": lambda: cumoe.quantize(huge(2, 2**30, 16), FP8_ROW),
    "dequantize: q is [1, 2146435073]": lambda: cumoe.dequantize(
        cumoe.QArray(huge(1, ROWS + 1, dtype=UINT8), huge(1, 1, dtype=FP32), FP8_ROW)
    ),
    "activate: up is [2146435073, 16]": lambda: cumoe.activate(None, huge(ROWS + 1, 16), SWIGLU),
    "dispatch: the result is [1, 2146435073]": lambda: cumoe.dispatch(huge(1, ROWS + 1), plan(1)),
    "combine: y is [2146435073, 16]": (
        lambda: cumoe.combine(huge(ROWS + 1, 16), plan(ROWS + 1), huge(1, 1))
    ),
    "matmul: a is [2146435073, 16]": lambda: cumoe.matmul(huge(ROWS + 1, 16), huge(1, 16)),
    "matmul: w is [16777217, 16]": lambda: cumoe.matmul(huge(1, 16), huge(WIDTH + 1, 16)),
    "moe: experts.up is [1, 16777217, 16]": lambda: moe(experts(inner=WIDTH + 1)),
    "MoE: experts.up is [1, 16777217, 16]": (
        lambda: cumoe.MoE(cumoe.Router(huge(1, 16), 1), experts(inner=WIDTH + 1))
    ),
    "MoE: shared.up is [1, 16777217, 16]": (
        lambda: cumoe.MoE(cumoe.Router(huge(1, 16), 1), experts(), shared=experts(inner=WIDTH + 1))
    ),
    "Router: H is 16777217": lambda: cumoe.Router(huge(1, WIDTH + 1), 1),
}


@pytest.mark.parametrize("phrase", PAST_A_LIMIT)
def test_a_size_past_a_limit_is_refused(phrase):
    with pytest.raises(ValueError) as caught:
        PAST_A_LIMIT[phrase]()
    assert str(caught.value).startswith(phrase)


@pytest.mark.parametrize("tokens", [1, 40])
def test_4096_experts_and_a_k_of_128(tokens, device, rng):
    x, local, _, _ = problem(rng, LOOPS["shared"], tokens, count=EXPERTS, inner=32, hidden=32)
    logits = rng.standard_normal((tokens, EXPERTS), FP32)
    logits[:, -1] = 6
    ids, weights = cumoe.route(put(logits, device), 128)
    assert ids.tolist() == np.argsort(-logits, stable=True)[:, :128].tolist()
    check(device, x, local, ids, weights)
