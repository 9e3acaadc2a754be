"""Weights are converted once, kept only as long as their tensors, and refreshed on request."""

import gc
import weakref
from functools import partial

import cases
import formulas
import numpy as np
import pytest
from exchange import assert_layer, fetch, marlin
from routed import expected, layer
from support import ROUNDOFF, assert_rows_close, assert_same_bits

from cumoe import layouts
from cumoe.base.dtypes import BF16, FP16, UINT8
from cumoe.interop import flashinfer, sgl_kernel
from cumoe.interop.dropin import cache


def product(a, qweight, scales, zeros=None):
    kind, sizes = "uint4b8" if zeros is None else "uint4", (len(a), 64, 128)
    return sgl_kernel.gptq_marlin_gemm(
        a, None, qweight, scales, None, zeros, None, None, None, kind, *sizes
    )


def assert_product(got, a, w):
    assert_rows_close(fetch(got), formulas.values(a) @ w.T, 3 * ROUNDOFF[FP16])


def test_each_matrix_is_converted_once_whatever_views_it(to, rng, monkeypatch):
    calls, convert = [], layouts.from_marlin
    monkeypatch.setattr(layouts, "from_marlin", lambda *x, **y: calls.append(1) or convert(*x, **y))
    (parts, w), a = marlin(rng, 64, 128), cases.matrix(rng, (13, 128), FP16)
    qweight, scales = to(parts[:2])
    for e in (0, 1, 0, 1):
        assert_product(product(to(a), qweight[e], scales[e]), a, w[e])
        gc.collect()
    assert len(calls) == 2


@pytest.mark.parametrize("mode", ["bf16", "fp4"])
def test_a_conversion_ends_with_its_tensors_and_keeps_none_alive(mode, to, rng):
    gc.collect()
    case, before = layer(rng, mode), len(cache._conversions)
    tensors, scales = to((case.tensors, case.scales))
    flashinfer.cutlass_fused_moe(*to((case.x, case.ids, case.weights)), *tensors, BF16, scales)
    assert len(cache._conversions) == before + 1
    memory = weakref.ref(cache._owner(tensors[0]))
    del tensors
    assert memory() is None and len(cache._conversions) == before


def test_new_weights_are_not_taken_for_freed_ones(to, rng):
    a = cases.matrix(rng, (13, 128), FP16)
    for _ in range(4):  # Allocators hand out the same addresses again.
        parts, w = marlin(rng, 64, 128)
        assert_product(product(*to((a, parts[0][0], parts[1][0]))), a, w[0])


def test_refresh_takes_up_weights_that_need_other_parts(to, rng):
    (parts, w), a = marlin(rng, 64, 128, zeros=True), cases.matrix(rng, (13, 128), FP16)
    symmetric = np.full_like(parts[2][0].view(UINT8), 0x88).view(parts[2].dtype)
    given = to((a, parts[0][0], parts[1][0], symmetric))
    before = fetch(product(*given))
    given[3][...] = to(parts[2][0])
    assert_same_bits(fetch(product(*given)), before)
    sgl_kernel.refresh(given[3])
    assert_product(product(*given), a, w[0])
    given[1][...], given[2][...], given[3][...] = to((parts[0][1], parts[1][1], parts[2][1]))
    sgl_kernel.refresh(given[1][3:5])
    assert_product(product(*given), a, w[1])


@pytest.mark.parametrize("mode", ["bf16", "fp4"])
def test_refresh_takes_up_a_whole_layer(mode, to, device, rng):
    old, new = layer(rng, mode), layer(rng, mode, 5.1, 3.3) if mode == "fp4" else layer(rng, mode)
    tokens, tensors, scales = to(((new.x, new.ids, new.weights), old.tensors, old.scales))
    flashinfer.cutlass_fused_moe(*tokens, *tensors, BF16, scales)
    for target, source in zip(tensors + scales, to(new.tensors + new.scales), strict=True):
        target[...] = source
    flashinfer.refresh(*tensors)
    [got] = flashinfer.cutlass_fused_moe(*tokens, *tensors, BF16, scales)
    assert_layer(got, expected(new), device, new.element)


@pytest.mark.parametrize("device", ["cpu"])
def test_errors_name_the_public_call_and_its_argument(torch, to_torch, rng):
    case, nowhere = layer(rng, "bf16"), torch.empty(1, device="meta")
    x, ids, weights, *tensors = to_torch((case.x, case.ids, case.weights, *case.tensors))
    fused_moe = partial(flashinfer.cutlass_fused_moe, output_dtype=BF16, quant_scales=[])
    for message, call in {
        "fc2 cannot be read": lambda: fused_moe(x, ids, weights, tensors[0], nowhere),
        "token_final_scales cannot be read": lambda: fused_moe(x, ids, nowhere, *tensors),
        "out overlaps input": lambda: fused_moe(x, ids, weights, *tensors, output=x),
        "use_w4_group_scaling": lambda: fused_moe(
            x, ids, weights, *tensors, use_w4_group_scaling=[]
        ),
    }.items():
        with pytest.raises((TypeError, ValueError), match=f"^cutlass_fused_moe: {message}"):
            call()
    with pytest.raises(TypeError, match=r"^gptq_shuffle: q_perm cannot be read"):
        sgl_kernel.gptq_shuffle(ids, nowhere, 4)
