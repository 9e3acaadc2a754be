"""Functions that are launched as Triton kernels are: `kernel[grid](...)`."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from ....base import checks
from ...dropin.calls import stand_in

_TUNING = ("num_warps", "num_stages", "num_ctas", "maxnreg")


class Kernel:
    """A verb that also takes a grid, and Triton's launch options, which change no result.

    Where upstream runs a program for each token or expert, the grid says how many there are. Such a
    verb has a keyword `programs`, which is None if it is called with no grid.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        update_wrapper(self, function)
        self._name, self._verb = function.__name__, stand_in(function)
        self._parameters = list(inspect.signature(function).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._verb(*args, **{name: x for name, x in kwargs.items() if name not in _TUNING})

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self._launch, grid) if "programs" in self._parameters else self

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        if callable(grid):
            grid = grid(dict(zip(self._parameters, args, strict=False)) | kwargs)
        if not isinstance(grid, tuple | list) or not grid:
            raise TypeError(f"{self._name}: the grid is {grid!r}, but must be a tuple of sizes")
        self(*args, **kwargs, programs=checks.integer(self._name, "the grid", grid[0], 0))
