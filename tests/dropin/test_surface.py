"""The stand-ins import one way, and name what is wrong with a call."""

import pydoc

import numpy as np
import pytest
from exchange import marlin
from routed import E, H, T, layer
from support import ROOT
from test_imports import imported_names, python
from test_runners import config, dispatched

from cumoe import layouts
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32, INT8, INT32, UINT8
from cumoe.interop import flashinfer, sgl_kernel, sglang

# A package may import the core, but for its machines, and the packages after it.
PACKAGES = ["sglang", "sgl_kernel", "flashinfer", "dropin"]


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_run_one_way(package):
    paths = list(ROOT.glob(f"interop/{package}/**/*.py"))
    barred = [f"cumoe.interop.{above}." for above in PACKAGES[: PACKAGES.index(package)]]
    barred += ["cumoe.gpu.", "cumoe.runtime.", "torch", "triton", "jax", "cupy", *PACKAGES]
    names = [name for path in paths for name in imported_names("cumoe" / path.relative_to(ROOT))]
    assert names and [name for name in names if name.startswith(tuple(barred))] == []


@pytest.mark.parametrize(
    ("package", "count"),
    [(layouts, 17), (sgl_kernel, 25), (sglang, 35), (sglang.ep_moe, 24), (flashinfer, 6)],
)
def test_help_shows_the_public_names(package, count):
    shown = pydoc.render_doc(package, renderer=pydoc.plaintext)
    assert len(package.__all__) == count
    assert [name for name in package.__all__ if name not in shown] == []


def test_the_core_loads_no_stand_in():
    loaded = python("import sys, cumoe; print(*sys.modules)").split()
    assert "cumoe.interop" in loaded
    assert not {f"cumoe.interop.{package}" for package in PACKAGES} & set(loaded)


def zeros(*shape, dtype=FP32):
    return np.zeros(shape, dtype)


def ints(*shape):
    return zeros(*shape, dtype=INT32)


def groups(**changes):
    given = {"input": zeros(2, 128), "output_q": zeros(2, 128, dtype=E4M3), "output_s": zeros(2, 1)}
    given |= {"group_size": 128, "eps": 1e-10, "fp8_min": -448, "fp8_max": 448}
    sgl_kernel.sgl_per_token_group_quant_8bit(**given | changes)


def marlin_gemm(**changes):
    (qweight, scales, *_), _ = marlin(np.random.default_rng(0), 64, 128)
    given = dict.fromkeys(("c", "global_scale", "b_zeros", "g_idx", "perm", "workspace"))
    given |= {"a": zeros(2, 128, dtype=FP16), "b_q_weight": qweight[0], "b_scales": scales[0]}
    given |= {"b_q_type": "uint4b8", "size_m": 2, "size_n": 64, "size_k": 128}
    sgl_kernel.gptq_marlin_gemm(**given | changes)


def fused(mode="bf16", **changes):
    case = layer(np.random.default_rng(0), mode)
    given = {"input": case.x, "token_selected_experts": case.ids, "token_final_scales": None}
    given |= dict(zip(("fc1_expert_weights", "fc2_expert_weights"), case.tensors, strict=True))
    given |= {"output_dtype": BF16, "quant_scales": case.scales}
    flashinfer.cutlass_fused_moe(**given | changes)


def runner(quant_type="bf16", function=sglang.fused_experts_none_to_flashinfer_cutlass, **settings):
    case = layer(np.random.default_rng(0), "bf16")
    info = sglang.FlashInferCutlassMoeQuantInfo(quant_type, *case.tensors)
    function(dispatched(lambda x: x, case.x, case.ids, case.weights), info, config(**settings))


def permute(grid=(2,), out=None, topk=1):
    out = zeros(2, 4) if out is None else out
    sglang.deepep_permute_triton_kernel[grid](zeros(2, 4), out, ints(2), None, None, topk, 4)


WRONG = {
    "input is .2, 4., but must hold at least 3 rows of 4": lambda: permute((3,)),
    "the grid is 2, but must be a tuple": lambda: permute(2),
    "src2dst is .2., but must hold at least 2 rows of 2": lambda: permute(topk=2),
    "the buffer for input is a strided view": lambda: permute(out=zeros(4, 2).T),
    "element_size is 3, but must divide 16": lambda: sglang.get_tma_aligned_size(5, 3),
    "dtype is bfloat16, but must be float8_e4m3fn": (
        lambda: sglang.moe_ep_deepgemm_preprocess(ints(2, 1), 2, zeros(2, 128), 1, None, BF16)
    ),
    "scale is .2., but must have one number or 3": (
        lambda: sglang.silu_and_mul_masked_post_per_tensor_quant_fwd(
            zeros(3, 2, 8), zeros(3, 2, 4, dtype=E4M3), ints(3), zeros(2)
        )
    ),
    "its last axis must be a multiple of 256": lambda: groups(fuse_silu_and_mul=True),
    "output_q is float16": lambda: groups(output_q=zeros(2, 128, dtype=FP16)),
    "output_s is float32; convert it to int32": lambda: groups(scale_ue8m0=True),
    "with masked_m, input is .2, 128.": lambda: groups(masked_m=ints(2)),
    "eps is 0, but must be at least 1e-10": lambda: groups(eps=0),
    "fp8_min and fp8_max are -224 and 224": lambda: groups(fp8_min=-224, fp8_max=224),
    "output_tensor_shape is .3, 4., but the result is .2, 4.": (
        lambda: sgl_kernel.shuffle_rows(zeros(5, 4), ints(2), (3, 4))
    ),
    "mat_b is .8, 16., but must be .K=16, N.": (
        lambda: sgl_kernel.int8_scaled_mm(
            zeros(2, 16, dtype=INT8), zeros(8, 16, dtype=INT8), zeros(2), zeros(8), FP16
        )
    ),
    "block_scale_b has 64 bytes, but scales of .32, 2. are swizzled into .128, 4.": (
        lambda: sgl_kernel.cutlass_scaled_fp4_mm(
            *[zeros(32, 16, dtype=UINT8)] * 2, *[zeros(32, 2, dtype=E4M3)] * 2, 1.0, BF16
        )
    ),
    "q_perm must name each of the 8 columns once": (
        lambda: sgl_kernel.gptq_shuffle(ints(1, 4), ints(8), 4)
    ),
    "b_q_type is 'int4'": lambda: marlin_gemm(b_q_type="int4"),
    "b_q_type is uint4, which needs b_zeros": lambda: marlin_gemm(b_q_type="uint4"),
    "b_q_type is uint4b8, which takes no global_scale": lambda: marlin_gemm(global_scale=zeros(1)),
    "with is_zp_float=True, b_zeros is int32": (
        lambda: marlin_gemm(b_q_type="uint4", b_zeros=ints(2, 8), is_zp_float=True)
    ),
    "act-order needs both": lambda: marlin_gemm(g_idx=ints(128)),
    "g_idx must be from 0 to 1": (
        lambda: marlin_gemm(g_idx=ints(128) + 2, perm=ints(128), is_k_full=False)
    ),
    "b_q_weight is .64, 128., but must be .N=32": lambda: marlin_gemm(size_n=32),
    "the Marlin weight is a list": lambda: marlin_gemm(b_q_weight=[1]),
    "does not support a cluster": lambda: fused(cluster_size=2),
    "does not support min_latency_mode": lambda: fused(min_latency_mode=True),
    "does not support use_mxfp8_act_scaling": lambda: fused(use_mxfp8_act_scaling=True),
    "ep_rank is 2, but must be from 0 to 1": lambda: fused(ep_size=2, ep_rank=2),
    "quant_scales has 2 entries": lambda: fused("block"),
    "with no quant_scales, fc1_expert_weights is float8": lambda: fused("fp8", quant_scales=None),
    "prepare it with cumoe's interleave": (
        lambda: fused("mxfp4", use_w4_group_scaling=True, quant_scales=[ints(E, 4, 2, 16, 4)] * 2)
    ),
    "activation_type is 8, but must be": lambda: fused(activation_type=8),
    "fc1_expert_weights is .3, 256, 256., but must be .E=3, I=128": lambda: fused(
        activation_type=6
    ),
    "Silu has no gate, so it takes no swiglu_limit": (
        lambda: fused(activation_type=2, swiglu_limit=zeros(E))
    ),
    "'geglu' has no alpha": lambda: fused(activation_type=4, swiglu_alpha=zeros(E)),
    "input_sf is for NVFP4": lambda: fused(input_sf=zeros(T, H // 16, dtype=UINT8)),
    "token_selected_experts is .1, 2.": lambda: fused(token_selected_experts=ints(1, 2)),
    "quant_type is 'int4'; known: fp4": (
        lambda: flashinfer.interleave_moe_weights_for_sm90_mixed_gemm(zeros(1, 1, 1), "int4")
    ),
    "group_size is 128": (
        lambda: flashinfer.interleave_moe_scales_for_sm90_mixed_gemm(zeros(1, 1, 1), 128)
    ),
    "'fp8' takes 4 quant_scales, not 0": lambda: runner("fp8"),
    "apply_router_weight_on_input is True": lambda: runner(apply_router_weight_on_input=True),
    "no_combine is True": lambda: runner(no_combine=True),
    "activation and is_gated are .'relu2', True.": lambda: runner(activation="relu2"),
    "moe_ep_rank is 0 in quant_info, but 1 in runner_config": lambda: runner(moe_ep_rank=1),
    "which has no w13_qweight": lambda: runner(function=sglang.fused_experts_none_to_marlin),
    "gemm1_alpha is 1.702, but must be None": lambda: runner(gemm1_alpha=1.702),
    "refresh: an argument is a str": lambda: sglang.refresh("weights"),
}


@pytest.mark.parametrize("phrase", WRONG)
def test_wrong_arguments(phrase):
    with pytest.raises((TypeError, ValueError), match=phrase):
        WRONG[phrase]()
