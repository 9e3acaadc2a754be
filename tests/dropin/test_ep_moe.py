"""SGLang's `ep_moe` names, against vectors from its kernels and against their definitions."""

import cases
import formulas
import numpy as np
import pytest
from exchange import blank, by_column, codes_of, fetch, live
from support import assert_same_bits, is_dirty, vector

import cumoe
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32, INT32, INT64, UINT8
from cumoe.interop.core import dlpack
from cumoe.interop.sglang import ep_moe

equal = np.testing.assert_array_equal


def assert_sums(got, want):
    got = fetch(got)
    step = 1e-6 if got.dtype == FP32 else 2.0**-8
    assert (np.abs(got.astype(FP32) - want) <= step * np.abs(want).max(1, keepdims=True)).all()


@pytest.mark.parametrize("dtype", [INT32, INT64], ids=str)
def test_index_kernels(dtype, to, rng):
    ids = rng.choice([-1, 0, 1, 3, 4], 600).astype(dtype)
    order = np.argsort(ids, kind="stable")
    rank, starts = np.argsort(order), np.array([(ids < e).sum() for e in range(6)])
    src2dst, indptr, masked_m = to((blank(603, dtype), blank(7, INT64), blank(6, INT32)))

    ep_moe.compute_src2dst_triton_kernel[(2,)](to(order), src2dst, 600, 512)
    equal(fetch(src2dst), [*rank, -1, -1, -1])
    ep_moe.compute_seg_indptr_triton_kernel[(6,)](to(ids[order]), indptr, 600)
    equal(fetch(indptr), [*starts, -1])
    ep_moe.compute_masked_m_triton_kernel[lambda meta: (5,)](indptr, masked_m, num_warps=4)
    equal(fetch(masked_m), [*np.diff(starts), -1])
    ep_moe.deepep_compute_src2dst_triton_kernel[(2,)](to(order), src2dst, 600, indptr[0], 512)
    equal(fetch(src2dst)[:600], rank - starts[0])
    ep_moe.deepgemm_compute_src2dst_triton_kernel[lambda meta: (3,)](
        to(ids.reshape(200, 3)), to(order), indptr, src2dst, 256, 600, BLOCK_SIZE=256
    )
    equal(fetch(src2dst)[:600], np.where(ids < 0, -1, ids * 256 + rank - starts[ids]))


def test_deepep_preprocess_and_permute(to):
    v, _ = vector("ep_deepep_permute")
    ids, x = to((v["topk_ids"], v["input"]))
    results = ep_moe.deepep_run_moe_deep_preprocess(ids, 6)
    for got, name in zip(results, ("reorder_topk_ids", "src2dst", "seg_indptr"), strict=True):
        assert type(got) is type(ids)
        equal(fetch(got), v[name], strict=True)
    for dtype in (BF16, FP32, E4M3):
        out = to(blank((31, 72), dtype))
        ep_moe.deepep_permute_triton_kernel[(13,)](x, out, results[1], ids, None, 3, 72, 512)
        want = (
            v["gateup_input"].astype(FP32).clip(-448, 448) if dtype == E4M3 else v["gateup_input"]
        )
        assert_same_bits(fetch(out)[:29], want.astype(dtype))
        assert is_dirty(fetch(out)[29:])


def test_the_grid_says_how_many_tokens_there_are(to):
    x, out = np.arange(8, dtype=FP32).reshape(4, 2), to(blank((4, 2), FP32))
    arguments = to(x), out, to(np.array([3, 2, 1, 0])), None, None, 1, 2
    ep_moe.deepep_permute_triton_kernel[(1,)](*arguments)
    assert is_dirty(fetch(out)[:3])
    ep_moe.deepep_permute_triton_kernel(*arguments)
    equal(fetch(out), x[::-1])


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_post_reorder_keeps_expert_0_and_reads_no_skipped_slot(dtype, to):
    v, _ = vector("ep_post_reorder")
    skipped = v["topk_ids"] < 0
    weights = np.where(skipped, np.nan, v["topk_weights"]).astype(FP32)
    for kernel, index in (
        (ep_moe.post_reorder_triton_kernel, np.where(skipped.ravel(), 5, v["src2dst"])),
        (ep_moe.deepep_post_reorder_triton_kernel, np.where(skipped.ravel(), -4, v["src2dst"])),
    ):
        y, out = to((v["down_output"].reshape(3, 13, 256), blank((13, 256), dtype)))
        kernel[(13,)](y, out, *to((index, v["topk_ids"], weights)), 3, 256, BLOCK_SIZE=512)
        assert_sums(out, v["output"])


def test_the_cutlass_chain(to):
    v, _ = vector("ep_cutlass_reorder")
    ids, used = to(v["topk_ids"]), (v["topk_ids"] != 6).sum()
    src2dst = ep_moe.cutlass_w4_run_moe_ep_preproess(ids)
    equal(fetch(src2dst), v["src2dst"], strict=True)

    x, scale, rows = to((v["input"], v["a1_scale"], blank((39, 72), E4M3)))
    ep_moe.pre_reorder_for_cutlass_moe(x, rows, src2dst, ids, scale, 6, 3, 13, 72)
    cases.assert_nearly_same_codes(codes_of(rows)[:used], v["gateup_input"][:used], 0)
    assert is_dirty(fetch(rows)[used:])

    tokens = v["input"][np.argsort(v["src2dst"])[:used] // 3].astype(FP32)
    for given, want in ((None, tokens), (scale, tokens * (1 / v["a1_scale"]))):
        rows = to(blank((39, 72), BF16))
        ep_moe.pre_reorder_for_cutlass_moe(x, rows, src2dst, ids, given, 6, 3, 13, 72)
        assert_same_bits(fetch(rows)[:used], want.astype(BF16))

    y, weights, out = to((v["down_output"], v["topk_weights"], blank((13, 72), FP32)))
    ep_moe.post_reorder_for_cutlass_moe(y, out, src2dst, ids, weights, 6, 3, 13, 72, 2.5)
    assert_sums(out, v["output"])


def test_a_remaining_minus_one_sorts_first(to):
    ids = to(np.array([[2, -1], [0, -1], [2, 1]], INT64))
    equal(fetch(ep_moe.cutlass_w4_run_moe_ep_preproess(ids)), [4, 0, 2, 1, 5, 3])


@pytest.mark.parametrize("name", ["ep_scatter", "ep_scatter_ue8m0"])
def test_ep_scatter_into_scales_stored_by_column(name, to):
    v, about = vector(name)
    parts = "expert_start_loc", "output_tensor", "output_tensor_scale", "m_indices", "output_index"
    out = {part: to(blank(v[part].shape, v[part].dtype)) for part in parts}
    out["output_tensor"] = to(blank(v["output_tensor"].shape, E4M3))
    scales = v["output_tensor_scale"]
    out["output_tensor_scale"] = by_column(to, blank(scales.shape, scales.dtype))
    given = v["recv_x"].view(E4M3), v["recv_x_scale"], v["recv_topk"]
    sizes = to(v["num_recv_tokens_per_expert"])
    ep_moe.ep_scatter(*to(given), sizes, **out, scale_ue8m0=about["scale_ue8m0"] == "true")

    for part in ("expert_start_loc", "m_indices", "output_index"):
        equal(fetch(out[part]), v[part])
    written = np.isin(np.arange(len(scales)), v["output_index"])
    for part in ("output_tensor", "output_tensor_scale"):
        assert_same_bits(fetch(out[part])[written], v[part][written])
        assert is_dirty(fetch(out[part])[~written])


def test_ep_scatter_takes_the_sizes_that_it_is_given(to):
    x, ids = np.arange(3 * 128).reshape(3, 128).astype(FP16), np.array([[1], [-1], [0]])
    starts, rows, scales, owners, index = out = to(
        (
            *(blank(2, INT32), blank((512, 128), FP16), blank((512, 1), FP32)),
            *(blank(512, INT32), np.full((3, 1), 77)),
        )
    )
    ep_moe.ep_scatter(*to((x, np.ones((3, 1), FP32), ids, np.array([256, 128], INT32))), *out)
    equal(fetch(index), [[256], [77], [0]])
    equal(fetch(starts), [1, 257])
    equal(fetch(owners), np.repeat([0, 0, 1, -1], 128))
    equal(fetch(rows)[[256, 0]], x[[0, 2]])
    equal(np.flatnonzero(fetch(scales) == 1), [0, 256])


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_ep_gather_fills_a_strided_output_of_fewer_tokens(dtype, to):
    v, _ = vector("ep_gather")
    parts = "input_tensor", "recv_topk_ids", "recv_topk_weight", "input_index"
    buffer = to(blank((12, 300), dtype))
    ep_moe.ep_gather(*(to(v[part]) for part in parts), buffer[:, :256])
    assert_sums(buffer[:, :256], v["output_f32"][:12])
    assert is_dirty(fetch(buffer)[:, 256:])


def test_deepgemm_preprocess_and_its_copy(to):
    v, _ = vector("ep_deepgemm_preprocess")
    ids, x = to((v["topk_ids"], v["hidden_states"]))
    masked_m, expected_m, src2dst, q, scale = ep_moe.moe_ep_deepgemm_preprocess(ids, 6, x, 3, None)
    equal(fetch(masked_m), v["masked_m"], strict=True)
    equal(fetch(src2dst), np.where(v["topk_ids"].ravel() < 0, -1, v["src2dst"]), strict=True)
    assert (expected_m, fetch(q).dtype, q.shape, scale.shape) == (
        7,
        E4M3,
        (6, 256, 256),
        (6, 256, 2),
    )
    own, rows = live(v["masked_m"], 8), live(v["masked_m"], 256)
    cases.assert_nearly_same_codes(codes_of(q)[rows], v["gateup_input"][own], 0.005)
    np.testing.assert_allclose(fetch(scale)[rows], v["gateup_input_scale"][own], rtol=1e-6)

    tokens = cumoe.quantize(v["hidden_states"], cumoe.FP8_GROUP)
    out = to((blank((6, 256, 256), E4M3), blank((6, 256, 2), FP32)))
    ep_moe.fill_gateup_input_triton_kernel[(13,)](
        *to((tokens.data.view(E4M3), tokens.scale)), *out, src2dst, ids, 3, 256, 2, BLOCK_SIZE=1024
    )
    for got, want in zip(out, (q, scale), strict=True):
        assert_same_bits(fetch(got)[rows], fetch(want)[rows])
        assert is_dirty(fetch(got)[~rows])


def test_deepgemm_preprocess_of_256_tokens_in_groups_of_64(to):
    ids, x = to((np.zeros((256, 1), INT32), np.ones((256, 128), BF16)))
    masked_m, expected_m, _, _, scale = ep_moe.moe_ep_deepgemm_preprocess(ids, 3, x, 1, [128, 64])
    assert (fetch(masked_m).tolist(), expected_m, scale.shape) == ([256, 0, 0], 86, (3, 512, 2))


@pytest.mark.parametrize("suffix", ["", "_ue8m0"], ids=["float", "ue8m0"])
def test_masked_silu_in_groups(suffix, to):
    v, _ = vector("ep_silu_and_mul_masked_post_quant")
    q, scale = to(blank((4, 8, 256), E4M3)), by_column(to, blank((4, 8, 2), FP32))
    x, masked_m, rows = to(v["input"]), to(v["masked_m"]), live(v["masked_m"], 8)
    ep_moe.silu_and_mul_masked_post_quant_fwd(x, q, scale, 128, masked_m, bool(suffix))
    for prefix, rtol in (("", 1e-5), ("f16_", 2e-3)):
        cases.assert_nearly_same_codes(codes_of(q)[rows], v[f"{prefix}output{suffix}"][rows], 0.01)
        want = v[f"{prefix}output_scale{suffix}"]
        np.testing.assert_allclose(fetch(scale)[rows], want[rows], rtol=rtol)
    assert is_dirty(fetch(q)[~rows]) and is_dirty(fetch(scale)[~rows])


def test_masked_silu_by_one_scale_and_by_each_experts_own(to):
    v, _ = vector("ep_silu_and_mul_masked_post_quant")
    x, masked_m, rows = to(v["input"]), to(v["masked_m"]), live(v["masked_m"], 8)
    q, function = to(blank((4, 8, 256), E4M3)), ep_moe.silu_and_mul_masked_post_per_tensor_quant_fwd
    assert function(x, q, masked_m, to(v["static_scale"])) is q
    cases.assert_nearly_same_codes(codes_of(q)[rows], v["output_static"][rows], 0.01)

    scales = v["static_scale"] * np.array([1, 3, 0.2, 7], FP32)
    function(x, q, masked_m, to(scales))
    hidden = formulas.activate(*np.split(formulas.values(v["input"]), 2, -1), cumoe.SWIGLU)
    want = formulas.nearest(hidden / scales[:, None, None], "e4m3").astype(E4M3).view(UINT8)
    cases.assert_nearly_same_codes(codes_of(q)[rows], want[rows], 0.01)
    assert is_dirty(fetch(q)[~rows])


def test_static_silu_saturates_and_stops_at_the_count(to, rng):
    x, q = cases.matrix(rng, (9, 256), BF16, 3), to(blank((9, 128), E4M3))
    scale, count = to((np.array([0.01], FP32), np.array([7], INT32)))
    ep_moe.silu_mul_static_tensorwise_quant_for_cutlass_moe(to(x), q, scale, count, 1, 128)
    hidden = formulas.activate(*np.split(formulas.values(x), 2, -1), cumoe.SWIGLU)
    want = formulas.nearest(hidden / np.float32(0.01), "e4m3")[:7]
    assert (np.abs(want) == 448).any() and is_dirty(fetch(q)[7:])
    cases.assert_nearly_same_codes(codes_of(q)[:7], want.astype(E4M3).view(UINT8), 0.005)


@pytest.mark.parametrize("hidden", [256, 200])
def test_zero_experts(hidden, to):
    v, _ = vector("ep_zero_experts")
    ids, weights, x = to((v["expert_indices"], v["expert_scales"], v["hidden_states"][:, :hidden]))
    with pytest.raises(ValueError, match="zero_expert_type is 'copy'"):
        ep_moe.zero_experts_compute_triton(ids, weights, 6, "copy", x)
    y = ep_moe.zero_experts_compute_triton(ids, weights, 6, "identity", x)
    assert_sums(y, v["output"][:, :hidden])
    equal(fetch(ids), v["expert_indices_after"])
    equal(fetch(weights), v["expert_scales_after"])


def test_tma_alignment(to, rng):
    sizes = [ep_moe.get_tma_aligned_size(x, size) for x, size in ((0, 4), (5, 4), (8, 2), (17, 1))]
    assert sizes == [0, 8, 8, 32]
    scale = rng.random((5, 6), FP32)
    aligned = ep_moe.tma_align_input_scale(to(scale)[:, ::2])
    assert dlpack.view(aligned).strides == (4, 32)
    equal(fetch(aligned), scale[:, ::2])


def test_problem_sizes(to):
    masked_m, want = to(np.array([3, 0], INT32)), [[[10, 3, 7], [10, 0, 7]], [[7, 3, 5], [7, 0, 5]]]
    sizes = to((blank((2, 3), INT32), blank((2, 3), INT32)))
    first, second = ep_moe.compute_problem_sizes_w4a8(masked_m, *sizes, 5, 7, 2)
    assert first is sizes[0] and second is sizes[1]
    equal([fetch(x) for x in sizes], want)

    sizes = to((blank((2, 3), INT64), blank((2, 3), INT64)))
    narrow = ep_moe.deepep_ll_get_cutlass_w4a8_moe_mm_data(masked_m, *sizes, 2, 5, 7)
    equal([fetch(x) for x in sizes], want)
    equal(np.stack([fetch(x) for x in narrow]), np.array(want, INT32), strict=True)


def test_no_tokens(to):
    ids, x, weights = to((blank((0, 2), INT32), blank((0, 128), BF16), blank((0, 2), FP32)))
    sorted_ids, src2dst, starts = ep_moe.deepep_run_moe_deep_preprocess(ids, 3)
    assert (len(sorted_ids), len(src2dst), fetch(starts).tolist()) == (0, 0, [0] * 4)
    masked_m, expected_m, *_ = ep_moe.moe_ep_deepgemm_preprocess(ids, 3, x, 2, None)
    assert (fetch(masked_m).tolist(), expected_m) == ([0] * 3, 0)
    assert ep_moe.zero_experts_compute_triton(ids, weights, 3, "identity", x).shape == (0, 128)
    rows = to(blank((4, 128), E4M3))
    ep_moe.pre_reorder_for_cutlass_moe(x, rows, src2dst, ids, None, 3, 2, 0, 128)
    ep_moe.post_reorder_for_cutlass_moe(x, x, src2dst, ids, weights, 3, 2, 0, 128, 1.0)
    assert is_dirty(fetch(rows))
