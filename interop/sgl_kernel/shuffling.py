"""`shuffle_rows`."""

from collections.abc import Sequence

from ...base.dtypes import INDICES
from ...layouts import checks
from ..core.dlpack import Array, bits, namespace
from ..dropin.arguments import any_array
from ..dropin.calls import stand_in
from ..dropin.rows import row_numbers, scatter

__all__ = ["shuffle_rows"]


@stand_in
def shuffle_rows(
    input_tensor: Array, dst2src_map: Array, output_tensor_shape: Sequence[int]
) -> Array:
    """`input_tensor[dst2src_map]`, bit for bit. An index of no row gives a row of zeros.

    The input is `[T, H]`, the map `[R]` and the result `[R, H]`.
    """
    x = input_tensor
    count, width = any_array("input_tensor", x, T=None, H=None).shape
    shape = len(checks.array("dst2src_map", dst2src_map, INDICES, R=None)), width
    if not isinstance(output_tensor_shape, Sequence) or tuple(output_tensor_shape) != shape:
        raise ValueError(
            f"output_tensor_shape is {output_tensor_shape!r}, but the result is {shape}"
        )
    out = namespace(x).zeros(shape, bits(x).dtype)
    sources = row_numbers(dst2src_map, count)
    rows = row_numbers(namespace(x).arange(len(out)), len(out), sources >= 0)
    scatter(x, rows[:, None], out, sources)
    return out.view(x.dtype)
