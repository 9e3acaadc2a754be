"""The public verbs. Each checks its arguments, then calls its twin in `reference` or in `gpu`."""

from .activation import activate
from .gemm import matmul
from .layer import moe, workspace_size
from .permutation import check_ids, combine, dispatch, plan
from .quantization import dequantize, quantize
from .routing import route

__all__ = [
    "activate",
    "check_ids",
    "combine",
    "dequantize",
    "dispatch",
    "matmul",
    "moe",
    "plan",
    "quantize",
    "route",
    "workspace_size",
]
