"""The norms within a layer."""

from ...base.dtypes import FP32
from ...base.limits import ceil_div, round_up
from ...interop.core.dlpack import Array
from ...norm import RMSNorm
from ...runtime.builder import launch
from ...runtime.compile import cuda_kernel
from ...runtime.sources import struct
from ..ids import Ids, id_constants
from . import strips
from .copy import unit_stride


def normalize(x: Array, norm: RMSNorm, out: Array) -> Array:
    """See `cumoe.reference.norm.normalize`."""
    return _launch(unit_stride(x), norm, Ids(None, (len(x), 1), 1), None, out)


def normalize_outputs(y: Array, norm: RMSNorm, ids: Ids, rows: Array) -> Array:
    """Normalize the experts' outputs in place. `rows` has each slot's row of `y`, or -1."""
    return _launch(y, norm, ids, rows, y)


def _launch(x: Array, norm: RMSNorm, ids: Ids, rows: Array | None, out: Array) -> Array:
    columns, weight = x.shape[1], unit_stride(norm.weight)
    params = struct("NormParams")(
        x=strips.matrices(x),
        out=strips.matrices(out),
        rows=rows,
        ids=ids.params(),
        columns=columns,
        eps=norm.eps,
        offset=norm.offset,
    )
    if weight is not None:
        params.weights = strips.matrices(weight.broadcast_to((ids.experts, columns)))
    kernel = cuda_kernel(
        "rowwise/rms_norm.cu",
        **id_constants(*ids.types),
        x=x.dtype,
        out=out.dtype,
        weight=FP32 if weight is None else weight.dtype,
        has_weight=weight is not None,
        weight_first=bool(norm.weight_first),
    )
    threads = min(round_up(ceil_div(columns, 8), 32), strips.MAX_THREADS)  # eight columns each
    launch(kernel, params.ids.count, threads, params)
    return out
