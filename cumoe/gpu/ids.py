"""The router's ids, as kernels_cu/common/ids.cuh reads them."""

from typing import Any, NamedTuple

from .. import packing
from ..base.dtypes import INT32, DType
from ..interop.core.dlpack import Array
from ..runtime.launch import address
from ..runtime.sources import struct
from .strides import row_stride

FEW_SLOTS = 32
"""So many need no sort: each lane of a warp holds one."""


class Ids(NamedTuple):
    """`data`, `[T, k]`, and which of so many local `experts` each id stands for."""

    data: Array
    experts: int
    offset: int
    map: Array | None

    @property
    def types(self) -> tuple[DType, DType | None]:
        return self.data.dtype, None if self.map is None else self.map.dtype

    def params(self) -> Any:
        data = self.data
        return struct("Ids")(
            data=address(data),
            token_stride=row_stride(data),
            choice_stride=data.strides[1] // data.itemsize,
            count=data.size,
            k=data.shape[1],
            packed=data.flags.c_contiguous and address(data) % packing.ALIGNMENT == 0,
            offset=self.offset,
            experts=self.experts,
            map=address(self.map),
            map_length=0 if self.map is None else len(self.map),
            map_stride=row_stride(self.map),
        )


def id_constants(ids: DType, expert_map: DType | None) -> dict[str, DType | int]:
    entry = INT32 if expert_map is None else expert_map
    return {"id": ids, "mapped": expert_map is not None, "map_entry": entry}
