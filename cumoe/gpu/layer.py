"""`moe` in four launches: plan, the two GEMMs, and combine."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import cupy
from numpy.typing import DTypeLike

from .. import packing, tiles
from ..experts import Experts, for_kernels
from ..formats import BF16, E4M3, FP8_GROUP, FP32, HALVES, INT32, UINT8, DType, ceil_div, round_up
from ..interop.dlpack import Array
from ..qarray import Operand, QArray, storage
from ..runtime.launch import address
from ..runtime.sources import struct
from .combination import combine_rows
from .gemm import Work, gemm
from .matmul import as_rows
from .operands import Weights, check_pair, codes, element, tokens_of, weights_of
from .planning import plan_layer
from .scratch import Scratch


class _Network(NamedTuple):
    first: Weights
    second: Weights


_networks: WeakKeyDictionary[Experts, _Network] = WeakKeyDictionary()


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
    first, second = _network(experts)
    quantizes = first.element == E4M3 and not isinstance(x, QArray)
    if not quantizes:
        check_pair("moe", "x and the weights", storage(x), storage(experts.up))
    elif storage(x) not in HALVES:
        raise TypeError(f"moe: on a GPU, x is {storage(x)}; convert it to bfloat16 or float16")
    if out is None:
        out = cupy.empty(x.shape, dtype or (BF16 if isinstance(x, QArray) else x.dtype))
    if not out.size:
        return out

    k = ids.shape[1]
    needed = workspace_size(experts, len(ids), k)
    if workspace is None:
        workspace = cupy.empty(needed, UINT8)
    elif workspace.size < needed:
        raise ValueError(
            f"moe: workspace has {workspace.size} bytes, but ids of {list(ids.shape)} need "
            f"{needed}; see cumoe.workspace_size"
        )
    buffers = _Buffers(Scratch(address(workspace)), experts, len(ids), k, not batch_invariant)
    ids, weights = packing.contiguous(ids), packing.contiguous(weights, FP32)
    source = x if quantizes else as_rows(x, first.element)
    tokens = buffers.input.tokens() if quantizes else tokens_of(source)
    tokens.slots, tokens.slots_per_token = buffers.slots, k
    tokens.slot_weights = address(weights if experts.weight_on_input else None)

    plan_layer(
        ids,
        len(experts),
        expert_offset,
        expert_map,
        rows=buffers.rows,
        slots=buffers.slots,
        tile_list=buffers.work.tile_list,
        quantize=(x, tokens.data, tokens.stride, tokens.scales.data) if quantizes else None,
        head_start=codes(experts.up) if buffers.work.tile is tiles.DECODE else None,
    )
    hidden, y = buffers.hidden, buffers.y
    gemm(buffers.work, 0, tokens, first, hidden.output(), hidden.dtype, experts.activation)
    gemm(buffers.work, 1, hidden.tokens(), second, y.output(), y.dtype)
    return combine_rows(
        _array(workspace, y.data, (ids.size, y.stride), y.dtype)[:, : y.columns],
        _array(workspace, buffers.rows, ids.shape, INT32),
        None if experts.weight_on_input else weights,
        out,
        addend=addend,
        identity=(x, ids, weights, identity) if identity else None,
        early=True,
    )


def workspace_size(experts: Experts, tokens: int, k: int) -> int:
    """See `cumoe.workspace_size`."""
    _Buffers(scratch := Scratch(), for_kernels(experts), tokens, k)
    return scratch.size


class _Matrix:
    """Aligned rows in scratch. FP8 ones are in `FP8_GROUP`."""

    def __init__(self, scratch: Scratch, rows: int, columns: int, dtype: DType) -> None:
        self.columns, self.dtype = columns, dtype
        self.stride = round_up(columns, packing.ALIGNMENT // dtype.itemsize)
        self.scale_stride = ceil_div(columns, 128) if dtype == E4M3 else 0
        self.data = scratch.take(rows * self.stride * dtype.itemsize)
        self.scales = scratch.take(rows * self.scale_stride * FP32.itemsize)

    def tokens(self) -> Any:
        size, scales = self.dtype.itemsize, (self.scales, 0, self.scale_stride, 1)
        return struct("Tokens")(self.data, self.stride * size, self.columns * size, scales)

    def output(self) -> Any:
        return struct("Output")(self.data, self.scales, self.stride, self.scale_stride)


class _Buffers:
    """The layout of a workspace. It has a row for every slot, so any routing fits."""

    def __init__(
        self, scratch: Scratch, experts: Experts, tokens: int, k: int, split: bool = True
    ) -> None:
        first, second = _network(experts)
        slots, scaled = tokens * k, first.element == E4M3
        row_scales = first.row_scales or second.row_scales
        tile = tiles.choose_tile(tiles.Problem(len(experts), slots, tokens, row_scales))
        self.work = Work(scratch, tile, slots, len(experts), gemms=2, split=split)
        self.rows, self.slots = scratch.take(4 * slots), scratch.take(4 * slots)
        self.input = _Matrix(scratch, tokens if scaled else 0, second.features, E4M3)
        self.hidden = _Matrix(scratch, slots, first.features, first.element)
        self.y = _Matrix(scratch, slots, second.features, BF16 if scaled else first.element)


def _network(experts: Experts) -> _Network:
    """The weights of both GEMMs, checked and described once."""
    if (network := _networks.get(experts)) is None:
        _check_formats(experts)
        gate = [] if experts.gate is None else [(experts.gate, experts.gate_bias)]
        network = _networks[experts] = _Network(
            weights_of(*gate, (experts.up, experts.up_bias)),
            weights_of((experts.down, experts.down_bias)),
        )
    return network


def _check_formats(experts: Experts) -> None:
    matrices = [w for w in (experts.gate, experts.up, experts.down) if w is not None]
    elements = {element(w) for w in matrices}
    if len(elements) > 1 or experts.act_format != (FP8_GROUP if E4M3 in elements else None):
        stored = ", ".join(dict.fromkeys(str(storage(w)) for w in matrices))
        raise TypeError(
            f"moe: the weights are {stored} with act_format={experts.act_format}, which the GPU "
            "does not run. It takes weights all in bfloat16 or all in float16 with "
            "act_format=None, or all in FP8 with act_format=FP8_GROUP"
        )
    for w in matrices:
        check_pair("moe", "the activations and weights", experts.act_format or BF16, storage(w))


def _array(workspace: Array, start: int, shape: tuple[int, ...], dtype: DType) -> Array:
    return cupy.ndarray(shape, dtype, workspace.data + (start - address(workspace)))
