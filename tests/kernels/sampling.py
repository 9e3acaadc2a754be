"""Compiling is slow, so most cases of a table need --exhaustive."""

import pytest

from cumoe.runtime.architecture import ARCHITECTURES


def sampled(cases, sample):
    """Parameters from a dict of tuples, by id. Those outside `sample` need --exhaustive."""
    assert set(sample) <= set(cases)
    return [
        pytest.param(*case, id=name, marks=() if name in sample else pytest.mark.exhaustive)
        for name, case in cases.items()
    ]


# The oldest GPU has the fewest instructions, and the newest has a back end of its own in NVRTC.
off_hopper = pytest.mark.parametrize(
    "architecture",
    sampled({f"sm_{n}": (n,) for n in ARCHITECTURES if n != 90}, {"sm_80", "sm_120"}),
)
