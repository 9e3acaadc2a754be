"""`reorder`, which only the GPU needs, against NumPy's indexing."""

import cases
import numpy as np
import pytest
from support import assert_same_bits, dirty, get, is_dirty, put, strided

pytest.importorskip("cupy")

from cumoe.base.dtypes import BF16, FP16, INT32
from cumoe.gpu.rowwise import reorder as reordering
from cumoe.verbs.boundary import prepared

reorder = prepared(reordering.reorder)


def orders(rng, experts, columns):
    return np.argsort(rng.random((experts, columns))).astype(INT32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("counts", "columns"),
    [
        ([2, 0, 1], 8),
        ([2, 0, 1], 101),
        ([2, 0, 1], 14336),
        ([70, 3, 80], 5128),
        ([1, 0, 1], 32768),
        ([1, 0, 1], 32776),
        ([30, 0, 40], 40001),
    ],
    ids=str,
)
def test_each_live_row_takes_its_token_in_its_experts_order(counts, columns, rng):
    groups, live = cases.groups(counts, gap=1)
    a, order = cases.matrix(rng, (11, columns)), orders(rng, 3, columns)
    slots = np.where(live, rng.integers(0, 33, len(live)), -1).astype(INT32)
    buffer = dirty((len(live), columns + 8), BF16, "cuda")
    arguments = put((a, order, groups), "cuda")
    reorder(*arguments, slots=put(slots, "cuda"), k=3, out=buffer[:, :columns])
    want = np.take_along_axis(a[slots[live] // 3], order.repeat(counts, 0), 1)
    assert_same_bits(get(buffer)[live, :columns], want)
    assert is_dirty(get(buffer)[~live])
    assert is_dirty(get(buffer)[:, columns:])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [put, strided])
@pytest.mark.parametrize("experts", [None, 1, 3])
def test_without_groups_the_rows_are_equal_runs(experts, layout, rng):
    a, order = cases.matrix(rng, (12, 1168), FP16), orders(rng, experts or 1, 1168)
    out = dirty(a.shape, FP16, "cuda")
    assert reorder(layout(a, "cuda"), put(order if experts else order[0], "cuda"), out=out) is out
    assert_same_bits(out, np.take_along_axis(a, order.repeat(12 // len(order), 0), 1))
