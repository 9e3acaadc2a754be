"""`awq_dequantize`."""

from ...base import checks
from ...formats import Format
from ...layouts.fields import WORDS, interleaved_fields
from ...layouts.integers import check_matrices, check_part, equal_groups
from ...packing import pack_codes
from ...qarray import QArray
from ...verbs import dequantize
from ...verbs.boundary import verb
from ..core.dlpack import Array


@verb
def awq_dequantize(qweight: Array, scales: Array, qzeros: Array) -> Array:
    """AWQ's weights as `[K, N]`, in the type of `scales`.

    They are read as they are packed, along N, so unlike `layouts.from_awq` this transposes nothing
    and never waits for the device.
    """
    call = "awq_dequantize"
    rows, words = checks.array(call, "qweight", qweight, WORDS, K=None, words=None).shape
    groups = check_matrices(call, "scales", scales)[0]
    check_part(call, "scales", scales, (groups, 8 * words))
    check_part(call, "qzeros", qzeros, (groups, words), WORDS)
    format = Format("int4", (equal_groups(call, "scales", groups, rows), 1))
    data = pack_codes(interleaved_fields(qweight, 4), 4)
    q = QArray(data, scales, format, zero=interleaved_fields(qzeros, 4))
    return dequantize(q, scales.dtype)
