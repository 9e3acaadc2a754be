"""A layer's second GEMM waits for counts of finished tiles only if its first keeps them."""

import cases
import formulas
import pytest
from cases import FORMAT_ROWS
from paths import assert_layer, experts_of
from support import get, put

import cumoe
from cumoe.base.dtypes import BF16, FP32, INT32
from cumoe.base.values import Value, unchecked
from cumoe.interop.core.dlpack import is_array
from cumoe.qarray import packed

HIDDEN, TOKENS = 2048, 64
SORTED, PLAIN = "int4g64_zero_order_x_bf16", "int4g128_x_bf16"


def ungated(rng, up, down):
    """With no gate, act-order does not add a third GEMM."""
    first, second = (experts_of(rng, FORMAT_ROWS[name], 4, 128, HIDDEN) for name in (up, down))
    return cumoe.Experts(None, first.up, second.down, activation=cumoe.Activation("relu2"))


@pytest.mark.parametrize("down", [PLAIN, SORTED])
@pytest.mark.parametrize("up", [PLAIN, SORTED])
def test_act_order_rules_out_a_handoff(up, down, rng, imaginary_gpu):
    from cumoe.gpu.gemm.schedule import Dependency
    from cumoe.gpu.moe import moe
    from cumoe.runtime.builder import building, empty

    def placed(x):
        x = packed(x) if isinstance(x, cumoe.QArray) else x
        if isinstance(x, Value):
            return unchecked(type(x), {name: placed(part) for name, part in x._fields.items()})
        return empty(x.shape, x.dtype) if is_array(x) else x

    with building() as builder:
        x, out = (empty((TOKENS, HIDDEN), BF16) for _ in range(2))
        routing = empty((TOKENS, 2), INT32), empty((TOKENS, 2), FP32)
        moe(x, placed(ungated(rng, up, down)), *routing, out, batch_invariant=False)
    second = builder.launches[-2].arguments[1]
    assert (second.schedule.dependency == Dependency.ON_ROWS) == (up == down == PLAIN)


def test_act_order_in_up_alone(rng, device):
    experts, x = ungated(rng, SORTED, PLAIN), cases.matrix(rng, (TOKENS, HIDDEN))
    arguments = x, experts, *cases.routing(rng, TOKENS, 4, 2)
    got = cumoe.moe(*put(arguments, device))
    assert_layer(get(got), formulas.moe(*arguments), None)
