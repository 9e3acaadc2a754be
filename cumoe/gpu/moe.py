"""`moe`: plan, the two GEMMs and combine, with passes between them where a format needs any."""

from typing import Any

from numpy.typing import DTypeLike

from .. import packing
from ..activations import IDENTITY
from ..base.dtypes import BF16, FP32, HALVES, INT32, UINT8, DType
from ..experts import Experts, for_kernels
from ..formats import FP8_GROUP, Format, static_keyword
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray, storage
from ..runtime.launch import address
from ..runtime.recorder import empty
from .activate import activate
from .combine import combine_rows
from .gemm import config as tiles
from .gemm.launch import Unplanned, current_gpu, gemm
from .gemm.operands import is_plain, tokens_of
from .ids import Ids
from .matmul import as_rows
from .network import Buffers, network_of
from .plan import plan_layer
from .quantize import dequantize, quantize
from .rowwise.narrow import narrow_rows
from .rowwise.reorder import reorder
from .scratch import Matrix, Scratch


def moe(
    x: Operand,
    experts: Experts,
    ids: Array,
    weights: Array,
    *,
    expert_offset: int = 0,
    expert_map: Array | None = None,
    dtype: DTypeLike | None = None,
    workspace: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
    addend: Array | None = None,
    identity: range = range(0),
) -> Array:
    """See `cumoe.moe`, and `cumoe.reference.moe` for the last two keywords."""
    experts = for_kernels(experts)
    network = network_of(experts)
    default = BF16 if isinstance(x, QArray) else x.dtype
    if default not in HALVES:
        raise TypeError(f"moe: on a GPU, x is {default}; convert it to bfloat16 or float16")
    if out is None:
        out = empty(x.shape, dtype or default)
    if not out.size:
        return out

    layout = experts, current_gpu(), len(ids), ids.shape[1], default, batch_invariant
    Buffers(needed := Scratch(), *layout)
    if workspace is None:
        workspace = empty(needed.size, UINT8)
    elif workspace.size < needed.size:
        raise ValueError(
            f"moe: workspace has {workspace.size} bytes, but ids of {list(ids.shape)} need "
            f"{workspace_size(experts, len(ids), ids.shape[1], default)}; see cumoe.workspace_size"
        )
    buffers = Buffers(scratch := Scratch(workspace), *layout)
    ids, weights = packing.contiguous(ids), packing.contiguous(weights, FP32)

    source = _prepare_input(x, experts, buffers)
    local = Ids(ids, len(experts), expert_offset, expert_map)
    if buffers.planless:
        buffers.work.unplanned = Unplanned(local, buffers.rows, buffers.loading)
    else:
        is_short = buffers.work.tile.rows <= tiles.NARROW.rows
        plan_layer(
            local,
            rows=buffers.rows,
            slots=buffers.slots,
            groups=buffers.ranges,
            tile_list=buffers.work.tile_list,
            quantize=(x, source) if isinstance(source, Matrix) else None,
            head_start=network.firsts[0].head_start() if is_short else None,
        )
    _first_gemms(source, experts, buffers, scratch, weights, not isinstance(x, QArray))
    _second_gemm(experts, buffers)
    return combine_rows(
        buffers.y.array(),
        scratch.array(buffers.rows, ids.shape, INT32),
        None if experts.weight_on_input else weights,
        out,
        addend=addend,
        identity=(x, ids, weights, identity) if identity else None,
        early=True,
    )


def workspace_size(experts: Experts, tokens: int, k: int, x_dtype: DType) -> int:
    """See `cumoe.workspace_size`. Thin tiles may need a buffer that larger batches do without."""
    experts, gpu = for_kernels(experts), current_gpu()

    def size(count: int, invariant: bool) -> int:
        Buffers(scratch := Scratch(), experts, gpu, count, k, x_dtype, invariant)
        return scratch.size

    counts = max(tokens, 1), *range(1, min(tokens, tiles.FEW_ROWS + 1))
    return max(size(count, invariant) for count in counts for invariant in (False, True))


def _prepare_input(x: Operand, experts: Experts, buffers: Buffers) -> Operand | Matrix:
    """What the first GEMM reads. A `Matrix` is left for the plan's kernel to fill."""
    format = experts.act_format
    if format is not None and not isinstance(x, QArray):
        if buffers.planless:
            return packing.aligned(x)
        if format == FP8_GROUP and buffers.takes_input and experts.input_scale is None:
            return buffers.quantized_input
        static = _static(format, experts.input_scale)
        x = quantize(x, format, out=buffers.quantized_input.array(), **static)
    if isinstance(x, QArray) and not (x.format == format and buffers.takes_input and is_plain(x)):
        unused_so_far = buffers.y.array()[: len(x)].view(buffers.input_type)
        x = dequantize(x, buffers.input_type, out=unused_so_far)
    return as_rows(x, buffers.input_type)


def _first_gemms(
    source: Operand | Matrix,
    experts: Experts,
    buffers: Buffers,
    scratch: Scratch,
    weights: Array,
    rounds_input: bool,
) -> None:
    firsts, k = network_of(experts).firsts, weights.shape[1]
    fused, types = (
        len(firsts) == 1,
        source.storage if isinstance(source, Matrix) else storage(source),
    )
    hidden = buffers.quantized_hidden if buffers.requantizes else buffers.hidden
    outputs = (hidden,) if fused else (buffers.gate, hidden)
    for index, (first, out) in enumerate(zip(firsts, outputs, strict=True)):
        if first.order is None:
            tokens = source.tokens() if isinstance(source, Matrix) else tokens_of(source)
            tokens.slots_per_token = k
        else:
            rows, slots = buffers.reordered_input, scratch.array(buffers.slots, (out.rows,), INT32)
            reorder(source, first.order, buffers.groups(), slots=slots, k=k, out=rows.array())
            tokens = rows.tokens()
        tokens.slots = buffers.slots
        tokens.slot_weights = address(weights if experts.weight_on_input else None)
        activation = experts.activation if fused else IDENTITY
        operands = first.by(types)
        if buffers.planless and experts.act_format and rounds_input:
            operands = first.rounding(operands.token, experts.act_format)
        gemm(buffers.work, index, operands, tokens, first, out.output(), out.element, activation)
    if not fused:
        up = hidden.array()
        activate(buffers.gate.array(), up, experts.activation, groups=buffers.groups(), out=up)


def _second_gemm(experts: Experts, buffers: Buffers) -> None:
    (firsts, second), format, y = network_of(experts), experts.act_format, buffers.y
    source = buffers.quantized_hidden if buffers.takes_hidden else buffers.hidden
    operands = buffers.second
    if format is not None and buffers.planless:
        source, operands = buffers.hidden, second.rounding(buffers.hidden_type, format)
    elif format is not None and not buffers.requantizes:
        hidden, live = buffers.hidden.array(), buffers.live()
        static = _static(format, experts.hidden_scale)
        q = quantize(hidden, format, groups=live, out=buffers.quantized_hidden.array(), **static)
        if not buffers.takes_hidden:
            dequantize(q, hidden.dtype, groups=live, out=hidden)
    if narrows := source.element == FP32:
        plan = () if buffers.planless else (buffers.slots, buffers.live_rows)
        source = buffers.narrowed_hidden
        narrow_rows(buffers.hidden, source, buffers.factors, *plan)
    if second.order is not None:
        rows, source = source.array(), buffers.reordered_hidden
        reorder(rows, second.order, buffers.groups(), out=source.array())
    tokens = source.tokens()
    if narrows:
        tokens.slots, tokens.slot_weights = buffers.slots, buffers.factors
    gemm(buffers.work, len(firsts), operands, tokens, second, y.output(), y.element)


def _static(format: Format, scale: Array | float | None) -> dict[str, Any]:
    """A static scale, as a keyword of `quantize`."""
    if scale is None:
        return {}
    return {static_keyword(format): scale if isinstance(scale, float) else scale.reshape(())}
