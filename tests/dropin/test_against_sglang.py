"""`ep_moe` beside SGLang 0.5.9's own Triton kernels, on the same tensors, but for its bugs.

They are read from the installed package, or from the folder in `CUMOE_SGLANG`, which holds its
`sglang/`. Only `srt/layers/moe/ep_moe/kernels.py` is run, so none of its dependencies are needed.
"""

import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import cases
import numpy as np
import pytest
from exchange import blank, fetch, live
from support import ROUNDOFF, assert_same_bits

import cumoe
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32, INT32, INT64, UINT8
from cumoe.base.limits import ceil_div
from cumoe.base.values import map_arrays
from cumoe.interop.sglang import ep_moe

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"])]

T, K, E, H = 70, 3, 6, 512
equal = np.testing.assert_array_equal


def sglang_folder():
    if folder := os.environ.get("CUMOE_SGLANG"):
        return Path(folder)
    for package in importlib.metadata.distributions(name="sglang"):
        if package.version == "0.5.9":
            return package.locate_file("")
    pytest.skip("needs sglang 0.5.9, or CUMOE_SGLANG")


@pytest.fixture
def upstream(torch, monkeypatch):
    """SGLang's module, with cumoe's quantizer in place of the CUDA one that it would import."""

    def quantize(x, group):
        q = cumoe.quantize(x, cumoe.Format("e4m3", (1, group)))
        return q.data.view(torch.float8_e4m3fn), q.scale.contiguous()

    pytest.importorskip("triton")
    path = sglang_folder() / "sglang/srt/layers/moe/ep_moe/kernels.py"
    spec = importlib.util.spec_from_file_location("sglang_ep_moe", path)
    module = importlib.util.module_from_spec(spec)
    utilities = SimpleNamespace(ceil_div=ceil_div, is_cuda=lambda: False)
    monkeypatch.setitem(sys.modules, "sglang.srt.utils", utilities)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    module.per_token_group_quant_fp8 = quantize
    return module


@pytest.fixture
def both(upstream, to_torch):
    """Calls a name in each module on copies of the arguments. Gives ours, then SGLang's.

    Each has the `result`, and the arguments as the call left them in `after`, in NumPy.
    """

    def call(name, *args, grid=None, **options):
        for module in (ep_moe, upstream):
            function, tensors = getattr(module, name), to_torch(args)
            if grid is None:
                result = function(*tensors, **options)
            else:
                function[grid](*tensors, **options)
                result = None  # Triton returns its compiled kernel
            yield SimpleNamespace(
                result=map_arrays(fetch, result), after=map_arrays(fetch, tensors)
            )

    return call


@pytest.fixture
def routed(rng):
    """Tokens, and a routing with an empty expert, skipped slots and a token with no expert."""
    ids, weights = cases.routing(rng, T, E, K)
    ids[(ids == 4) | (rng.random(ids.shape) < 0.1)], ids[5] = -1, -1
    return cases.matrix(rng, (T, H)), ids, weights


def assert_agree(pair):
    """Both calls give the same bits, and leave the same in every argument. Returns the result."""
    ours, theirs = pair
    for got, want in zip(*((x.result, x.after) for x in (ours, theirs)), strict=True):
        for own, other in zip(
            *(x if isinstance(x, tuple) else (x,) for x in (got, want)), strict=True
        ):
            if isinstance(other, np.ndarray):
                assert own.dtype == other.dtype
                assert_same_bits(own, other)
            else:
                assert own == other
    return theirs


def assert_sums_agree(got, want):
    step = 1e-6 if got.dtype == FP32 else 2 * ROUNDOFF[got.dtype]
    got, want = got.astype(FP32), want.astype(FP32)
    assert want.any() and (np.abs(got - want) <= step * np.abs(want).max(1, keepdims=True)).all()


def assert_codes_agree(got, want, share):
    cases.assert_nearly_same_codes(got.view(UINT8), want.view(UINT8), share)


def test_index_kernels(both, routed):
    ids, n = routed[1].ravel(), T * K
    order, out, blocks = (
        np.argsort(ids, kind="stable"),
        blank(n, INT32),
        {"grid": (2,), "BLOCK_SIZE": 128},
    )
    assert_agree(both("compute_src2dst_triton_kernel", order, out, n, **blocks))
    skipped = np.array([(ids < 0).sum()])
    assert_agree(both("deepep_compute_src2dst_triton_kernel", order, out, n, skipped, **blocks))
    given = ids[order], blank(E + 1, INT64), n
    starts = assert_agree(both("compute_seg_indptr_triton_kernel", *given, grid=(E + 1,))).after[1]
    assert_agree(both("compute_masked_m_triton_kernel", starts, blank(E, INT32), grid=(E,)))
    given = ids, order, starts, out, 256, n
    ours, theirs = both("deepgemm_compute_src2dst_triton_kernel", *given, **blocks)
    equal(ours.after[3], np.where(ids < 0, -1, theirs.after[3]))


def test_the_deepep_chain(both, routed, rng):
    x, ids, weights = routed
    ids, launch = ids.astype(INT64), {"grid": (T,), "BLOCK_SIZE": 512}
    _, src2dst, _ = assert_agree(both("deepep_run_moe_deep_preprocess", ids, E)).result
    given = x, blank((T * K, H), BF16), src2dst, ids, None, K, H
    assert_agree(both("deepep_permute_triton_kernel", *given, **launch))
    y = cases.matrix(rng, (T * K, H), FP32)  # SGLang sums in the type of these rows.
    given = y, blank((T, H), FP32), src2dst, ids, weights, K, H
    ours, theirs = both("deepep_post_reorder_triton_kernel", *given, **launch)
    assert_sums_agree(ours.after[1], theirs.after[1])


def test_the_cutlass_chain(both, routed, rng):
    x, ids, weights = routed
    ids, scale = np.where(ids < 0, E, ids).astype(INT32), np.array([0.013], FP32)
    src2dst = assert_agree(both("cutlass_w4_run_moe_ep_preproess", ids)).result
    given = x, blank((T * K, H), E4M3), src2dst, ids, scale, E, K, T, H
    ours, theirs = both("pre_reorder_for_cutlass_moe", *given)
    assert_codes_agree(ours.after[1], theirs.after[1], 0.005)

    y, used = cases.matrix(rng, (T * K, H)), np.array([(ids < E).sum()], INT32)
    given = y, blank((T * K, H // 2), E4M3), 4 * scale, used, T * K, H // 2
    ours, theirs = both("silu_mul_static_tensorwise_quant_for_cutlass_moe", *given)
    assert_codes_agree(ours.after[1], theirs.after[1], 0.005)

    given = y, blank((T, H), BF16), src2dst, ids, weights, E, K, T, H, 2.5
    ours, theirs = both("post_reorder_for_cutlass_moe", *given)
    assert_sums_agree(ours.after[1], theirs.after[1])


@pytest.mark.parametrize("ue8m0", [False, True], ids=["float", "ue8m0"])
def test_scatter_and_gather(ue8m0, both, routed, rng):
    x, ids, weights = routed
    sizes = (ceil_div(np.bincount(ids[ids >= 0], minlength=E), 128) * 128).astype(INT32)
    scale = rng.integers(0, 2**31, (T, 1), INT32) if ue8m0 else rng.random((T, H // 128), FP32)
    rows, used = int(sizes.sum()), ids >= 0
    out = blank((rows, H), E4M3), blank((rows, scale.shape[1]), scale.dtype), blank(rows, INT32)
    # SGLang's threads read these starts back with no barrier, so they must be there already.
    starts = (np.cumsum(sizes) - sizes).astype(INT32)
    given = x.astype(E4M3), scale, ids, sizes, starts, *out, blank((T, K), INT32), ue8m0
    ours, theirs = (side.after for side in both("ep_scatter", *given))
    for whole in (4, 7):
        equal(ours[whole], theirs[whole])
    equal(np.sort(ours[8], None), np.sort(theirs[8], None))  # SGLang's order comes from atomics.
    for part in (5, 6):
        assert_same_bits(ours[part][ours[8][used]], theirs[part][theirs[8][used]])

    given = cases.matrix(rng, (rows, H)), ids, weights, theirs[8], blank((T, H), BF16)
    ours, theirs = both("ep_gather", *given)
    assert_sums_agree(ours.after[4], theirs.after[4])


def test_the_masked_chain(both, routed, rng):
    x, ids, weights = routed
    ours, theirs = (s.result for s in both("moe_ep_deepgemm_preprocess", ids, E, x, K, None))
    equal(ours[0], theirs[0], strict=True)
    assert ours[1] == theirs[1]
    src2dst, rows = ours[2], live(ours[0], 256)
    equal(src2dst, np.where(ids.ravel() < 0, np.int32(-1), theirs[2]), strict=True)
    for part in (3, 4):
        assert_same_bits(ours[part][rows], theirs[part][rows])

    launch, out = (
        {"grid": (T,), "BLOCK_SIZE": 512},
        (blank((E, 256, H), E4M3), blank((E, 256, 4), FP32)),
    )
    given = x.astype(E4M3), rng.random((T, 4), FP32), *out, src2dst, ids, K, H, 4
    assert_agree(both("fill_gateup_input_triton_kernel", *given, **launch))

    y, shifted = cases.matrix(rng, (E, 256, H), FP32), np.where(ids < 0, ids, ids + 1)
    given = y, blank((T, H), FP32), src2dst, shifted, weights, K, H  # SGLang drops expert 0.
    ours, theirs = both("post_reorder_triton_kernel", *given, **launch)
    assert_sums_agree(ours.after[1], theirs.after[1])


@pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)
def test_masked_silu(dtype, both, rng):
    """SGLang rounds `silu(gate)` and the product to the input's type."""
    x, masked_m = cases.matrix(rng, (3, 40, H), dtype), np.array([40, 0, 17], INT32)
    q, rows = blank((3, 40, H // 2), E4M3), live(masked_m, 40)
    rtol, share = (1e-5, 0.005) if dtype == FP32 else (2e-3, 0.01)
    for ue8m0 in (False, True):
        given = x, q, blank((3, 40, 2), FP32), 128, masked_m, ue8m0
        ours, theirs = (side.after for side in both("silu_and_mul_masked_post_quant_fwd", *given))
        np.testing.assert_allclose(ours[2], theirs[2], rtol=rtol)
        assert_codes_agree(ours[1][rows], theirs[1][rows], share)
        assert_same_bits(ours[1][~rows], theirs[1][~rows])
    given = x, q, masked_m, np.array([0.013], FP32)
    ours, theirs = both("silu_and_mul_masked_post_per_tensor_quant_fwd", *given)
    assert_codes_agree(ours.result[rows], theirs.result[rows], share)
    assert_same_bits(ours.result[~rows], theirs.result[~rows])


def test_zero_experts(both, routed):
    x, ids, weights = routed
    ours, theirs = both("zero_experts_compute_triton", ids, weights, 3, "identity", x)
    assert_sums_agree(ours.result, theirs.result)
    for part in (0, 1):
        assert_same_bits(ours.after[part], theirs.after[part])


def test_sizes_and_alignment(both, upstream, to_torch, rng):
    assert_agree(both("get_tma_aligned_size", 37, 4))
    scale = rng.random((37, 5), FP32)
    assert_agree(both("tma_align_input_scale", scale))
    ours, theirs = (module.tma_align_input_scale(to_torch(scale)) for module in (ep_moe, upstream))
    assert ours.stride() == theirs.stride()
    given = np.arange(E, dtype=INT32), blank((E, 3), INT64), blank((E, 3), INT64)
    assert_agree(both("compute_problem_sizes_w4a8", *given, 128, H, E))
    assert_agree(both("deepep_ll_get_cutlass_w4a8_moe_mm_data", *given, E, 128, H))
