"""The compile-time settings of kernels_cu/gemm/gemm.cu and kernels_cu/gemv/gemv.cu."""

from functools import cache
from typing import NamedTuple

from ...activations import KINDS
from ...base.dtypes import INT32, UINT8, DType
from ...runtime.architecture import Gpu
from ...runtime.compile import CudaKernel, cuda_kernel
from ..ids import id_constants
from .config import HALF_ROWS, Operands, ThinPipeline, Tile, pipeline, widest_tile


class Epilogue(NamedTuple):
    """Where a GEMM's rows come from, and what becomes of its sums."""

    result: DType
    activation: str = "identity"
    gated: bool = False
    gather: bool = False
    weighted: bool = False
    biased: bool = False


def _constants(operands: Operands, epilogue: Epilogue, gpu: Gpu) -> dict[str, DType | int]:
    return {
        "Token": operands.token,
        "Weight": operands.weight,
        "Result": epilogue.result,
        "TOKEN_GROUPS": operands.token_groups,
        "SCALING": int(operands.scaling),
        "Scale": operands.scale,
        "GROUP": operands.group,
        "Zero": UINT8 if operands.zero is None else operands.zero,
        "ZEROS": operands.zero is not None,
        "FACTORS": operands.factors,
        "PROMOTED": operands.promoted(gpu),
        "HOPPER": gpu.hopper,
        "ACTIVATION": KINDS.index(epilogue.activation),
        "GATED": epilogue.gated,
        "GATHER": epilogue.gather,
        "WEIGHTED": epilogue.weighted,
        "BIASED": epilogue.biased,
    }


@cache
def gemm_kernel(operands: Operands, epilogue: Epilogue, tile: Tile, gpu: Gpu) -> CudaKernel:
    ring = pipeline(tile, operands, gpu)
    return cuda_kernel(
        "gemm/gemm.cu",
        "gemm",
        **_constants(operands, epilogue, gpu),
        ROUTED=False,
        ROWS=tile.rows,
        TOKENS_AS_M=tile.rows == widest_tile(operands, gpu).rows == HALF_ROWS,
        CLUSTER=tile.cluster,
        TEAM=tile.team,
        BOX_ROWS=tile.box_rows,
        STAGES=ring.stages,
        STAGING_ROWS=ring.staging_rows,
        SHARED_BYTES=ring.shared_bytes,
    )


@cache
def gemv_kernel(
    operands: Operands,
    epilogue: Epilogue,
    tile: Tile,
    gpu: Gpu,
    pipeline: ThinPipeline,
    ids: tuple[DType, DType | None] | None = None,
) -> CudaKernel:
    """`ids` has the types of the ids and of the expert map, if it reads those and no list."""
    return cuda_kernel(
        "gemv/gemv.cu",
        "gemv",
        **_constants(operands, epilogue, gpu),
        **id_constants(*ids or (INT32, None)),
        ROUTED=ids is not None,
        Rounded=operands.multiplied,
        INVARIANT=tile.invariant,
        ROWS=pipeline.rows,
        TEAM=tile.team,
        WARPS=pipeline.warps,
        RINGS=pipeline.rings,
        GANG=pipeline.gang,
        DEPTH=pipeline.depth,
        MOST_UNITS=pipeline.units,
        FIXED_BYTES=pipeline.fixed_bytes,
    )
