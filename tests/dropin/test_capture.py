"""No stand-in waits for the host once its weights are converted, so a CUDA graph replays it."""

from functools import partial

import cases
import numpy as np
import pytest
from exchange import assert_layer, blank, fetch, marlin
from routed import E, H, T, expected, layer
from support import assert_same_bits
from test_graphs import cupy, framework  # noqa: F401

from cumoe.base.dtypes import BF16, FP16, FP32, INT32, UINT8
from cumoe.interop import flashinfer, sgl_kernel, sglang

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"])]


@pytest.fixture
def gpu(framework):  # noqa: F811
    return framework


def test_a_replay_reads_new_tokens_and_routing(gpu, rng):
    def inputs():
        return cases.tokens(rng, T, H), *cases.routing(rng, T, E, 2)

    x, ids, weights = given = gpu.place(inputs())
    q, scale, whole = gpu.place((blank((T, H), UINT8), blank((T, 2), FP32), np.ones(1, FP32)))
    sizes, index = gpu.place((np.full(E, 128, INT32), blank((T, 2), INT32)))
    rows, y, z = gpu.place((blank((128 * E, H), BF16), blank((T, H), BF16), blank((T, H), BF16)))
    starts, scales, owners = gpu.place((blank(E, INT32), blank((384, 2), FP32), blank(384, INT32)))
    (qweight, wscales, *_), _ = marlin(rng, 64, H)
    dense = gpu.place((cases.matrix(rng, (T, H), FP16), None, qweight[0], wscales[0], *[None] * 5))

    def run():
        sgl_kernel.sgl_per_tensor_quant_fp8(x, q, whole, False)
        sgl_kernel.sgl_per_token_group_quant_fp8(x, q, scale, 128, 1e-10, -448, 448)
        sglang.ep_scatter(x, scale, ids, sizes, starts, rows, scales, owners, index)
        sglang.ep_gather(rows, ids, weights, index, y)
        src2dst = sglang.cutlass_w4_run_moe_ep_preproess(ids)
        sglang.pre_reorder_for_cutlass_moe(x, rows, src2dst, ids, None, E, 2, T, H)
        sglang.post_reorder_for_cutlass_moe(rows, z, src2dst, ids, weights, E, 2, T, H, 2.5)
        masked_m, _, places, _, _ = sglang.moe_ep_deepgemm_preprocess(ids, E, x, 2, None)
        product = sgl_kernel.gptq_marlin_gemm(*dense, "uint4b8", T, 64, H)
        return q, y, z, starts, masked_m, places, product, *sgl_kernel.scaled_fp4_quant(x, whole)

    outputs, replay = gpu.capture(run)
    for target, source in zip(given, gpu.place(inputs()), strict=True):
        target[...] = source
    replay()
    replayed = [fetch(output) for output in outputs]
    for got, want in zip(replayed, run(), strict=True):
        assert_same_bits(got, fetch(want))


@pytest.mark.parametrize("hidden_scale", [9.3, [0.4, 9.3, 50]], ids=["shared", "by expert"])
def test_a_replay_reads_refreshed_weights(hidden_scale, gpu, device, rng):
    old, new = (layer(rng, "fp4", input_scale, hidden_scale) for input_scale in (7.1, 5.1))
    tokens, tensors, scales = gpu.place(((new.x, new.ids, new.weights), old.tensors, old.scales))
    [y], replay = gpu.capture(lambda: flashinfer.cutlass_fused_moe(*tokens, *tensors, BF16, scales))
    for target, source in zip(tensors + scales, gpu.place(new.tensors + new.scales), strict=True):
        target[...] = source
    flashinfer.refresh(*tensors)
    replay()
    assert_layer(y, expected(new), device, "e2m1")


def test_a_replay_reads_biases_and_scales_in_place(gpu, device, rng):
    old, new = layer(rng, "fp8"), layer(rng, "fp8", 5.1, 3.3)
    bias = cases.matrix(rng, (E, H), BF16)
    tokens = gpu.place((new.x, new.ids, new.weights))
    given = gpu.place((*(w.view(UINT8) for w in old.tensors), *old.scales, np.zeros_like(bias)))
    run = partial(
        flashinfer.cutlass_fused_moe, *tokens, *given[:2], BF16, given[2:6], None, given[6]
    )
    [y], replay = gpu.capture(run)
    sources = gpu.place((*(w.view(UINT8) for w in new.tensors), *new.scales, bias))
    for target, source in zip(given, sources, strict=True):
        target[...] = source
    replay()
    assert_layer(y, expected(new, down_bias=bias), device, "e4m3")
