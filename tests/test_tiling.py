"""The order of packed 4-bit codes, which torch's `state_dict` stores."""

import cases
import numpy as np
import pytest
from support import assert_same_bits, get, put

import cumoe
from cumoe.base.dtypes import UINT8
from cumoe.packing import nibbles
from cumoe.packing.rows import pack_codes, unpack_codes


def test_where_each_code_lies(device, rng):
    codes = rng.integers(0, 16, (16, 64), UINT8)
    tiled = unpack_codes(get(nibbles.tile(put(pack_codes(codes, 4), device))), 4)
    for row, column in np.ndindex(codes.shape):
        pair = column % 32 // 2
        nibble = 32 * (row % 8) + 8 * (pair % 4) + 4 * (column % 2) + (0, 2, 1, 3)[pair // 4]
        assert tiled[row // 8, column // 32, nibble] == codes[row, column]


@pytest.mark.parametrize(
    "shape", [(1, 2), (75, 208), (5, 9, 34), (2, 3, 8, 32), (0, 8, 32), (8, 0)]
)
def test_there_and_back(shape, device, rng, monkeypatch):
    monkeypatch.setattr(nibbles, "_BATCH_BYTES", 1024)
    data = rng.integers(0, 256, (*shape[:-1], shape[-1] // 2), UINT8)
    tiled = nibbles.tile(put(data, device))
    assert tiled.shape == nibbles.tiled_shape(shape)
    assert_same_bits(nibbles.untile(tiled, *shape[-2:]), data)


def test_a_packed_module_runs_on_the_cpu_and_takes_up_a_state(torch, device, rng):
    from cumoe.interop.torch import Experts

    def module(experts):
        parts = (w.to(device).packed() for w in (experts.gate, experts.up, experts.down))
        return Experts(cumoe.Experts(*parts)).cpu()

    (x, old, *routing), new = (cases.problem(rng, cumoe.INT4, act_format=None) for _ in range(2))
    inputs = [torch.from_numpy(part) for part in (x.astype(np.float32), *routing)]
    layer = module(old)
    assert_same_bits(layer(*inputs), cumoe.moe(inputs[0], old, *inputs[1:]))
    layer.load_state_dict(module(new[1]).state_dict())
    assert_same_bits(layer(*inputs), cumoe.moe(inputs[0], new[1], *inputs[1:]))
