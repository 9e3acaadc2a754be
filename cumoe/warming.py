"""Compiling kernels before the first request needs them."""

from collections.abc import Callable
from functools import cache

from .interop import dlpack
from .qarray import Operand, QArray
from .tracing import trace


def warm_up(function: Callable[..., object], *inputs: Operand) -> list[str]:
    """Compile the kernels that `function(*inputs)` needs for any batch up to that of `inputs`.

    It calls `function` on the leading rows of `inputs`, several dozen times. Later calls compile
    nothing if their arrays have the same types, strides and alignment.

    Args:
        function: A `MoE`, or anything else that calls cumoe on its arguments.
        inputs: The largest batch: arrays `[T, ...]`, which may hold any values.

    Returns:
        The kernels, as `trace` names them.
    """
    if not callable(function):
        raise TypeError(f"warm_up: function is a {type(function).__name__}, but must be callable")
    tokens = _count_tokens(inputs)

    @cache
    def kernels(count: int) -> list[str]:
        with trace() as lines:
            function(*(x[:count] for x in inputs))
        return lines

    # Each choice of kernels serves one range of batches, so halving finds them all. The largest
    # batch goes first, so that the others reuse its memory.
    found: set[str] = set()
    ranges = [(tokens, 1)]
    while ranges:
        most, least = ranges.pop()
        found.update(kernels(most), kernels(least))
        if kernels(most) != kernels(least) and most - least > 1:
            middle = (most + least) // 2
            ranges += (most, middle), (middle, least)
    return sorted(found)


def _count_tokens(inputs: tuple[Operand, ...]) -> int:
    for index, x in enumerate(inputs):
        if not (isinstance(x, QArray) or dlpack.is_array(x)):
            raise TypeError(
                f"warm_up: inputs[{index}] is a {type(x).__name__}, but must be an array of "
                "tokens; bind other arguments in the function"
            )
    shapes = [list(x.shape) for x in inputs]
    counts = {shape[0] if shape else 0 for shape in shapes}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            f"warm_up: inputs are {shapes}, but each must have a row for every token of the "
            "largest batch"
        )
    return int(counts.pop())
