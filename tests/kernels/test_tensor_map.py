"""A `TensorMap` reaches the driver in the terms of cuda.bindings, which need no GPU."""

from unittest.mock import Mock

import pytest

pytest.importorskip("cupy")

from cuda.bindings import driver

from cumoe.runtime.tensor_map import TensorMap, encode


@pytest.mark.parametrize(("fetched", "promotion"), [(128, 2), (256, 3)])
@pytest.mark.parametrize(("box", "item", "swizzle"), [(64, 1, 2), (128, 1, 3), (512, 4, 0)])
def test_the_driver_gets_its_own_enums(box, item, swizzle, fetched, promotion, monkeypatch):
    """The numbers are those of cuda.h."""
    tiled = Mock(return_value=(0, driver.CUtensorMap()))
    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", tiled)
    layout = TensorMap(0, (1024, 32, 3), (1024, 2**15), (box, 16), fetched)
    assert len(encode.__wrapped__(bytes(layout), 256)) == 128
    _, _, _, sizes, _, sides, _, *enums = tiled.call_args.args
    assert [*map(int, sizes + sides)] == [1024 // item, 32, 3, box // item, 16, 1]
    assert [x.value for x in enums] == [0, swizzle, promotion, 0]
