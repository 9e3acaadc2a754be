"""The verbs in plain NumPy and float32: what runs on the CPU, and what the kernels must match.

Each takes NumPy arrays and the arguments of its twin in `cumoe`, and leaves checking them to it.
"""

from .activate import activate
from .matmul import matmul
from .moe import moe
from .permutation import combine, copy_rows, dispatch, plan
from .quantize import dequantize, quantize
from .ranks import destinations, sum_ranks
from .route import route

__all__ = [
    "activate",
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
]
