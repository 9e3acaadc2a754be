"""`activate`."""

from ..activations import Activation, check_activation
from ..base import checks
from ..base.limits import check_matrices
from ..formats import Format
from ..groups import Groups, check_groups
from ..interop.core.dlpack import Array
from ..qarray import Operand
from .boundary import backend, prepared
from .outputs import check_out, result
from .quantize import check_quantization


@prepared
def activate(
    gate: Array | None,
    up: Array,
    activation: Activation,
    *,
    groups: Groups | None = None,
    format: Format | None = None,
    scale: Array | float | None = None,
    outer_scale: Array | float | None = None,
    out: Operand | None = None,
) -> Operand:
    """The activation, `[R, I]`, computed in float32 and returned in the type of `up`.

    Args:
        gate: `[R, I]` in the type of `up`, or None for an activation with no gate.
        up: `[R, I]`. Gate and up may be two views of one array.
        activation: The function; see `Activation`.
        groups: Each expert's rows, which per-expert parameters need. Dead rows are not written.
        format: Quantize the result, straight from float32, and return a `QArray`.
        scale, outer_scale: A static scale for that, as in `quantize`.
        out: An array to fill or, with `format`, a `QArray`.
    """
    checks.array("activate", "up", up, R=None, I=None)
    check_matrices("activate", "up", up.shape)
    if gate is not None:
        checks.array("activate", "gate", gate, (up.dtype,), R=up.shape[0], I=up.shape[1])
    if groups is not None:
        check_groups("activate", groups, "up", up)
    check_activation("activate", activation, None if groups is None else len(groups))
    static = None
    if format is not None:
        out, static = check_quantization("activate", up, format, scale, outer_scale, out)
    elif scale is not None or outer_scale is not None:
        raise ValueError("activate: a scale is for a quantized result, so pass format= too")
    else:
        check_out("activate", out, up.shape, up.dtype)
        out = result("activate", up, up.shape, None, out)
    return backend(up).activate(gate, up, activation, out, static, groups)
