"""What users stored with cumoe 0.1 opens and gives its results.

Commit dcc76cb wrote the files here, of `a_layer` with seed 0 on `inputs`. They are never rewritten.

    <format>.pickle       The layer, a `Plan`, a `Share`, and the layer's result.
    <format>-<device>.pt  For each torch module: itself, its state dict and its result. Those from
                          "cuda" were packed and run there, and hold tiled codes.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits, get, put, relative_error

import cumoe
from cumoe.base.dtypes import BF16, FP32, INT32
from cumoe.base.values import Value

FOLDER = Path(__file__).parent
EXPERTS, WIDTH, TOKENS = 2, 128, 8

TOLERANCE = 0.02
"""A result may come from another device. With other weights the error would be about 1.4."""

pytestmark = pytest.mark.parametrize("name", ["int4", "mxfp4"])
every_origin = pytest.mark.parametrize("origin", ["cpu", "cuda"], ids="from_{}".format)


def a_layer(seed, name):
    rng = np.random.default_rng(seed)

    def draw(*shape):
        return rng.normal(0, 0.09, shape).astype(BF16)

    def experts(count, **options):
        format = getattr(cumoe, name.upper())
        weights = (cumoe.quantize(draw(count, WIDTH, WIDTH), format) for _ in range(3))
        return cumoe.Experts(*weights, **options)

    return cumoe.MoE(
        cumoe.Router(draw(EXPERTS, WIDTH), 2, score="sigmoid", scale=2.5),
        experts(EXPERTS, activation=cumoe.Activation("swiglu", alpha=1.7, beta=1, limit=3)),
        shared=experts(1),
    )


def inputs():
    x = np.random.default_rng(9).standard_normal((TOKENS, WIDTH), FP32).astype(BF16)
    ids = np.arange(2 * TOKENS, dtype=INT32).reshape(TOKENS, 2) % EXPERTS
    return x, ids, np.full((TOKENS, 2), 0.5, FP32)


@pytest.fixture
def stored(name, torch, to_torch):
    """Gives, for each kind of module from a device: it, its state, and a check of any module."""

    def read(origin):
        saved = torch.load(FOLDER / f"{name}-{origin}.pt", weights_only=False)
        for kind, (module, state, want) in saved.items():

            def check(module, want=want, count=1 if kind == "moe" else 3):
                assert relative_error(module(*to_torch(inputs()[:count])), want) < TOLERANCE

            yield module, state, check

    return read


def test_pickled_values(name, device):
    layer, plan, share, want = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    assert relative_error(layer.to(device)(put(inputs()[0], device)), want) < TOLERANCE
    assert_same_bits(layer(inputs()[0]), a_layer(0, name)(inputs()[0]))
    assert get(plan.groups.counts).tolist() == [TOKENS, TOKENS]
    assert (share.rank, share.size) == (1, 2)


@every_origin
def test_pickled_modules(origin, stored, device):
    for module, _, check in stored(origin):
        check(module.to(device))
        check(pickle.loads(pickle.dumps(module)))


@every_origin
@pytest.mark.parametrize("target", ["in_rows", "packed", "stored"])
def test_state_dicts(target, origin, name, stored, device):
    from cumoe.interop.torch import Experts, MoE

    def packed(x):
        if isinstance(x, cumoe.QArray):
            return x.packed()
        return (
            type(x)(**{k: packed(v) for k, v in x._fields.items()}) if isinstance(x, Value) else x
        )

    layer = a_layer(1, name).to(device)
    layer = packed(layer) if target == "packed" else layer
    modules = [MoE(layer), Experts(layer.experts)]
    if target == "stored":
        modules = [module.to(device) for module, _, _ in stored("cuda")]
        for part in (part for module in modules for part in module.buffers()):
            part.zero_()
    for module, (_, state, check) in zip(modules, stored(origin), strict=True):
        addresses = [part.data_ptr() for part in module.buffers()]
        module.load_state_dict(state)
        check(module)
        assert [part.data_ptr() for part in module.buffers()] == addresses
