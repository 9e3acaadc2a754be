"""The verbs as kernels. Each takes CuPy arrays and the arguments of its twin in `cumoe.reference`.

The arguments are already checked; what is raised here is what only the GPU cannot do.
"""

from .activate import activate
from .combine import combine
from .dispatch import copy_rows, dispatch
from .matmul import matmul
from .moe import moe, workspace_size
from .plan import plan
from .quantize import dequantize, quantize
from .ranks import destinations, sum_ranks
from .route import check_router, route

__all__ = [
    "activate",
    "check_router",
    "combine",
    "copy_rows",
    "dequantize",
    "destinations",
    "dispatch",
    "matmul",
    "moe",
    "plan",
    "quantize",
    "route",
    "sum_ranks",
    "workspace_size",
]
