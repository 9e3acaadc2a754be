"""Weights are converted once, follow every change that can be seen, and go with their tensors."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace

import cases
import formulas
import numpy as np
import pytest
from exchange import assert_layer, fetch, marlin
from routed import FLAGS, INNER, E, H, expected, layer
from support import ROUNDOFF, assert_rows_close, assert_same_bits

import cumoe
from cumoe import layouts
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32, INT8, INT32, UINT8
from cumoe.base.values import arrays
from cumoe.interop import flashinfer, sgl_kernel, sglang
from cumoe.interop.core import dlpack
from cumoe.interop.dropin import cache

on_cpu = pytest.mark.parametrize("device", ["cpu"])


@pytest.fixture
def stream(device, monkeypatch):
    """Has the CPU keep its conversions as a GPU does, by giving it a stream."""
    stream = SimpleNamespace(is_capturing=lambda: False)
    if device == "cpu":
        monkeypatch.setattr(cache, "on_gpu", lambda x: True)
        monkeypatch.setattr(cache, "is_capturing", lambda: stream.is_capturing())
        monkeypatch.setattr(cache, "_synchronize", lambda: None)
    monkeypatch.setattr(cache, "_conversions", {})
    return stream


@pytest.fixture
def conversions(monkeypatch):
    """Grows by one whenever a matrix of Marlin's is converted."""
    calls, convert = [], layouts.from_marlin
    monkeypatch.setattr(layouts, "from_marlin", lambda *x, **y: calls.append(1) or convert(*x, **y))
    return calls


def product(a, qweight, scales, zeros=None):
    kind, sizes = "uint4b8" if zeros is None else "uint4", (len(a), 64, 128)
    return sgl_kernel.gptq_marlin_gemm(
        a, None, qweight, scales, None, zeros, None, None, None, kind, *sizes
    )


def assert_product(got, a, w):
    assert_rows_close(fetch(got), formulas.values(a) @ w.T, 3 * ROUNDOFF[FP16])


def write_unseen(targets, sources):
    """As `p.data.copy_` does, or a kernel of another library."""
    for target, source in zip(arrays(targets), arrays(sources), strict=True):
        target, source = (dlpack.view(x).view(f"u{x.itemsize}") for x in (target, source))
        target[...] = source


def converting_calls(rng, to):
    """Each stand-in that converts, as a function of its weights, and random weights for it."""

    def words(*shape):
        return rng.integers(-(2**31), 2**31, shape, INT32)

    def small(*shape):
        return rng.uniform(0.001, 0.01, shape).astype(FP16)

    fixed = np.random.default_rng(0)
    a, codes = to((cases.matrix(fixed, (5, 128), FP16), fixed.integers(0, 99, (5, 128), INT8)))
    fp4, fp4_scale = to((fixed.integers(0, 256, (5, 64), UINT8), np.full((128, 8), 56, UINT8)))
    ids, gains = to(cases.routing(fixed, 5, 2, 2))

    def fused(mode):
        tokens, case = layer(fixed, mode), layer(rng, mode)
        given = to((tokens.x, tokens.ids, tokens.weights))
        return (
            lambda w1, w2, *scales: flashinfer.cutlass_fused_moe(
                *given, w1, w2, BF16, scales, **FLAGS.get(mode, {})
            )[0]
        ), (*case.tensors, *case.scales)

    return {
        "gptq": lambda: (
            lambda *w: sgl_kernel.gptq_gemm(a, *w, None, False, 4),
            (words(16, 64), words(2, 8), small(2, 64)),
        ),
        "marlin": lambda: (partial(product, a), (words(8, 128), small(2, 64), words(2, 8))),
        "nvfp4": lambda: (
            lambda b, scale: sgl_kernel.cutlass_scaled_fp4_mm(fp4, b, fp4_scale, scale, 1.0, BF16),
            (words(64, 16).view(UINT8), rng.integers(40, 70, (128, 8), UINT8)),
        ),
        "qserve channels": lambda: (
            lambda w: sgl_kernel.qserve_w4a8_per_chn_gemm(codes, w, 0.01, 0.01, 0.0, 0.0),
            (words(64, 16).view(INT8),),
        ),
        "qserve groups": lambda: (
            lambda *w: sgl_kernel.qserve_w4a8_per_group_gemm(codes, *w, 0.01, 0.01),
            (words(64, 16).view(INT8), np.zeros((2, 64), INT8), rng.integers(1, 8, (2, 64), INT8)),
        ),
        "marlin layer": lambda: (
            lambda *w: sglang.fused_marlin_moe(a, *w, None, gains, ids, num_bits=4),
            (words(2, 8, 512), words(2, 8, 256), small(2, 1, 256), small(2, 1, 128)),
        ),
        "nvfp4 layer": partial(fused, "fp4"),
        "mxfp4 layer": partial(fused, "mxfp4"),
    }


CONVERTING = ["gptq", "marlin", "nvfp4", "qserve channels", "qserve groups"]
CONVERTING += ["marlin layer", "nvfp4 layer", "mxfp4 layer"]


@pytest.mark.parametrize("name", CONVERTING)
def test_a_copy_into_any_one_tensor_is_followed(name, stream, to_torch, rng):
    (call, old), (_, new) = (converting_calls(rng, to_torch)[name]() for _ in range(2))
    weights = to_torch(old)
    before = fetch(call(*weights))
    for target, source in zip(weights, to_torch(new), strict=True):
        target.copy_(source)
        got = fetch(call(*weights))
        assert_same_bits(got, fetch(call(*(x.clone() for x in weights))))
    assert (got != before).any()


@on_cpu
@pytest.mark.parametrize("name", CONVERTING)
def test_the_cpu_follows_even_an_unseen_write(name, to, rng):
    (call, old), (_, new) = (converting_calls(rng, to)[name]() for _ in range(2))
    weights = to(old)
    call(*weights)
    write_unseen(weights, to(new))
    assert_same_bits(fetch(call(*weights)), fetch(call(*to(new))))


def test_cumoes_own_writes_are_followed(stream, to, rng):
    call, (codes, scale) = converting_calls(rng, to)["nvfp4"]()
    given, values = to((codes, scale)), cases.matrix(rng, (64, 128))
    call(*given)
    out = cumoe.QArray(given[0], to(np.zeros((64, 4), UINT8)), cumoe.MXFP4)
    cumoe.quantize(to(values), cumoe.MXFP4, out=out)
    assert_same_bits(fetch(call(*given)), fetch(call(*to((fetch(given[0]).copy(), scale)))))
    assert (fetch(given[0]) != codes).any()

    call, weights = converting_calls(rng, to)["gptq"]()
    given = to(weights)
    call(*given)
    sgl_kernel.gptq_shuffle(given[0], None, 4)
    shuffled = layouts.to_shuffled_gptq(weights[0], bits=4), *weights[1:]
    assert_same_bits(fetch(call(*given)), fetch(call(*to(shuffled))))


@pytest.mark.parametrize("mode", ["bf16", "fp8", "block", "fp4", "mxfp4"])
def test_what_needs_no_copy_is_read_in_place(mode, stream, to, device, rng):
    """For 4-bit weights that is all but the codes and their block scales."""
    new = layer(np.random.default_rng(0), mode, *((5.1, 3.3) if mode in ("fp8", "fp4") else ()))
    old = layer(np.random.default_rng(0 if "fp4" in mode else 1), mode)
    bias, limit = cases.matrix(rng, (E, H), BF16), np.full(E, 0.5, FP32)
    tokens = to((new.x, new.ids, new.weights))
    tensors, scales, given = to((old.tensors, old.scales, (0 * bias, 9 * limit)))
    options = {"fc2_expert_biases": given[0], "swiglu_limit": given[1], **FLAGS.get(mode, {})}
    flashinfer.cutlass_fused_moe(*tokens, *tensors, BF16, scales, **options)
    write_unseen((tensors, scales, given), to((new.tensors, new.scales, (bias, limit))))
    [got] = flashinfer.cutlass_fused_moe(*tokens, *tensors, BF16, scales, **options)
    want = expected(new, down_bias=bias, activation=cumoe.Activation(limit=0.5))
    assert_layer(got, want, device, new.element)


def test_block_fp8_whose_up_rows_end_within_a_block(stream, to, device, rng):
    inner, format = INNER // 2, cumoe.FP8_BLOCK
    w13, w2 = (cases.matrix(rng, (E, *n), format, 0.1) for n in ((6 * inner, H), (H, 3 * inner)))
    case = layer(rng, "block")
    halves = w13[:, 3 * inner :], w13[:, : 3 * inner]
    case.experts = cumoe.Experts(*halves, w2, act_format=cumoe.FP8_GROUP)
    given = to((case.x, case.ids, case.weights, w13.data.view(E4M3), w2.data.view(E4M3)))
    [got] = flashinfer.cutlass_fused_moe(*given, BF16, to((w13.scale, w2.scale)), **FLAGS["block"])
    assert_layer(got, expected(case), device, "e4m3")


def test_each_matrix_is_converted_once_whatever_views_it(stream, conversions, to, rng):
    (parts, w), a = marlin(rng, 64, 128), cases.matrix(rng, (13, 128), FP16)
    qweight, scales = to(parts[:2])
    for e in (0, 1, 0, 1):
        assert_product(product(to(a), qweight[e], scales[e]), a, w[e])
    assert len(conversions) == 2


@pytest.mark.parametrize("name", ["gptq", "nvfp4 layer"])
def test_a_conversion_ends_with_its_tensors_and_keeps_none_alive(name, stream, to, rng):
    call, weights = converting_calls(rng, to)[name]()
    weights = list(to(weights))
    gc.disable()
    try:
        call(*weights)
        [conversion] = cache._conversions.values()
        memories = [weakref.ref(x) for x in (cache._owner(weights[0]), conversion)]
        del weights[0], conversion
        assert [memory() for memory in memories] == [None, None]
    finally:
        gc.enable()


def test_new_weights_are_not_taken_for_freed_ones(stream, to, rng):
    a = cases.matrix(rng, (13, 128), FP16)
    for _ in range(4):  # Allocators hand out the same addresses again.
        parts, w = marlin(rng, 64, 128)
        assert_product(product(*to((a, parts[0][0], parts[1][0]))), a, w[0])


def test_memory_that_moved_is_followed_and_none_is_refused(stream, torch, to_torch, rng):
    (parts, w), a = marlin(rng, 64, 128), cases.matrix(rng, (13, 128), FP16)
    x, qweight, scales = (t.clone() for t in to_torch((a, parts[0][0], parts[1][0])))
    product(x, qweight, scales)
    qweight.data, scales.data = (t.clone() for t in to_torch((parts[0][1], parts[1][1])))
    assert_product(product(x, qweight, scales), a, w[1])

    storage, size = qweight.untyped_storage(), qweight.nbytes
    storage.resize_(0)
    with pytest.raises(TypeError, match="qweight cannot be read"):
        product(x, qweight, scales)
    in_its_place = torch.zeros(size, dtype=torch.uint8, device=x.device)
    storage.resize_(size)
    del in_its_place
    qweight.copy_(to_torch(parts[0][0]))
    scales.copy_(to_torch(parts[1][0]))
    assert_product(product(x, qweight, scales), a, w[0])
    assert len(cache._conversions) == 1

    storage.resize_(0)
    sgl_kernel.refresh(scales)
    assert not cache._conversions


def test_refresh_takes_up_an_unseen_write_and_other_parts(stream, conversions, to, rng):
    (parts, w), a = marlin(rng, 64, 128, zeros=True), cases.matrix(rng, (13, 128), FP16)
    symmetric = np.full_like(parts[2][0].view(UINT8), 0x88).view(parts[2].dtype)
    given = to((a, parts[0][0], parts[1][0], symmetric))
    product(*given)
    write_unseen(given[3], to(parts[2][0]))
    sgl_kernel.refresh(given[3])
    assert_product(product(*given), a, w[0])
    given[1][...], given[2][...], given[3][...] = to((parts[0][1], parts[1][1], parts[2][1]))
    sgl_kernel.refresh(given[1][3:5])
    assert_product(product(*given), a, w[1])
    assert len(conversions) == 3


@on_cpu
def test_a_graph_never_reads_a_conversion_that_is_stale_or_gone(stream, to_torch, rng):
    (parts, w), a = marlin(rng, 64, 128, zeros=True), cases.matrix(rng, (13, 128), FP16)
    given = to_torch((a, parts[0][0], parts[1][0], parts[2][0]))

    def captured():
        stream.is_capturing = lambda: True
        try:
            return product(*given)
        finally:
            stream.is_capturing = lambda: False

    for change in (lambda: None, lambda: given[2].mul_(1)):
        change()
        with pytest.raises(ValueError, match="make one call before capturing"):
            captured()
        product(*given)
        assert_product(captured(), a, w[0])
    given[3].view(-1).copy_(to_torch(np.full(64, 0x88, UINT8).view(INT32)))  # symmetric
    with pytest.raises(ValueError, match="capture those again"):
        sgl_kernel.refresh(given[3])
    assert_same_bits(fetch(captured()), fetch(product(*given[:3])))


@on_cpu
def test_errors_name_the_public_call_and_its_argument(torch, to_torch, rng):
    case, nowhere = layer(rng, "bf16"), torch.empty(1, device="meta")
    x, ids, weights, *tensors = to_torch((case.x, case.ids, case.weights, *case.tensors))
    fused_moe = partial(flashinfer.cutlass_fused_moe, output_dtype=BF16, quant_scales=[])
    for message, call in {
        "fc2_expert_weights cannot be": lambda: fused_moe(x, ids, weights, tensors[0], nowhere),
        "token_final_scales cannot be read": lambda: fused_moe(x, ids, nowhere, *tensors),
        "output overlaps input": lambda: fused_moe(x, ids, weights, *tensors, output=x),
        "use_w4_group_scaling": lambda: fused_moe(
            x, ids, weights, *tensors, use_w4_group_scaling=[]
        ),
    }.items():
        with pytest.raises((TypeError, ValueError), match=f"^cutlass_fused_moe: {message}"):
            call()
    with pytest.raises(TypeError, match=r"^gptq_shuffle: q_perm cannot be read"):
        sgl_kernel.gptq_shuffle(ids, nowhere, 4)
