"""The benchmark of packing and unpacking checks what it times."""

import pytest

from benchmarks.ranks import RANKS, Exchange


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("spoiled", ["holds", "sums"])
def test_it_tells_right_from_wrong(ranks, spoiled):
    exchange = Exchange(ranks, "cpu", tokens=32, hidden=256)
    assert exchange.is_right()
    setattr(exchange, spoiled, getattr(exchange, spoiled)[::-1])
    assert not exchange.is_right()
