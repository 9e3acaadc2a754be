"""The public verbs. Each checks its arguments, then calls its twin in `reference` or in `gpu`."""

from .activate import activate
from .matmul import matmul
from .moe import moe, workspace_size
from .permutation import check_ids, combine, dispatch, plan
from .quantize import dequantize, quantize
from .route import route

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
