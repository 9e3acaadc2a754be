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
    token_factors: bool = False
    power_scales: bool = False


def _constants(operands: Operands, epilogue: Epilogue, gpu: Gpu) -> dict[str, DType | int]:
    return {
        "token": operands.token,
        "weight": operands.weight,
        "result": epilogue.result,
        "token_groups": operands.token_groups,
        "scaling": int(operands.scaling),
        "scale": operands.scale,
        "group": operands.group,
        "zero": UINT8 if operands.zero is None else operands.zero,
        "has_zeros": operands.zero is not None,
        "has_factors": operands.factors,
        "promoted": operands.promoted(gpu),
        "hopper": gpu.hopper,
        "activation": KINDS.index(epilogue.activation),
        "gated": epilogue.gated,
        "gather": epilogue.gather,
        "weighted": epilogue.weighted,
        "biased": epilogue.biased,
        "token_factors": epilogue.token_factors,
        "power_scales": epilogue.power_scales,
    }


@cache
def gemm_kernel(operands: Operands, epilogue: Epilogue, tile: Tile, gpu: Gpu) -> CudaKernel:
    ring = pipeline(tile, operands, gpu)
    return cuda_kernel(
        "gemm/gemm.cu",
        "gemm",
        **_constants(operands, epilogue, gpu),
        planless=False,
        rows=tile.rows,
        unswapped=tile.rows == widest_tile(operands, gpu).rows == HALF_ROWS,
        multicast=tile.cluster,
        cluster_k=tile.team,
        box_rows=tile.box_rows,
        stages=ring.stages,
        staging_rows=ring.staging_rows,
        shared_bytes=ring.shared_bytes,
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
        planless=ids is not None,
        rounded=operands.multiplied,
        invariant=tile.invariant,
        rows=pipeline.rows,
        cluster_k=tile.team,
        warps=pipeline.warps,
        rings=pipeline.rings,
        warps_k=pipeline.gang,
        stages=pipeline.depth,
        max_panels=pipeline.units,
        fixed_bytes=pipeline.fixed_bytes,
    )
