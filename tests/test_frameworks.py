"""Tensors of torch, JAX and any other DLPack producer go in with no copy, and come back in kind."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import cases
import numpy as np
import pytest
from support import assert_same_bits, bits, get, put

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32
from cumoe.base.values import arrays, map_arrays
from cumoe.interop.core import dlpack

bf16_and_fp8 = pytest.mark.parametrize("storage", [BF16, FP8_BLOCK], ids=str)
every_dtype = pytest.mark.parametrize("dtype", [BF16, E4M3, FP16, FP32], ids=str)


def address(x):
    return x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr


def a_layer(rng, storage, router_type=BF16):
    return cumoe.MoE(
        cumoe.Router(cases.matrix(rng, (4, 256), router_type, 0.1), 2),
        cases.experts(rng, storage),
        shared=cases.experts(rng, storage, count=1),
    )


@every_dtype
def test_torch_tensors_are_viewed_and_exported_in_place(dtype, torch, to_torch, rng):
    x = cases.matrix(rng, (6, 16), dtype)
    tensor = to_torch(x)[1:, 4:]
    view = dlpack.view(tensor)
    assert (view.dtype, address(view)) == (dtype, tensor.data_ptr())
    assert_same_bits(view.view(f"u{x.itemsize}"), x[1:, 4:])
    back = dlpack.export(view, tensor)
    assert (back.dtype, back.data_ptr()) == (tensor.dtype, tensor.data_ptr())


@bf16_and_fp8
@pytest.mark.parametrize("tokens", [0, 37])
def test_moe_on_torch(tokens, storage, device, torch, to_torch, rng):
    arguments = cases.problem(rng, storage, tokens)
    y = cumoe.moe(*to_torch(arguments))
    assert (y.dtype, y.device.type) == (torch.bfloat16, device)
    assert_same_bits(y, cumoe.moe(*put(arguments, device)))


@pytest.mark.parametrize("tokens", [0, 37])
def test_each_step_returns_torch_tensors(tokens, device, torch, to_torch, rng):
    def steps(x, logits, w):
        ids, weights = cumoe.route(logits, 2)
        plan = cumoe.plan(ids, 4)
        rows = cumoe.dispatch(cumoe.quantize(x, FP8_GROUP), plan)
        y = cumoe.matmul(rows, w, plan.groups)
        y = cumoe.activate(y[:, :128], y[:, 128:], cumoe.SWIGLU)
        return ids, plan, rows, cumoe.dequantize(rows), cumoe.combine(y, plan, weights)

    arguments = (
        cases.matrix(rng, (tokens, 256)),
        cases.matrix(rng, (tokens, 4), FP32),
        cases.matrix(rng, (4, 256, 256), FP8_BLOCK),
    )
    results = steps(*to_torch(arguments)), steps(*put(arguments, device))
    for got, want in zip(*map(arrays, results), strict=True):
        assert isinstance(got, torch.Tensor)
        assert_same_bits(got, want)


def test_torch_fp8_weights_are_not_copied(torch, to_torch, rng):
    q = cases.matrix(rng, (2, 256, 128), FP8_BLOCK)
    data = to_torch(q.data.view(E4M3))
    up = cumoe.QArray(data, to_torch(q.scale), FP8_BLOCK)[:, 128:]
    assert (up.data.dtype, up.data.data_ptr()) == (torch.uint8, data[:, 128:].data_ptr())
    assert up.packed() is up
    assert_same_bits(cumoe.dequantize(up, torch.bfloat16), cumoe.dequantize(q[:, 128:], BF16))


def test_torch_parameters_are_read_where_they_lie(torch, to_torch, rng):
    x, experts, ids, weights = to_torch(cases.problem(rng, BF16))
    experts = map_arrays(torch.nn.Parameter, experts)
    assert cumoe.moe(x, experts, ids, weights).any()
    experts.down.data.zero_()
    assert not cumoe.moe(x, experts, ids, weights).any()


def test_a_copy_reads_its_own_tensors(to_torch, rng):
    x, experts, ids, weights = to_torch(cases.problem(rng, BF16))
    want = cumoe.moe(x, experts, ids, weights)
    copy = deepcopy(experts)
    copy.down.zero_()
    assert not cumoe.moe(x, copy, ids, weights).any()
    assert_same_bits(cumoe.moe(x, experts, ids, weights), want)


def test_a_call_from_a_new_thread(to_torch, rng):
    layer, x = to_torch((a_layer(rng, BF16), cases.matrix(rng, (37, 256))))
    want = layer(x)
    with ThreadPoolExecutor() as pool:
        assert_same_bits(pool.submit(layer, x).result(), want)


def test_the_callers_own_out_comes_back(torch, to_torch, rng):
    x, experts, ids, weights = to_torch(cases.problem(rng, BF16))
    out = torch.full_like(x, torch.nan)
    size = cumoe.workspace_size(experts, *ids.shape)
    workspace = torch.empty(size, dtype=torch.uint8, device=x.device)
    assert cumoe.moe(x, experts, ids.long(), weights, workspace=workspace, out=out) is out
    assert torch.equal(out, cumoe.moe(x, experts, ids, weights))


@pytest.mark.parametrize("router_type", [BF16, FP32], ids=str)
def test_a_layer_answers_in_the_framework_of_its_input(router_type, device, torch, to_torch, rng):
    layer, x = a_layer(rng, BF16, router_type), cases.matrix(rng, (2, 3, 256))
    want = layer.to(device)(put(x, device))
    for weights in (layer.to(device), to_torch(layer)):
        for there in (put(x, device), to_torch(x)):
            got = weights(there)
            assert type(got) is type(weights.route(there)[0]) is type(there)
            assert_same_bits(got, want)


def test_a_dtype_that_cumoe_does_not_know(torch, device):
    x = torch.zeros(2, 2, dtype=torch.uint8, device=device).view(torch.float8_e4m3fnuz)
    with pytest.raises(TypeError, match=r"does not know the dtype torch\.float8_e4m3fnuz"):
        cumoe.quantize(x, FP8_GROUP)


UNREADABLE = {
    "to_dense": lambda torch, x: x.to_sparse(),
    "device meta": lambda torch, x: x.to("meta"),
    "nested": lambda torch, x: torch.nested.as_nested_tensor(list(x), layout=torch.jagged),
    "resolve_neg": lambda torch, x: torch.complex(x, x).conj().imag,
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_tensor_that_is_no_array_is_refused_by_name(cause, torch, to_torch, rng):
    x, experts, ids, weights = to_torch(cases.problem(rng, BF16))
    layer = cumoe.MoE(cumoe.Router(x[:4], 2), experts)

    def spoil(tensor):
        return UNREADABLE[cause](torch, tensor.float())

    calls = {
        "moe: x": lambda: cumoe.moe(spoil(x), experts, ids, weights),
        "moe: weights": lambda: cumoe.moe(x, experts, ids, weights=spoil(weights)),
        "quantize: x": lambda: cumoe.quantize(spoil(x), FP8_GROUP),
        "Experts: down": lambda: cumoe.Experts(None, experts.up, spoil(experts.down)),
        "Router: weight": lambda: cumoe.Router(spoil(x), 2),
        "MoE: x": lambda: layer(spoil(x)),
    }
    for name, call in calls.items():
        with pytest.raises(TypeError, match=f"^{name} cannot be read: .*{cause}"):
            call()


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("device", ["cpu"])
def test_a_fake_tensor_is_refused(torch):
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(4, 128)
    with pytest.raises(TypeError, match="quantize: x cannot be read"):
        cumoe.quantize(x, FP8_GROUP)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_work_follows_torchs_stream_and_allocator(device, torch, to_torch, rng):
    import cupy

    x, *rest = to_torch(cases.problem(rng, BF16))
    want = cumoe.moe(x, *rest)
    torch.cuda.synchronize()
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(100_000_000)  # Work on any other stream would read the zeros.
        late.copy_(x)
        got = cumoe.moe(late, *rest)
        del late
    torch.cuda.synchronize()
    assert torch.equal(got, want)
    assert pool.total_bytes() == before


@bf16_and_fp8
def test_jax(storage, device, rng):
    jax = pytest.importorskip("jax")
    try:
        place = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("this JAX has no CUDA")
    layer, x = a_layer(rng, storage), cases.matrix(rng, (9, 256))
    there, x_there = map_arrays(lambda array: jax.device_put(array, place), (layer, x))
    y = there(x_there)
    assert isinstance(y, jax.Array)
    assert_same_bits(np.asarray(y), layer.to(device)(put(x, device)))

    codes = jax.device_put(bits(x)[:, :128].astype(np.uint8).view(E4M3), place)
    assert address(dlpack.view(codes)) == codes.unsafe_buffer_pointer()
    q = cumoe.QArray(codes, jax.device_put(np.ones((9, 1), FP32), place), FP8_GROUP)
    assert_same_bits(np.asarray(q.data), np.asarray(codes))


class Bare:
    """A tensor that has DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_a_tensor_of_no_known_framework_gets_our_arrays_back(device, rng):
    logits = put(cases.matrix(rng, (9, 8), FP32), device)
    ids, _ = cumoe.route(Bare(logits), 2)
    assert type(ids) is type(logits)
    assert_same_bits(ids, get(cumoe.route(logits, 2)[0]))
