"""What a checkpoint's activations become: a format, and static scales where those are safe."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...base.dtypes import FP32
from ...formats import Format, has_outer_scale


def settle_inputs(
    format: Format | None, *scales: ArrayLike | None
) -> tuple[Format | None, tuple[NDArray[Any], ...] | None]:
    """The format for the inputs of some GEMMs, and their static scales if they keep any.

    A checkpoint means a scale of a whole input for one expert's tokens. `Experts` has one such
    scale for all experts, so it will do only if theirs are equal. Otherwise each token gets its
    own, which also makes its result independent of the rest of the batch.

    Args:
        format: The scheme's `act_format`.
        scales: For each GEMM, the static scales of all its experts, or None if it has none.

    Returns:
        The format, and None or `float32 [1]` for each GEMM. Those are arrays, since a graph would
        capture a number and `reload` could not change it.
    """
    if format is None or (format.block[0] == 1 and not has_outer_scale(format)):
        return format, None
    distinct = tuple(np.unique(np.asarray([] if each is None else each, FP32)) for each in scales)
    if all(len(each) == 1 and each[0] > 0 for each in distinct):
        return format, distinct
    return Format(format.element, (1, format.block[1])), None
