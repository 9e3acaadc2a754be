"""A state dict in the layout of the module that loads it.

The same quantized weights have other buffers once they are packed for a GPU, and packing may differ
between releases. Such weights are converted on the host, with every value kept exactly.
"""

import math
from typing import Any, NoReturn

import numpy as np

from ...formats import PRESETS, SCALES, block_shape
from ...packing import nibbles
from ...packing.rows import take_columns
from ...packing.scales import with_gemm_scales
from ...qarray import Packed, QArray, sorted_by_group
from ..core.dlpack import Array, export, view
from .settings import ARRAY, Tree, field_path, join

Arrays = dict[str, Array]


def fit(saved: Tree, state: Arrays, own: Tree, buffers: Arrays, path: str = "") -> None:
    """Make `state`, whose settings are `saved`, fit `buffers`, whose settings are `own`."""
    if _is_quantized(saved) and _is_quantized(own) and _differ(saved, state, own, buffers, path):
        try:
            q, like = join(saved, state.pop, path), join(own, buffers.get, path)
        except KeyError as error:
            raise ValueError(f"load_state_dict: the state lacks {error}") from None
        parts = _repacked(path, q, like)
        for name in (name for name in own if own[name] == ARRAY):
            state[field_path(path, name)] = export(parts[name].copy(), q.data).to(q.data.device)
    elif isinstance(saved, dict) and isinstance(own, dict) and saved.keys() == own.keys():
        for name in own:
            fit(saved[name], state, own[name], buffers, field_path(path, name))
    elif saved != own:
        _refuse(path, saved, own)
    elif own == ARRAY and path in state and state[path].shape != buffers[path].shape:
        _refuse(path, list(state[path].shape), list(buffers[path].shape))


def check_writable(state: Arrays, buffers: Arrays) -> None:
    """Gate and up share a scale if they are slices of one matrix, and it cannot hold two."""
    firsts: dict[Any, str] = {}
    for name in filter(state.__contains__, buffers):
        x = buffers[name]
        first = firsts.setdefault((x.data_ptr(), x.shape, x.stride()), name)
        is_broadcast = any(n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True))
        if is_broadcast or (first != name and not state[name].equal(state[first])):
            raise ValueError(
                f"load_state_dict: {name} shares its memory between values that the state holds "
                "apart; pass assign=True"
            )


def _refuse(path: str, saved: Any, own: Any) -> NoReturn:
    raise ValueError(
        f"load_state_dict: for {path or 'the layer'} the state is of {saved}, but this is {own}"
    )


def _is_quantized(tree: Tree) -> bool:
    return isinstance(tree, dict) and tree.get("class") in ("QArray", "Packed")


def _differ(saved: Tree, state: Arrays, own: Tree, buffers: Arrays, path: str) -> bool:
    """Whether a plain copy of a quantized weight would fail, or could round its scales."""
    paths = state.keys() & {field_path(path, name) for name in own}
    return saved != own or any(
        (state[p].shape, state[p].dtype) != (buffers[p].shape, buffers[p].dtype) for p in paths
    )


def _repacked(path: str, q: QArray, like: QArray) -> Arrays:
    """The values of `q` in NumPy arrays, with the layout and the types of those of `like`."""
    # Packing may repeat or widen the scales of a format, but it leaves a preset as it is.
    are_presets = {q.format, like.format} <= set(PRESETS.values())
    if _outline(q) != _outline(like) or (are_presets and q.format != like.format):
        _refuse(path, f"{q.format}, {_outline(q)}", f"{like.format}, {_outline(like)}")
    q = q.to("cpu")
    if isinstance(like, Packed):  # whose outer scales must be those that packing chooses
        q = with_gemm_scales(q)
    columns = math.gcd(*(block_shape(x.format, x.shape)[1] for x in (q, like)))
    scales = _spread(q.scale.view(_number_type(q, "scale")), q, columns)
    outer = 1 if q.outer_scale is None else q.outer_scale.astype(np.float64)
    parts, wanted = _codes(q, like), {"scale": scales * outer}
    if like.outer_scale is not None:
        taken = np.broadcast_to(abs(outer), scales.shape)
        parts["outer_scale"] = _largest(taken, view(like.outer_scale))
        wanted["scale"] /= parts["outer_scale"]
    if q.zero is not None:
        wanted["zero"] = _spread(q.zero, q, columns)
    rows, width = block_shape(like.format, like.shape)
    for name, values in wanted.items():
        blocks = values[..., ::rows, :: width // columns].astype(_number_type(like, name))
        if not np.array_equal(_spread(blocks, like, columns), values, equal_nan=True):
            _refuse(field_path(path, name), "finer values", f"{blocks.dtype} in {like.format}")
        parts[name] = blocks.view(view(getattr(like, name)).dtype)
    return parts


def _outline(q: QArray) -> str:
    """What no packing changes."""
    zero = "" if q.zero is None else " with zero points"
    order = "" if q.order is None and q.group_index is None else " in act-order"
    return f"{list(q.shape)} codes of {q.format.element}{zero}{order}"


def _codes(q: QArray, like: QArray) -> Arrays:
    """The codes of `q`, and what says their order, in the order of those of `like`."""
    if like.group_index is None:
        q = sorted_by_group(q)
        data = nibbles.tile(q.data) if isinstance(like, Packed) else q.data
        return {"data": data, "order": q.order}
    if q.order is None:
        return {"data": q.data, "group_index": q.group_index}
    places, width = np.argsort(q.order), block_shape(q.format, q.shape)[1]
    return {"data": take_columns(q.data, places, q.format.bits), "group_index": places // width}


def _largest(x: Array, like: Array) -> Array:
    """The largest of `x` along each axis that `like` broadcasts over, or 1 in place of 0."""
    sizes = (1,) * (x.ndim - like.ndim) + like.shape
    largest = x.max(tuple(axis for axis, size in enumerate(sizes) if size == 1))
    return np.where(largest, largest, 1).astype(like.dtype).reshape(like.shape)


def _number_type(q: QArray, name: str) -> Any:
    """That of the scales or the zero points. Scales of 8 bits are stored as `uint8`."""
    is_narrow = name == "scale" and q.format.scale != "float32"
    return SCALES[q.format.scale] if is_narrow else view(getattr(q, name)).dtype


def _spread(blocks: Array, q: QArray, columns: int) -> Array:
    """From a number for each block of `q`, one for every `columns` of each row, in float64."""
    (features, width), (rows, group) = q.shape[-2:], block_shape(q.format, q.shape)
    by_row = blocks.astype(np.float64).take(np.arange(features) // rows, -2)
    return by_row.take(np.arange(0, width, columns) // group, -1)
