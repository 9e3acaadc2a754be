"""Arrays that are huge, dirty, strided, misaligned, shared or another framework's."""

import fcntl
import gc
from dataclasses import replace
from functools import partial

import cases
import formulas
import numpy as np
import pytest
from cases import Row
from paths import (
    LOOPS,
    NATIVE,
    assert_layer,
    check,
    every_loop,
    every_size,
    filled,
    fused,
    layer_of,
    problem,
    result_type,
    results,
    stages,
    tokens_for,
    weights_of,
)
from support import assert_same_bits, put, strided, transposed, wide

import cumoe
from cumoe import FP8_GROUP, MXFP4, SWIGLU
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32, INT32, UINT8
from cumoe.base.values import arrays, map_arrays
from cumoe.interop.core import dlpack


@pytest.fixture
def much_memory(device, tmp_path_factory):
    """Parallel workers take turns with a GPU's memory, and give it back afterwards."""
    if device == "cpu":
        yield
        return
    import cupy

    with (tmp_path_factory.getbasetemp().parent / "cumoe-much-memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if cupy.cuda.runtime.memGetInfo()[0] < 16 * 2**30:
            pytest.skip("needs 16 GB of free GPU memory")
        yield
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@every_loop
def test_rows_whose_offsets_pass_2_to_the_31(row, much_memory, rng):
    """Every token takes all 8 experts, so the last tokens have the last of 320,000 rows."""
    import cupy

    few = problem(rng, row, 100, 8, count=8, hidden=7168)
    want, (x, experts, ids, weights) = formulas.moe(*few), put(few, "cuda")
    ids, weights = (cupy.tile(part, (400, 1)) for part in (ids, weights))
    x = cupy.tile(x.view(np.uint16), (400, 1)).view(BF16)

    def stepwise():
        plan, format = cumoe.plan(ids, 8), row.act_format
        rows = cumoe.dispatch(x if format is None else cumoe.quantize(x, format), plan)
        gate, up = (cumoe.matmul(rows, w, plan.groups) for w in (experts.gate, experts.up))
        hidden = cumoe.activate(gate, up, SWIGLU, groups=plan.groups, format=format)
        return cumoe.combine(cumoe.matmul(hidden, experts.down, plan.groups), plan, weights)

    for run in (partial(cumoe.moe, x, experts, ids, weights), stepwise):
        y = run()
        for rows in (y[:100], y[-100:]):
            assert_layer(rows, want, row.act_format)
        cupy.get_default_memory_pool().free_all_blocks()


@every_loop
def test_the_last_expert_of_a_stack_of_over_4_gb(row, device, much_memory, rng):
    """The other experts are zeros, which NumPy never touches and so takes no memory for."""
    last = weights_of(rng, row, (1, 2048, 2048))
    count = 2**32 // next(arrays(last)).nbytes + 2

    def stacked(part):
        stack = dlpack.namespace(part).zeros((count, *part.shape[1:]), part.dtype)
        stack[-1:] = part
        return stack

    stack = map_arrays(stacked, put(last, device))
    stack = stack.packed() if isinstance(stack, cumoe.QArray) else stack
    alone, experts = (cumoe.Experts(w, w, w, act_format=row.act_format) for w in (last, stack))
    x, ids = tokens_for(rng, row, alone, 20), np.zeros((20, 1), INT32)
    want = formulas.moe(x, alone, ids, weights := np.ones((20, 1), FP32))
    for n in (20,) if device == "cpu" else (2, 20):
        for got in results(device, x[:n], experts, ids[:n] + count - 1, weights[:n]):
            assert_layer(got, want[:n], row.act_format)


@every_loop
@pytest.mark.parametrize("layout", [{"capacity": 64}, {"align": 64}], ids=str)
def test_dirty_padding_changes_no_bit_of_a_live_row(layout, row, device, rng):
    arguments = problem(rng, row, 3, 1, count=1)
    clean, dirty = (stages(device, *arguments, fill=fill, **layout) for fill in (0, -1))
    assert (clean.plan.slots >= 0).tolist() == [True] * 3 + [False] * 61
    for got, want in zip(arrays(dirty[1:]), arrays(clean[1:]), strict=True):
        assert_same_bits(got[:3], want[:3])
        assert (got[3:].view(np.int8) == -1).all()
    assert_layer(dirty.result, formulas.moe(*arguments), row.act_format)


@every_loop
@every_size
def test_dirty_scratch_and_unrouted_tokens_change_no_bit(tokens, row, device, rng):
    x, experts, ids, weights = problem(rng, row, tokens)
    ids[1::2] = -1
    clean = fused(device, x, experts, ids, weights, fill=0)
    x[1::2] = weights[1::2] = np.nan
    assert_same_bits(fused(device, x, experts, ids, weights, fill=-1), clean)
    assert wide(clean[::2]).any(1).all()


def test_logits_and_ids_that_are_columns_of_wider_arrays(device, rng):
    x, experts, _, _ = problem(rng, LOOPS["shared"], count=60, inner=64)
    logits = filled((20, 64), FP32, device, -1)
    logits[:, :60] = put(rng.standard_normal((20, 60), FP32), device)
    routing = cumoe.route(logits[:, :60], 6)
    for got, want in zip(routing, cumoe.route(logits[:, :60].copy(), 6), strict=True):
        assert_same_bits(got, want)
    views = [part[:, 1::2] for part in routing]
    copies = [part.copy() for part in views]
    for got, want in zip(*(results(device, x, experts, *r) for r in (views, copies)), strict=True):
        assert_same_bits(got, want)
    check(device, x, experts, *views)


@pytest.mark.parametrize("row", [*LOOPS.values(), Row(FP16, FP16)], ids=[*LOOPS, "fp16"])
@pytest.mark.parametrize("layout", [strided, transposed])
def test_misaligned_or_transposed_arrays(layout, row, device, rng):
    """`strided` views start at element 1. NumPy's own sums depend on the strides."""
    arguments = problem(rng, row, inner=100)
    views = map_arrays(partial(layout, device=device), arguments)
    check(device, *views, paths=NATIVE)
    if device == "cuda":
        assert_same_bits(fused(device, *views), fused(device, *arguments))


@pytest.mark.gpu
@every_loop
def test_transposed_weights_are_copied_once_and_not_in_each_call(row, rng):
    import cupy

    x, experts, ids, weights = problem(rng, row)
    want = formulas.moe(x, experts, ids, weights)
    experts = map_arrays(partial(transposed, device="cuda"), experts)
    x, ids, weights = put((x, ids, weights), "cuda")
    out, workspace = cupy.empty_like(x), cupy.empty(cumoe.workspace_size(experts, 20, 2), UINT8)
    with cupy.cuda.using_allocator(lambda size: pytest.fail(f"{size} bytes were allocated")):
        cumoe.moe(x, experts, ids, weights, out=out, workspace=workspace)
    assert_layer(out, want, row.act_format)


@every_loop
@every_size
def test_inputs_are_left_alone_and_no_output_may_overlap_them(tokens, row, device, rng):
    layer = layer_of(rng, row)
    arguments = tokens_for(rng, row, layer.experts, tokens), layer.experts
    arguments += cases.routing(rng, tokens, 4, 2)
    x, experts, ids, weights = there = put(map_arrays(np.copy, arguments), device)
    check(device, *there)
    layer = replace(layer.to(device), experts=experts)
    layer(x)
    for call in (partial(layer, x), partial(cumoe.moe, x, experts, ids, weights)):
        with pytest.raises(ValueError, match="out overlaps x"):
            call(out=x)
    for got, want in zip(arrays(there), arrays(arguments), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("format", "name"), [(FP8_GROUP, "float8_e4m3fn"), (MXFP4, "float4_e2m1fn_x2")], ids=str
)
def test_narrow_types_cross_dlpack_with_no_copy(format, name, device, torch, to_torch, rng):
    x = cases.matrix(rng, (20, 256))
    want, tensor = cumoe.quantize(x, format), to_torch(x)
    codes = torch.zeros(want.data.shape, dtype=torch.uint8, device=device)
    codes = codes.view(getattr(torch, name))
    out = cumoe.QArray(codes, to_torch(np.zeros_like(want.scale)), format)
    assert cumoe.quantize(tensor, format, out=out).data.data_ptr() == codes.data_ptr()
    assert_same_bits(codes.view(torch.uint8), want.data)
    assert_same_bits(cumoe.dequantize(out, torch.bfloat16), cumoe.dequantize(want, BF16))


def test_moe_reads_torchs_fp8_weights_and_refuses_a_type_it_does_not_know(
    device, torch, to_torch, rng
):
    x, experts, ids, weights = arguments = problem(rng, LOOPS["promoted"])
    parts = (
        cumoe.QArray(to_torch(w.data.view(E4M3)), to_torch(w.scale), w.format)
        for w in (experts.gate, experts.up, experts.down)
    )
    experts = cumoe.Experts(*parts, act_format=FP8_GROUP)
    dtype, (x, ids, weights) = result_type(device, x), to_torch((x, ids, weights))
    got = cumoe.moe(x, experts, ids, weights, dtype=dtype)
    assert_same_bits(got, fused(device, *arguments))
    unknown = x.view(torch.float8_e4m3fnuz)[:, :256]
    with pytest.raises(TypeError, match=r"moe: x .* dtype torch\.float8_e4m3fnuz"):
        cumoe.moe(unknown, experts, ids, weights)


@pytest.mark.gpu
@pytest.mark.parametrize("wrong", [256, 2**31 - 1, -(2**31)])
def test_an_act_order_that_is_made_on_a_gpu_leads_outside_no_array(wrong, rng):
    """An index outside counts as the last, and `dequantize` leaves out a column with no place."""
    w, a = cases.matrix(rng, (72, 256), cumoe.INT4), cases.matrix(rng, (21, 256))
    columns = np.arange(256, dtype=np.int32)

    def on_gpu(name, index):
        return replace(put(w, "cuda"), **{name: put(np.where(columns < 255, index, wrong), "cuda")})

    want = cumoe.dequantize(w)
    assert_same_bits(cumoe.dequantize(on_gpu("group_index", columns // 128)), want)
    assert_same_bits(cumoe.dequantize(on_gpu("order", columns))[:, :255], want[:, :255])
    got = cumoe.matmul(put(a, "cuda"), on_gpu("order", columns))
    assert_same_bits(got, cumoe.matmul(*put((a, replace(w, order=columns)), "cuda")))
