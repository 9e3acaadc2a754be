"""`shuffle_rows`."""

from collections.abc import Sequence

from ...base import checks
from ...base.dtypes import INDICES
from ...verbs.boundary import verb
from ..core.dlpack import Array, namespace
from ..dropin.arguments import any_array, bits
from ..dropin.rows import gather, row_numbers


@verb
def shuffle_rows(
    input_tensor: Array, dst2src_map: Array, output_tensor_shape: Sequence[int]
) -> Array:
    """`input_tensor[dst2src_map]`, bit for bit. An index of no row leaves its row unwritten.

    The input is `[T, H]`, the map `[R]` and the result `[R, H]`.
    """
    call, x = "shuffle_rows", input_tensor
    count, width = any_array(call, "input_tensor", x, T=None, H=None).shape
    shape = len(checks.array(call, "dst2src_map", dst2src_map, INDICES, R=None)), width
    if not isinstance(output_tensor_shape, Sequence) or tuple(output_tensor_shape) != shape:
        raise ValueError(
            f"{call}: output_tensor_shape is {output_tensor_shape!r}, but the result is {shape}"
        )
    out = namespace(x).empty(shape, bits(x).dtype)
    gather(x, row_numbers(dst2src_map, count), out)
    return out.view(x.dtype)
