"""The optional parts of a layer: projections, norms, a table of ids and routed shared experts."""

import math
import pickle
from dataclasses import replace

import cases
import composed
import formulas
import numpy as np
import pytest
from composed import EXPERTS, HIDDEN, LATENT, VOCABULARY
from support import (
    ROUNDOFF,
    assert_rows_close,
    assert_same_bits,
    capture,
    dirty,
    get,
    put,
    strided,
    wide,
)

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, FP8_TENSOR, RMSNorm
from cumoe.base.dtypes import BF16, FP16, FP32, INT32, INT64
from cumoe.parallel import Share, cut

every_layer = pytest.mark.parametrize("name", composed.NAMES)


def check(layer, x, token_ids, device, limit=None):
    """Up to eight steps round to the type of `x`. Their errors add in squares, in a row's norm."""
    there, arguments = layer.to(device), put((x, token_ids), device)
    want = formulas.layer(x, layer, *get(there.route(*arguments)))
    got = there(*arguments)
    assert got.dtype == x.dtype
    assert_rows_close(got, want, limit or 4 * ROUNDOFF[x.dtype] + 1e-5)


@every_layer
def test_in_float32(name):
    check(composed.layer(name), *composed.inputs(19, FP32), "cpu")


@every_layer
@pytest.mark.parametrize("tokens", [1, 20])
def test_in_16_bits(tokens, name, device):
    check(composed.layer(name), *composed.inputs(tokens), device)


@pytest.mark.parametrize("name", ["latent, normed sum", "a norm for each expert"])
def test_fp16_tokens(name, device):
    """The weights are BF16, and so is what a GPU multiplies them by."""
    check(composed.layer(name), *composed.inputs(20, FP16), device, 4 * ROUNDOFF[BF16])


@pytest.mark.parametrize(
    ("storage", "options"),
    [
        (FP8_BLOCK, {"act_format": FP8_GROUP}),
        (FP8_TENSOR, {"act_format": FP8_TENSOR, "input_scale": np.array([0.02], FP32)}),
    ],
    ids=["dynamic", "static"],
)
def test_a_projection_quantizes_its_input(storage, options, device, rng):
    first = composed.projection(rng, LATENT, HIDDEN, storage, **options)
    layer = replace(composed.layer("latent"), input_proj=first, shared=None)
    x = cases.tokens(rng, 20, HIDDEN, storage, first.act_format, first.input_scale)
    check(layer, x, None, device)
    alone = first.to(device)(put(x.reshape(4, 5, HIDDEN), device))
    want = formulas.project(wide(x), first).reshape(4, 5, LATENT)
    assert_rows_close(alone, want, 2 * ROUNDOFF[BF16])


@pytest.mark.parametrize("tokens", [(), (0,), (1,), (3, 7), (150,)], ids=str)
@pytest.mark.parametrize(
    ("storage", "act_format"), [(BF16, None), (FP8_BLOCK, FP8_GROUP), (cumoe.INT4, None)], ids=str
)
def test_a_projection_may_have_a_matrix_for_each_head(storage, act_format, tokens, device, rng):
    weight, bias = cases.matrix(rng, (3, 40, HIDDEN)), cases.matrix(rng, (3, 40), FP32)
    weight = weight if storage == BF16 else cumoe.quantize(weight, storage)
    projection = cumoe.Projection(weight, bias=bias, act_format=act_format)
    x = cases.tokens(rng, 450, HIDDEN, storage, act_format, None)
    x = x[: 3 * math.prod(tokens)].reshape(*tokens, 3, HIDDEN)
    rows, there = wide(x).reshape(-1, 3, HIDDEN), projection.to(device)
    got = there(put(x, device))
    assert got.shape == (*tokens, 3, 40)
    assert_same_bits(there(put(np.concatenate([x, x], -1), device)[..., HIDDEN:]), got)
    for head in range(3 if x.size else 0):
        alone = replace(projection, weight=weight[head], bias=bias[head])
        want = formulas.project(rows[:, head], alone)
        assert_rows_close(get(got).reshape(-1, 3, 40)[:, head], want, 2 * ROUNDOFF[BF16])


@pytest.mark.parametrize("name", ["normed inputs", "by token id", "routed shared"])
def test_routing_follows_the_logits(name, device):
    layer, (x, token_ids) = composed.layer(name), composed.inputs(40)
    router, there = layer.router, layer.to(device)
    logits = get(there.logits(put(x, device)[None]))
    assert (logits.shape, logits.dtype) == ((1, 40, len(router)), FP32)
    want = formulas.normalize(wide(x), router.norm) @ wide(router.weight).T
    assert_rows_close(logits[0], want, 1e-5 if router.norm is None else 2 * ROUNDOFF[BF16])

    rule = {key: getattr(router, key) for key in ("score", "bias", "logit_scale", "expert_scale")}
    given = None if router.table is None else router.table[token_ids]
    want_ids, want_weights, clear = formulas.route(logits[0], router.k, ids=given, **rule)
    ids, weights = get(there.route(*put((x, token_ids), device)))
    assert clear.mean() > 0.9
    np.testing.assert_array_equal(ids[clear], want_ids[clear])
    np.testing.assert_allclose(weights[clear], want_weights[clear], rtol=1e-5)
    assert not layer.routed_shared or (ids[:, :2] == [EXPERTS, EXPERTS + 1]).all()


@pytest.mark.parametrize("tokens", [2, 37])
@pytest.mark.parametrize(
    ("placement", "local"),
    [
        ({"expert_offset": 2}, [-1, -1, 0, 1, 2, 3]),
        ({"expert_map": np.array([3, -1, 0, 1, -1, 2], INT32)}, [3, -1, 0, 1, -1, 2]),
    ],
    ids=["offset", "map"],
)
def test_each_local_expert_takes_its_own_norm(placement, local, tokens, device, rng):
    """The width is no multiple of a vector, and the norm's rows are not aligned."""
    norm = composed.norm(rng, 4, 101, offset=1, eps=0.01)
    experts = cases.experts(rng, hidden=101, biases=True, output_norm=norm)
    x, (ids, weights) = cases.tokens(rng, tokens, 101), cases.routing(rng, tokens, 6, 3)
    options = {name: put(value, device) for name, value in placement.items()}
    got = cumoe.moe(*put((x, experts, ids.astype(INT64), weights), device), **options)
    want = formulas.moe(x, experts, np.array(local)[ids], weights)
    assert_rows_close(got, want, 4 * ROUNDOFF[BF16])


def test_a_norm_of_rows_that_are_longer_than_a_cta(device, rng):
    width = 8 * 1024 + 72
    weight, x = cases.matrix(rng, (8, width), BF16, 0.01), cases.tokens(rng, 3, width)
    router = cumoe.Router(weight, 1, norm=composed.norm(rng, width))
    want = formulas.normalize(wide(x), router.norm) @ wide(weight).T
    assert_rows_close(router.to(device).logits(strided(x, device)), want, 2 * ROUNDOFF[BF16])


@pytest.mark.parametrize("name", ["latent, normed total", "normed outputs", "by token id"])
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0)], ids=str)
def test_any_leading_axes(leading, name, device):
    layer, flat = composed.layer(name).to(device), composed.inputs(int(np.prod(leading)))
    x, token_ids = flat[0].reshape(*leading, HIDDEN), flat[1].reshape(leading).astype(INT64)
    ids_there = strided(token_ids, device) if leading else put(token_ids, device)
    out = dirty(x.shape, BF16, device)
    assert layer(strided(x, device), ids_there, out=out) is out
    assert_same_bits(out, get(layer(*put(flat, device))).reshape(x.shape))


def test_a_token_outside_the_table_gets_only_the_shared_expert(device):
    layer, (x, _) = composed.layer("by token id"), composed.inputs(3)
    got = layer.to(device)(*put((x, np.array([-1, VOCABULARY, 2**40])), device))
    want = formulas.moe(x, layer.shared, np.zeros((3, 1)), np.ones((3, 1)))
    cases.assert_layer_close(got, want, layer.shared, device)


@pytest.mark.parametrize("name", ["latent, normed sum", "normed outputs", "normed inputs"])
def test_the_same_bits_in_any_batch(name, device):
    layer = replace(composed.layer(name), batch_invariant=True).to(device)
    x = put(composed.inputs(20)[0], device)
    assert_same_bits(layer(x[7:8]), layer(x)[7:8])


@every_layer
def test_a_pickle_and_a_reload_carry_every_part(name, device):
    layer, source = composed.layer(name).to(device), composed.layer(name, seed=1)
    arguments = put(composed.inputs(20), device)
    layer(*arguments)
    cumoe.reload(layer, pickle.loads(pickle.dumps(source)).to(device))
    assert_same_bits(layer(*arguments), source.to(device)(*arguments))


@pytest.mark.gpu
@every_layer
def test_a_graph_replays_with_new_tokens(name):
    layer, arguments = composed.layer(name).to("cuda"), put(composed.inputs(20), "cuda")
    layer(*arguments)
    y, replay = capture(lambda: layer(*arguments))
    for old, new in zip(arguments, put(composed.inputs(20, seed=2), "cuda"), strict=True):
        old[...] = new
    replay()
    assert_same_bits(y, layer(*arguments))


@pytest.mark.parametrize("name", ["normed outputs", "a norm for each expert", "routed shared"])
def test_the_shares_of_a_linear_sum_add_up(name):
    whole, x = composed.layer(name), composed.inputs(9, FP32)[0]
    first, second = (cut(whole, Share(rank, 2)) for rank in range(2))
    if not whole.routed_shared:
        second = replace(second, shared=None)
    else:
        second = replace(second, shared=replace(whole.shared, down=0 * whole.shared.down))
    assert_rows_close(first(x) + second(x), whole(x), 1e-5)


@pytest.mark.parametrize("tokens", [0, 1, 3000])
@pytest.mark.parametrize(
    ("name", "norms"), [("latent", 0), ("normed outputs", 2), ("a norm for each expert", 2)]
)
def test_a_norm_is_one_launch_and_no_part_needs_a_copy(name, norms, tokens, imaginary_gpu):
    layer, x = imaginary_gpu.put((composed.layer(name), composed.inputs(tokens)[0]))
    with cumoe.trace() as lines:
        layer(x)
    kernels = [line.split()[0] for line in lines]
    assert kernels.count("rms_norm") == (norms if tokens else 0)
    assert "copy" not in kernels


def test_a_latent_layer_shows_both_sizes():
    shown = repr(composed.layer("latent"))
    assert f"H={HIDDEN}," in shown and f"latent={LATENT})" in shown


def changed(name, **parts):
    return replace(composed.layer(name), **parts)


ONES, X = np.ones((EXPERTS, HIDDEN), BF16), np.ones((2, HIDDEN), BF16)
SQUARE = cumoe.Projection(np.ones((HIDDEN, HIDDEN), BF16))
BY_TENSOR = cumoe.Projection(np.ones((LATENT, HIDDEN), BF16), act_format=FP8_TENSOR)

MISTAKES = {
    "eps is 0, but must be positive": lambda: RMSNorm(eps=0),
    "offset and weight_first are about a weight": lambda: RMSNorm(offset=1),
    "weight is [3], but must be [N, K]": lambda: cumoe.Projection(np.ones(3)),
    "bias is [7], but must be [N=256]": lambda: replace(SQUARE, bias=ONES[:, 0]),
    "input_scale is for quantized activations": lambda: replace(SQUARE, input_scale=1.0),
    "x is [2, 3], but must be [..., K=256]": lambda: SQUARE(X[:, :3]),
    "x is [2, 256], but must be [..., G=1, K=256]": lambda: cumoe.Projection(SQUARE.weight[None])(
        X
    ),
    "input_proj is a ndarray, but must be a cumoe.Projection": lambda: changed(
        "latent", input_proj=ONES
    ),
    "output_proj.weight is [256, 256], but must be [N=256, K=128]": lambda: changed(
        "latent", output_proj=SQUARE
    ),
    "router.weight is [7, 256], but must be [E, H=128]": lambda: changed(
        "latent", output_proj=None
    ),
    "sum_norm.weight is [256], but must be [H=128]": lambda: changed(
        "latent", sum_norm=RMSNorm(ONES[0])
    ),
    "output_norm.weight is [7, 256], but must be [H=256]": lambda: changed(
        "latent", output_norm=RMSNorm(ONES)
    ),
    "output_norm.weight is [3, 256], but must be [E=7, H=256]": lambda: replace(
        composed.layer("by token id").experts, output_norm=RMSNorm(ONES[:3])
    ),
    "give the Projection an input_scale": lambda: changed(
        "latent", input_proj=BY_TENSOR, batch_invariant=True
    ),
    "shared.up is [2, 64, 256]": lambda: changed("routed shared", routed_shared=False),
    "routed_shared needs shared=": lambda: changed("routed shared", shared=None),
    "table is [7, 3], but must be [vocabulary, k=2]": lambda: cumoe.Router(
        ONES, 2, table=np.ones((7, 3), INT32)
    ),
    "pass token_ids": lambda: composed.layer("by token id")(X),
    "token_ids is [1, 2], but must be [2]": lambda: composed.layer("by token id")(
        X, np.ones((1, 2), INT32)
    ),
    "token_ids is bfloat16": lambda: composed.layer("by token id").route(X, X[:, 0]),
    "holds only 4; run its shares with cumoe.parallel.ParallelMoE": lambda: cut(
        composed.layer("latent, normed sum"), Share(0, 2)
    )(X),
    "divide it by experts alone": lambda: cut(
        composed.layer("normed outputs"), Share(0, 2, tensor_parallel=2)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError)) as error:
        MISTAKES[message]()
    assert message in str(error.value)
