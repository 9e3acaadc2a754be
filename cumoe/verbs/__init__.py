"""The public verbs. Each checks its arguments, then calls its namesake in `reference` or `gpu`."""

from .activate import activate
from .combine import combine
from .dispatch import dispatch
from .matmul import matmul
from .moe import moe, workspace_size
from .plan import check_ids, plan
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
