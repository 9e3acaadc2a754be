"""The compile-time settings of kernels_cu/gemm/gemm.cu and kernels_cu/gemv/gemv.cu."""

from functools import cache
from typing import NamedTuple

from ...activations import KINDS
from ...base.dtypes import INT32, UINT8, DType
from ...runtime.architecture import Gpu
from ...runtime.compile import CudaKernel, cuda_kernel
from ..ids import id_constants
from .config import SUBTILE_ROWS, GemvPipeline, Operands, Tile, pipeline, widest_tile


class Epilogue(NamedTuple):
    """Where a GEMM's rows come from, and what becomes of its sums: see `MatmulConfig`."""

    result: DType
    activation: str = "identity"
    gated: bool = False
    gather: bool = False
    weighted: bool = False
    biased: bool = False
    token_factors: bool = False
    power_scales: bool = False


def _matmul_config(operands: Operands, epilogue: Epilogue, gpu: Gpu) -> dict[str, DType | int]:
    """The fields of `MatmulConfig`, but for `planless`."""
    return epilogue._asdict() | {
        "activation": KINDS.index(epilogue.activation),
        "token": operands.token,
        "weight": operands.weight,
        "token_groups": operands.token_groups,
        "scaling": int(operands.scaling),
        "scale": operands.scale,
        "group": operands.group,
        "has_zeros": operands.zero is not None,
        "zero": UINT8 if operands.zero is None else operands.zero,
        "has_factors": operands.factors,
        "promoted": operands.promoted(gpu),
        "hopper": gpu.hopper,
    }


@cache
def gemm_kernel(operands: Operands, epilogue: Epilogue, tile: Tile, gpu: Gpu) -> CudaKernel:
    return cuda_kernel(
        "gemm/gemm.cu",
        "gemm",
        **_matmul_config(operands, epilogue, gpu),
        planless=False,
        rows=tile.rows,
        unswapped=tile.rows == widest_tile(operands, gpu).rows == SUBTILE_ROWS,
        multicast=tile.multicast,
        cluster_k=tile.cluster_k,
        box_rows=tile.box_rows,
        **pipeline(tile, operands, gpu)._asdict(),
    )


@cache
def gemv_kernel(
    operands: Operands,
    epilogue: Epilogue,
    tile: Tile,
    gpu: Gpu,
    pipeline: GemvPipeline,
    ids: tuple[DType, DType | None] | None = None,
) -> CudaKernel:
    """`ids` has the types of the ids and of the expert map, if it reads those and no list."""
    return cuda_kernel(
        "gemv/gemv.cu",
        "gemv",
        **_matmul_config(operands, epilogue, gpu),
        **id_constants(*ids or (INT32, None)),
        planless=ids is not None,
        rounded=operands.multiplied,
        invariant=tile.invariant,
        cluster_k=tile.cluster_k,
        **pipeline._asdict(),
    )
