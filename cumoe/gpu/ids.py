"""The router's ids, as kernels_cu/common/ids.cuh reads them."""

from typing import Any, NamedTuple

from ..base.dtypes import INT32, DType
from ..base.limits import ALIGNMENT
from ..interop.core.dlpack import Array
from ..interop.core.spans import address
from ..runtime.sources import struct

FEW_SLOTS = 32
"""So many need no sort: each lane of a warp holds one."""


class Ids(NamedTuple):
    """`data`, `[T, k]`, and which of so many local `experts` each id stands for.

    With no `data` each token has one id, which is 0.
    """

    data: Array | None
    shape: tuple[int, int]
    experts: int
    offset: int = 0
    map: Array | None = None

    @property
    def types(self) -> tuple[DType, DType | None]:
        ids = INT32 if self.data is None else self.data.dtype
        return ids, None if self.map is None else self.map.dtype

    def params(self) -> Any:
        (tokens, k), data = self.shape, self.data
        params = struct("Ids")(count=tokens * k, k=k, offset=self.offset, experts=self.experts)
        if data is not None:
            params.data = data
            params.token_stride, params.choice_stride = (n // data.itemsize for n in data.strides)
            params.packed = data.flags.c_contiguous and address(data) % ALIGNMENT == 0
        if self.map is not None:
            params.map, params.map_length = self.map, len(self.map)
            params.map_stride = self.map.strides[0] // self.map.itemsize
        return params


def id_constants(ids: DType, expert_map: DType | None) -> dict[str, DType | int]:
    entry = INT32 if expert_map is None else expert_map
    return {"id": ids, "mapped": expert_map is not None, "map_entry": entry}
