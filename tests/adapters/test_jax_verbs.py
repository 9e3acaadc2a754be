"""Inside `jax.jit` the verbs give the bits that they give outside."""

from functools import partial

import cases
import composed
import numpy as np
import pytest
from support import ROUNDOFF, assert_rows_close, assert_same_bits, get, put, strided, transposed

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, FP8_TENSOR, INT4, MXFP4, NVFP4
from cumoe.base.dtypes import BF16, E4M3, FP32, INT32
from cumoe.base.values import arrays
from cumoe.packing import nibbles

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402

from cumoe.interop import jax as cj  # noqa: E402

jax.config.update("jax_num_cpu_devices", 2)  # for sharding; JAX has not started while tests collect

SIZES = np.array([9, 0, 20, 5], INT32)
ROWS = 37  # so three are in no group

gpu_only = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def to_jax(device):
    """Copies a pytree of NumPy arrays to `device`, which becomes JAX's default."""
    try:
        place = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("this JAX has no CUDA")
    with jax.default_device(place):
        yield partial(jax.device_put, device=place)


def assert_same(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), arrays(want), strict=True):
        assert isinstance(ours, jax.Array)
        assert_same_bits(np.asarray(ours), theirs)


def test_values_are_pytrees_whose_leaves_are_their_arrays(rng):
    activation = cases.per_expert_activation(4)
    experts = cases.experts(rng, NVFP4, biases=True, activation=activation, input_scale=0.5)
    layer = cumoe.MoE(cumoe.Router(cases.matrix(rng, (4, 256)), 2), experts)
    leaves, tree = jax.tree.flatten(layer)
    assert list(map(id, leaves)) == list(map(id, arrays(layer)))
    assert jax.tree.structure(tree.unflatten([0] * len(leaves))) == tree
    assert jax.tree_util.keystr(jax.tree.leaves_with_path(experts)[0][0]) == ".gate.data"
    x = cases.matrix(rng, (3, 256))
    assert_same_bits(tree.unflatten(leaves)(x), layer(x))


@pytest.mark.parametrize("name", ["normed outputs", "norms with no weights", "by token id"])
def test_so_are_the_optional_parts(name):
    layer, inputs = composed.layer(name), composed.inputs(3)
    leaves, tree = jax.tree.flatten(layer)
    assert list(map(id, leaves)) == list(map(id, arrays(layer)))
    assert_same_bits(tree.unflatten(leaves)(*inputs), layer(*inputs))


def test_given_ids_and_a_norm_for_each_expert(device, to_jax, rng):
    def run(verbs, x, token_ids, experts, table):
        routing = verbs.route(x[:, : len(experts)], composed.K, ids=table, token_ids=token_ids)
        return verbs.moe(x, experts, *routing)

    experts = composed.layer("a norm for each expert").experts
    arguments = *composed.inputs(20), experts, composed.layer("by token id").router.table
    assert_same(jax.jit(partial(run, cj))(*to_jax(arguments)), run(cumoe, *put(arguments, device)))


def test_route(device, to_jax, rng):
    logits, bias = cases.matrix(rng, (ROWS, 16), FP32), cases.matrix(rng, (16,), FP32, 0.1)
    rule = {"k": 3, "score": "sigmoid", "n_groups": 4, "top_groups": 2, "scale": 2.5}
    got = jax.jit(lambda x, bias: cj.route(x, bias=bias, **rule))(*to_jax((logits, bias)))
    assert_same(got, cumoe.route(put(logits, device), bias=put(bias, device), **rule))


@pytest.mark.parametrize("format", [FP8_GROUP, FP8_TENSOR, INT4, MXFP4, NVFP4], ids=str)
def test_quantize(format, device, to_jax, rng):
    x = cases.matrix(rng, (2, ROWS, 256))
    got, want = jax.jit(lambda x: cj.quantize(x, format))(to_jax(x)), put(x, device)
    assert got.format == format
    assert_same(got, want := cumoe.quantize(want, format))
    assert_same(cumoe.dequantize(got), cumoe.dequantize(want))


def test_grouped_matmul_with_values_built_of_tracers(device, to_jax, rng):
    groups, live = cases.groups(SIZES, gap=2)
    a, w = cases.matrix(rng, (len(live), 256)), cases.matrix(rng, (4, 128, 256), FP8_BLOCK)
    bias = cases.matrix(rng, (4, 128))

    @jax.jit
    def run(a, codes, scale, starts, counts, bias):
        w, groups = (
            cj.build(cumoe.QArray, codes, scale, FP8_BLOCK),
            cj.build(cumoe.Groups, starts, counts),
        )
        return cj.matmul(cj.quantize(a, FP8_GROUP), w, groups, bias=bias, dtype=jnp.float32)

    got = run(*to_jax((a, w.data.view(E4M3), w.scale, groups.starts, groups.counts, bias)))
    a, w, groups, bias = put((a, w, groups, bias), device)
    want = cumoe.matmul(cumoe.quantize(a, FP8_GROUP), w, groups, bias=bias, dtype=FP32)
    assert_same_bits(np.asarray(got)[live], get(want)[live])
    assert not np.asarray(got)[~live].any()


@pytest.mark.parametrize("storage", [BF16, FP8_BLOCK, MXFP4], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, ROWS])
def test_moe(tokens, storage, device, to_jax, rng):
    options = {"act_format": None} if storage == MXFP4 else {}
    arguments = cases.problem(rng, storage, tokens, biases=True, **options)
    want = cumoe.moe(*put(arguments, device), expert_offset=1)
    assert_same(jax.jit(partial(cj.moe, expert_offset=1))(*to_jax(arguments)), want)
    assert_same(cj.moe(*to_jax(arguments), expert_offset=1), want)


def test_a_stack_of_layers_run_again_on_new_tokens(device, to_jax, rng):
    """On a GPU the unrolled program is long enough for XLA to capture it in a graph."""
    layers = [cases.experts(rng) for _ in range(6)]
    stack = to_jax(jax.tree.map(lambda *parts: np.stack(parts), *layers))

    def layer(verbs, x, experts):
        return verbs.moe(x, experts, *verbs.route(x[:, :4], 2))

    @partial(jax.jit, static_argnums=2)
    def model(x, stack, unroll):
        return jax.lax.scan(lambda x, e: (layer(cj, x, e), None), x, stack, unroll=unroll)[0]

    for unroll in (1, 6, 6, 6, 6):
        x = cases.matrix(rng, (ROWS, 256), size=2)
        got, want = model(to_jax(x), stack, unroll), put(x, device)
        for experts in layers:
            want = layer(cumoe, want, experts.to(device))
        assert_same(got, want)


@pytest.mark.parametrize("how", ["jit", "shard_map"])
def test_sharded_experts(how, rng):
    x, experts, ids, weights = cases.problem(rng, FP32)
    mesh, P = jax.sharding.Mesh(jax.devices("cpu"), "ranks"), jax.sharding.PartitionSpec

    def own_share(x, experts, ids, weights):
        first = len(experts) * jax.lax.axis_index("ranks")
        return jax.lax.psum(cj.moe(x, experts, ids - first, weights), "ranks")

    specs = P(), P("ranks"), P(), P()
    run = (
        cj.moe
        if how == "jit"
        else jax.shard_map(own_share, mesh=mesh, in_specs=specs, out_specs=P())
    )
    with jax.default_device(jax.devices("cpu")[0]):
        sharded = jax.device_put(experts, jax.sharding.NamedSharding(mesh, P("ranks")))
        got = jax.jit(run)(x, sharded, ids, weights)
    assert_rows_close(np.asarray(got), cumoe.moe(x, experts, ids, weights), 1e-6)


def test_vmap(device, to_jax, rng):
    logits = cases.matrix(rng, (3, ROWS, 8), FP32)
    ids, _ = jax.vmap(partial(cj.route, k=2))(to_jax(logits))
    assert_same(ids.reshape(-1, 2), cumoe.route(put(logits.reshape(-1, 8), device), 2)[0])


@pytest.mark.parametrize("row", ["mxfp4_x_bf16", "int4g64_zero_order_x_bf16", "fp8block_x_bf16"])
def test_packed_weights(row, device, to_jax, rng):
    gate, up, down = (
        cases.weights(rng, (4, 256, 256), cases.FORMAT_ROWS[row], 0.06) for _ in "gud"
    )
    x, routing = cases.matrix(rng, (ROWS, 256)), cases.routing(rng, ROWS, 4, 2)
    experts = cj.build(cumoe.Experts, *(cj.packed(cj.packed(to_jax(w))) for w in (gate, up, down)))
    got = jax.jit(cj.moe)(to_jax(x), experts, *to_jax(routing))
    assert_same(got, cumoe.moe(*put((x, cumoe.Experts(gate, up, down), *routing), device)))


@pytest.mark.parametrize("device", ["cpu"])
def test_a_packed_layout_reaches_the_verb(device, to_jax, monkeypatch, rng):
    """NumPy packs nothing, so a layout like a GPU's is put in its place."""
    a, w = cases.matrix(rng, (ROWS, 256)), cases.matrix(rng, (128, 256), INT4)
    order = rng.permutation(256).astype(INT32)
    scale = transposed(w.scale.astype(BF16), device)
    laid_out = cumoe.QArray(strided(w.data, device), scale, INT4, order=order)
    monkeypatch.setattr(cumoe.QArray, "packed", lambda _: laid_out)
    want, matmul, seen = cumoe.matmul(a, laid_out), cumoe.matmul, []
    monkeypatch.setattr(cumoe, "matmul", lambda *x, **k: seen.append(x[1]) or matmul(*x, **k))
    assert_same(jax.jit(cj.matmul)(to_jax(a), cj.packed(cj.packed(to_jax(w)))), want)
    assert [x.strides for x in arrays(seen[-1])] == [x.strides for x in arrays(laid_out)]
    with pytest.raises(ValueError, match="a leaf of a packed QArray was sliced"):
        cj.matmul(to_jax(a), jax.tree.map(lambda x: x[:256], cj.packed(to_jax(w))))


def test_tiled_codes_keep_their_values_on_the_way_to_numpy(to_jax, rng):
    a, w = cases.matrix(rng, (ROWS, 256)), cases.matrix(rng, (12, 256), MXFP4)
    parts = to_jax((nibbles.tile(w.data), w.scale))
    tiled = cj.build(cumoe.qarray.Packed, *parts, MXFP4, sides=w.shape)
    assert_same_bits(cumoe.matmul(a, jax.device_get(tiled)), cumoe.matmul(a, w))
    shapes = jax.tree.map(lambda x: np.array(x.shape), tiled)
    assert jax.tree.structure(shapes) == jax.tree.structure(tiled)


@pytest.mark.parametrize("storage", [BF16, INT4], ids=str)
@pytest.mark.parametrize("dtype", [None, FP32], ids=str)
def test_ragged_dot_is_that_of_lax(dtype, storage, to_jax, rng):
    lhs, w = cases.matrix(rng, (ROWS, 256)), cases.matrix(rng, (4, 128, 256), storage)
    rhs = (w if storage == BF16 else cumoe.dequantize(w)).swapaxes(1, 2)
    with jax.default_device(jax.devices("cpu")[0]):
        want = np.asarray(jax.lax.ragged_dot(lhs.astype(FP32), rhs.astype(FP32), SIZES))
    run = jax.jit(lambda *operands: cj.ragged_dot(*operands, "highest", dtype))
    got = np.asarray(run(*to_jax((lhs, rhs if storage == BF16 else w, SIZES))))
    assert got.dtype == (dtype or BF16)
    assert not want[SIZES.sum() :].any()
    decoded = 0 if storage == BF16 else ROUNDOFF[BF16]  # A GPU rounds decoded weights.
    assert_rows_close(got, want, ROUNDOFF[got.dtype] + decoded + 1e-5)


def test_ragged_dot_of_sizes_that_do_not_fit(to_jax, rng):
    lhs, rhs = to_jax((cases.matrix(rng, (ROWS, 256)), cases.matrix(rng, (4, 256, 128))))
    odd, meant = to_jax((np.array([9, -4, 2**31 - 1, 5], INT32), np.array([9, 0, 28, 0], INT32)))
    assert (cj.ragged_dot(lhs, rhs, odd) == cj.ragged_dot(lhs, rhs, meant)).all()


def test_a_gradient_is_refused(to_jax, rng):
    x, experts, ids, weights = to_jax(cases.problem(rng, BF16))

    def loss(x, stop=lambda x: x):
        return (x + cj.moe(stop(x), experts, ids, weights)).astype(FP32).sum()

    for gradient in (jax.grad(loss), jax.grad(jax.jit(loss)), jax.jit(jax.jacfwd(loss))):
        with pytest.raises(TypeError, match="moe: cumoe is for inference and has no gradient"):
            gradient(x)
    assert (jax.grad(loss)(x, jax.lax.stop_gradient) == 1).all()


BAD_CALLS = {
    "k is 9, but must be from 1 to 8": lambda x, w: cj.route(x, 9),
    "is w transposed": lambda x, w: cj.matmul(x, w[0]),
    "XLA provides all buffers": lambda x, w: cj.matmul(x, x, out=x),
    r"Experts: down is \[4, 8, 16\]": lambda x, w: cj.moe(
        x, cj.build(cumoe.Experts, w, w, w), x, x
    ),
    "kind is .* must be a class": lambda x, w: cj.build(dict),
    "inside jit, use cumoe.interop.jax": lambda x, w: cumoe.route(x, 2),
    "call this outside jit": lambda x, w: cj.packed(cj.quantize(w, MXFP4)),
    r"must be \[g=4, k=8, n\]": lambda x, w: cj.ragged_dot(x, w.mT, SIZES),
    r"must be \[g=4, n, k=8\]": lambda x, w: cj.ragged_dot(x, cj.quantize(w, MXFP4), SIZES),
    "group_sizes is float32": lambda x, w: cj.ragged_dot(x, w, SIZES.astype(FP32)),
    "not a valid Precision": lambda x, w: cj.ragged_dot(x, w, SIZES, "BF16_BF16_BF16"),
    "group_offset is not supported": lambda x, w: cj.ragged_dot(x, w, SIZES, group_offset=SIZES),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_errors_are_raised_while_tracing(message, to_jax):
    shapes = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((ROWS, 8), (4, 8, 16)))
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(BAD_CALLS[message], *shapes)


@gpu_only
def test_act_order_weights_must_be_packed(to_jax, rng):
    w = cases.weights(rng, (128, 256), cases.FORMAT_ROWS["int4g64_zero_order_x_bf16"])
    with pytest.raises(ValueError, match=r"cumoe\.interop\.jax\.packed"):
        cj.matmul(*to_jax((cases.matrix(rng, (ROWS, 256)), w)))


@gpu_only
def test_work_is_on_xlas_stream_and_buffers(device, to_jax, rng):
    import cupy

    x, *rest = arguments = cases.problem(rng, MXFP4, act_format=None)
    want = get(cumoe.moe(*put(arguments, device)))

    @jax.jit
    def run(x, ones, *rest):
        for _ in range(8):  # Work on any other stream would not wait for these.
            ones = ones @ ones / len(ones)
        return cj.moe(x * ones[0, 0].astype(x.dtype), *rest)

    inputs = to_jax((x, np.ones((4096, 4096), FP32), *rest))
    pool = cupy.cuda.MemoryPool()
    default = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(pool.malloc)  # for XLA's threads too
    try:
        assert_same(run(*inputs), want)
    finally:
        cupy.cuda.set_allocator(default)
    assert pool.total_bytes() == 0
