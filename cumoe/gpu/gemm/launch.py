"""The launch of a GEMM, for `matmul` and for the fused layer; and the settings of gemm.cu."""

from ...base.limits import ceil_div
from ...runtime.architecture import Gpu
from ...runtime.builder import launch
from ...runtime.compile import CudaKernel, cuda_kernel
from ...runtime.tensor_map import TensorMap
from . import config
from .config import SUBTILE_ROWS, Operands, Tile
from .gemv import gemv
from .product import Epilogue, Product, matmul_config
from .schedule import Dependency, Schedule

_GEMM_THREADS = 384


def gemm(schedule: Schedule, product: Product, dependency: Dependency = Dependency.ON_ALL) -> None:
    """Launch the next GEMM of a schedule."""
    tile, gpu, operands = schedule.tile, schedule.gpu, product.operands
    k_blocks = ceil_div(product.weights.shape[1], operands.block_k)
    params = product.params(schedule.params(dependency, k_blocks))
    if tile.is_gemv:
        gemv(schedule, product, params)
        return

    fetched = config.fetched_bytes(tile, operands)
    weight_maps = product.weights.maps(operands.weight_bytes, fetched) if gpu.hopper else ()
    maps = (TensorMap * 3)(*weight_maps)
    if gpu.hopper and not product.epilogue.gather:
        sizes = params.columns * operands.token.itemsize, schedule.rows, 1
        maps[2] = TensorMap(
            params.tokens.data, sizes, (params.tokens.stride,) * 2, (128, tile.box_rows), 256
        )
    kernel = gemm_kernel(operands, product.epilogue, tile, gpu)
    shared = config.pipeline(tile, operands, gpu).shared_bytes
    cluster = tile.multicast * tile.cluster_k
    launch(kernel, schedule.ctas, _GEMM_THREADS, maps, params, shared=shared, cluster=cluster)


def gemm_kernel(operands: Operands, epilogue: Epilogue, tile: Tile, gpu: Gpu) -> CudaKernel:
    return cuda_kernel(
        "gemm/gemm.cu",
        **matmul_config(operands, epilogue, gpu),
        planless=False,
        rows=tile.rows,
        unswapped=tile.rows == SUBTILE_ROWS and not operands.decoded,
        ctas_per_sm=tile.ctas_per_sm,
        multicast=tile.multicast,
        cluster_k=tile.cluster_k,
        box_rows=tile.box_rows,
        **config.pipeline(tile, operands, gpu)._asdict(),
    )
