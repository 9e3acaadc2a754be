"""Wrong arguments raise before any launch, in one line that names the argument and the way out."""

from dataclasses import replace
from types import SimpleNamespace

import cases
import numpy as np
import pytest
from support import get, put

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, FP8_ROW, FP8_TENSOR, INT4, NVFP4, SWIGLU
from cumoe.base.dtypes import BF16, FP32, INT32, UINT8


@pytest.fixture
def a(device, rng):
    """Right arguments on `device`: 6 tokens of 256, and 2 of 4 experts of width 128."""
    x, experts, ids, weights = cases.problem(rng, BF16, 6)
    parts = {
        "x": x,
        "experts": experts,
        "ids": ids,
        "weights": weights,
        "plan": cumoe.plan(ids, 4),
        "q": cumoe.quantize(x, FP8_GROUP),
        "int4": cumoe.quantize(x, INT4),
        "nvfp4": cumoe.quantize(x, NVFP4),
        "router": cumoe.Router(x[:4], 2),
        "one": cases.experts(rng, count=1),
    }
    parts = {name: put(part, device) for name, part in parts.items()}

    def zeros(*shape, dtype=BF16):
        return put(np.zeros(shape, dtype), device)

    def moe(**changes):
        names = "x", "experts", "ids", "weights"
        return cumoe.moe(**{name: parts[name] for name in names} | changes)

    def layer(**options):
        return cumoe.MoE(parts["router"], parts["experts"], **options)

    return SimpleNamespace(**parts, zeros=zeros, moe=moe, layer=layer)


WRONG_TYPES = {
    "quantize: x is a list": lambda a: cumoe.quantize([[1.0]], FP8_ROW),
    "quantize: x is int32; convert it to bfloat16": lambda a: cumoe.quantize(a.ids, FP8_ROW),
    "quantize: format is a str, but must be a cumoe.Format": lambda a: cumoe.quantize(a.x, "fp8"),
    "quantize: out is a ndarray": lambda a: cumoe.quantize(a.x, FP8_ROW, out=a.zeros(6, 256)),
    "dequantize: q is a ndarray": lambda a: cumoe.dequantize(a.x),
    "dequantize: dtype is int32": lambda a: cumoe.dequantize(a.q, np.int32),
    "dequantize: dtype is 'bf16'": lambda a: cumoe.dequantize(a.q, "bf16"),
    "route: k is 2.0, but must be an integer": lambda a: cumoe.route(a.x, 2.0),
    "route: normalize is 'no'": lambda a: cumoe.route(a.x, 2, normalize="no"),
    "route: out must be a tuple": lambda a: cumoe.route(a.x, 2, out=a.ids),
    "route: out[0] is float32": lambda a: cumoe.route(a.x, 2, out=(a.weights, a.ids)),
    "plan: ids is float32; convert it to int32 or int64": lambda a: cumoe.plan(a.weights, 4),
    "dispatch: plan is a Groups": lambda a: cumoe.dispatch(a.x, a.plan.groups),
    "matmul: groups is a Plan": lambda a: cumoe.matmul(a.x, a.experts.up, a.plan),
    "activate: gate is float32": lambda a: cumoe.activate(a.weights, a.zeros(6, 2), SWIGLU),
    "activate: activation is a str": lambda a: cumoe.activate(a.x, a.x, "swiglu"),
    "moe: experts is a ndarray": lambda a: a.moe(experts=a.x),
    "moe: ids is float32": lambda a: a.moe(ids=a.weights, weights=a.ids),
    "moe: workspace is bfloat16": lambda a: a.moe(workspace=a.zeros(99)),
    "moe: out is bfloat16; convert it to float32": (
        lambda a: a.moe(dtype=FP32, out=a.zeros(6, 256))
    ),
    "QArray: data is bfloat16": lambda a: cumoe.QArray(a.x, a.q.scale, FP8_GROUP),
    "QArray: scale is float32; convert it to uint8 or float8_e4m3fn": (
        lambda a: replace(a.nvfp4, scale=a.zeros(6, 16, dtype=FP32))
    ),
    "QArray: zero is int32": lambda a: replace(a.int4, zero=a.ids),
    "QArray: cannot index": lambda a: a.q[0],
    "Experts: up is uint8; give codes their scales with cumoe.QArray": (
        lambda a: replace(a.experts, up=a.zeros(4, 128, 256, dtype=UINT8))
    ),
    "Experts: weight_on_input is 1": lambda a: replace(a.experts, weight_on_input=1),
    "MoE: router is a ndarray": lambda a: cumoe.MoE(a.x, a.experts),
    "MoE: x is a QArray": lambda a: a.layer()(a.q),
}

WRONG_VALUES = {
    "quantize: x is [256], but must be [..., N, K]": lambda a: cumoe.quantize(a.x[0], FP8_ROW),
    "quantize: scale is 0, but must be positive": lambda a: cumoe.quantize(a.x, FP8_ROW, scale=0),
    "quantize: scale is [6], but must broadcast to [6, 1]": (
        lambda a: cumoe.quantize(a.x, FP8_ROW, scale=a.zeros(6))
    ),
    "quantize: out is in FP8_GROUP": lambda a: cumoe.quantize(a.x, FP8_ROW, out=a.q),
    "quantize: with groups, x is [4, 128, 256]": (
        lambda a: cumoe.quantize(a.experts.up, FP8_ROW, groups=a.plan.groups)
    ),
    "quantize: INT4 packs two codes to a byte": lambda a: cumoe.quantize(a.x[:, 1:], INT4),
    "NVFP4 takes a static scale as outer_scale=": lambda a: cumoe.quantize(a.x, NVFP4, scale=1),
    "INT4 takes a static scale as scale=": lambda a: cumoe.quantize(a.x, INT4, outer_scale=1),
    "quantize: outer_scale is [6, 1], but must broadcast to [1, 1]": (
        lambda a: cumoe.quantize(a.x, NVFP4, outer_scale=a.zeros(6, 1))
    ),
    "quantize: out needs an outer_scale": (
        lambda a: cumoe.quantize(a.x, NVFP4, out=replace(a.nvfp4, outer_scale=None))
    ),
    "quantize: out.zero is set": (
        lambda a: cumoe.quantize(a.x, INT4, out=replace(a.int4, zero=a.zeros(6, 2)))
    ),
    "route: logits is [256], but must be [T, E]": lambda a: cumoe.route(a.x[0], 2),
    "route: k is 257, but must be from 1 to 256": lambda a: cumoe.route(a.x, 257),
    "route: score is 'relu'; known: softmax, sigmoid": lambda a: cumoe.route(a.x, 2, score="relu"),
    "route: bias is [6], but must be [E=256]": lambda a: cumoe.route(a.x, 2, bias=a.zeros(6)),
    "route: n_groups is 3, but must divide": lambda a: cumoe.route(a.x, 2, n_groups=3),
    "route: top_groups is 2": lambda a: cumoe.route(a.x, 2, top_groups=2),
    "keeps only 8 experts; raise top_groups": lambda a: cumoe.route(a.x, 9, n_groups=32),
    "use group_score='max'": lambda a: cumoe.route(a.weights, 1, n_groups=2),
    "route: scale is nan": lambda a: cumoe.route(a.x, 2, scale=np.nan),
    "plan: num_experts is 0": lambda a: cumoe.plan(a.ids, 0),
    "plan: give align or capacity": lambda a: cumoe.plan(a.ids, 4, align=8, capacity=8),
    "plan: this takes 4294967296 rows": lambda a: cumoe.plan(a.ids, 4, capacity=2**30),
    "dispatch: x is [5, 256], but must be [T=6, H]": lambda a: cumoe.dispatch(a.x[1:], a.plan),
    "route: scale is 1e+60, which is outside": lambda a: cumoe.route(a.x, 2, scale=1e60),
    "dispatch: x is in FP8_BLOCK": lambda a: cumoe.dispatch(
        cumoe.QArray(a.q.data, a.q.scale[:1], FP8_BLOCK), a.plan
    ),
    "dispatch: x is packed, or has zero points": (
        lambda a: cumoe.dispatch(replace(a.int4, zero=a.zeros(6, 2)), a.plan)
    ),
    "combine: y is [6, 256], but must be [R=12, H]": (
        lambda a: cumoe.combine(a.x, a.plan, a.weights)
    ),
    "a has 256 columns, but w is [256, 6]. Weights are [..., N, K]: is w transposed?": (
        lambda a: cumoe.matmul(a.x, a.x.T)
    ),
    "[R, K] and [E, N, K] with groups": lambda a: cumoe.matmul(a.x, a.experts.up),
    "with groups, w is [1, 128, 256], but must be [E=4, N, K]": (
        lambda a: cumoe.matmul(a.zeros(12, 256), a.one.up, a.plan.groups)
    ),
    "matmul: a has 6 rows, but groups are for 12": (
        lambda a: cumoe.matmul(a.x, a.experts.up, a.plan.groups)
    ),
    "quantize: x has 6 rows": lambda a: cumoe.quantize(a.x, FP8_ROW, groups=a.plan.groups),
    "activate: up has 6 rows": lambda a: cumoe.activate(a.x, a.x, SWIGLU, groups=a.plan.groups),
    "route: out overlaps out": lambda a: cumoe.route(a.x, 2, out=(a.ids, a.ids.view(FP32))),
    "moe: workspace overlaps x": lambda a: a.moe(
        x=(big := a.zeros(2**14, 256))[:6], workspace=big.view(UINT8).ravel()
    ),
    "Activation: limit is -1": lambda a: cumoe.Activation(limit=-1),
    "Activation: alpha is nan": lambda a: cumoe.Activation(alpha=np.nan),
    "matmul: w is [0, 256]": lambda a: cumoe.matmul(a.x, a.x[:0]),
    "matmul: bias is [5], but must be [N=6]": lambda a: cumoe.matmul(a.x, a.x, bias=a.zeros(5)),
    "activate: gate is [5, 256]": lambda a: cumoe.activate(a.x[1:], a.x, SWIGLU),
    "so pass format=": lambda a: cumoe.activate(a.x, a.x, SWIGLU, scale=1.0),
    "so pass groups=": lambda a: cumoe.activate(a.x, a.x, cumoe.Activation(limit=a.zeros(4))),
    "moe: x is [6, 255], but must be [T, H=256]": lambda a: a.moe(x=a.x[:, 1:]),
    "moe: ids is [5, 2], but must be [T=6, k]": lambda a: a.moe(ids=a.ids[1:]),
    "moe: weights is [6, 1], but must be [T=6, k=2]": lambda a: a.moe(weights=a.weights[:, 1:]),
    "moe: expert_offset is -1": lambda a: a.moe(expert_offset=-1),
    "moe: give expert_offset or expert_map": lambda a: a.moe(expert_offset=1, expert_map=a.ids[0]),
    "moe: out is [6, 128], but the result is [6, 256]": lambda a: a.moe(out=a.zeros(6, 128)),
    "moe: out is a strided view": lambda a: a.moe(out=a.zeros(6, 512)[:, ::2]),
    "moe: out overlaps x": lambda a: a.moe(out=a.x),
    "moe: workspace is a strided view": lambda a: a.moe(workspace=a.zeros(99, dtype=UINT8)[::2]),
    "batch_invariant cannot hold": lambda a: a.moe(
        experts=replace(a.experts, act_format=FP8_TENSOR), batch_invariant=True
    ),
    "moe: tokens share dynamic scales in NVFP4": lambda a: a.moe(
        experts=replace(a.experts, act_format=NVFP4, input_scale=1), batch_invariant=True
    ),
    "workspace_size: tokens is -1": lambda a: cumoe.workspace_size(a.experts, -1, 2),
    "Format: block is (0, 128)": lambda a: cumoe.Format("e4m3", (0, 128)),
    "in FP8_ROW needs [6, 1]": lambda a: cumoe.QArray(a.q.data, a.q.scale, FP8_ROW),
    "Format: element is 'fp4'; known: e4m3": lambda a: cumoe.Format("fp4", (1, 32)),
    "Format: scale is 'ue8m0'; known: float32": lambda a: cumoe.Format("e2m1", (1, 32), "ue8m0"),
    "QArray: zero is for integer codes": lambda a: replace(a.q, zero=a.zeros(6, 2)),
    "QArray: zero is [6, 1]": lambda a: replace(a.int4, zero=a.zeros(6, 1)),
    "QArray: outer_scale is [6], but must broadcast to [6, 1]": (
        lambda a: replace(a.q, outer_scale=a.zeros(6))
    ),
    "QArray: group_index is [128]": (
        lambda a: replace(a.int4, group_index=a.zeros(128, dtype=INT32))
    ),
    "give group_index or order": lambda a: replace(a.int4, group_index=a.ids, order=a.ids),
    "columns 1:256:1 split bytes": lambda a: a.int4[:, 1:],
    "Experts: input_scale is for quantized": lambda a: replace(a.experts, input_scale=1),
    "Experts: hidden_scale is [4], but all experts share one": (
        lambda a: replace(a.experts, act_format=FP8_TENSOR, hidden_scale=a.zeros(4))
    ),
    "Experts: input_scale is 0": lambda a: replace(a.experts, act_format=NVFP4, input_scale=0),
    "Activation: 'geglu' has no limit": lambda a: cumoe.Activation("geglu", limit=7),
    "Experts: down is [4, 128, 256], but must be [E=4, H=256, I=128]": (
        lambda a: replace(a.experts, down=a.experts.up)
    ),
    "did you mean up_bias?": lambda a: replace(a.experts, gate=None, gate_bias=a.zeros(4, 128)),
    "Router: k is 5, but must be from 1 to 4": lambda a: replace(a.router, k=5),
    "Router: linear_bias is [5]": lambda a: replace(a.router, linear_bias=a.zeros(5)),
    "MoE: router.weight is [4, 128]": lambda a: cumoe.MoE(cumoe.Router(a.x[:4, :128], 2), a.one),
    "MoE: shared.up is [4, 128, 256], but must be [E=1": lambda a: a.layer(shared=a.experts),
    "pass shared=": lambda a: a.layer(shared_gate=a.x[:1]),
    "ids 0 to 3, but the router has only 3": lambda a: a.layer(identity_experts=1),
    "MoE: expert_map is [2], but must be [ids=4]": lambda a: a.layer(expert_map=a.ids[0]),
    "MoE: x is [256, 6], but must be [..., H=256]": lambda a: a.layer()(a.x.T),
    "device is 'gpu'": lambda a: a.q.to("gpu"),
}


def assert_raises(kind, phrase, call):
    with pytest.raises(kind) as caught:
        call()
    assert phrase in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("phrase", WRONG_TYPES)
def test_wrong_type(phrase, a):
    assert_raises(TypeError, phrase, lambda: WRONG_TYPES[phrase](a))


@pytest.mark.parametrize("phrase", WRONG_VALUES)
def test_wrong_value(phrase, a):
    assert_raises(ValueError, phrase, lambda: WRONG_VALUES[phrase](a))


def test_read_only_out():
    out = np.zeros((2, 2), FP32)
    out.flags.writeable = False
    assert_raises(ValueError, "read-only", lambda: cumoe.matmul(np.eye(2), np.eye(2), out=out))


def test_an_order_that_repeats_a_column():
    q, order = cumoe.quantize(np.eye(2), INT4), np.zeros(2, INT32)
    assert_raises(ValueError, "each of the 2 columns once", lambda: replace(q, order=order))


def test_a_gpu_that_is_not_there():
    q = cumoe.quantize(np.eye(2), FP8_ROW)
    assert_raises(OSError, "cumoe info", lambda: q.to("cuda:99"))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
class TestOnGpu:
    def test_mixed_devices(self, a):
        assert_raises(ValueError, "but ids is on cpu", lambda: a.moe(ids=get(a.ids)))
        assert_raises(ValueError, "MoE: x is on cpu", lambda: a.layer()(get(a.x)))
        assert_raises(ValueError, "up is on cpu", lambda: replace(a.experts, up=get(a.experts.up)))
        out = a.zeros(6, 2, dtype=INT32), get(a.weights)
        assert_raises(ValueError, "out[1] is on cpu", lambda: cumoe.route(a.x, 2, out=out))

    def test_a_pair_with_no_kernel_lists_those_with_one(self, a):
        odd_blocks = cumoe.QArray(a.q.data, a.zeros(6, 7), cumoe.Format("e4m3", (1, 40)))
        listed = "by weights in bfloat16, float16 or a Format of e4m3"
        assert_raises(TypeError, listed, lambda: cumoe.matmul(a.x, odd_blocks))

    def test_what_the_kernels_lack_raises_before_any_launch(self, a):
        floats = a.zeros(6, 256, dtype=FP32)
        odd_blocks = cumoe.QArray(a.q.data, a.zeros(6, 7), cumoe.Format("e4m3", (1, 40)))
        calls = [
            lambda: cumoe.matmul(floats, floats),
            lambda: cumoe.matmul(a.x, odd_blocks),
            lambda: cumoe.route(floats, 2, n_groups=64),
            lambda: cumoe.Router(a.experts.down[0], 2, n_groups=64)(a.x[:, :128]),
            lambda: a.moe(x=floats),
            lambda: a.moe(workspace=a.zeros(16, dtype=UINT8)),
            lambda: a.layer()(floats),
        ]
        for call in calls:
            with cumoe.trace() as launches, pytest.raises((TypeError, ValueError)):
                call()
            assert launches == []
