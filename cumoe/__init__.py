"""Quantized Mixture-of-Experts inference. NumPy arrays run in NumPy, and GPU arrays in kernels."""

from . import calibration, layouts, parallel
from .activations import GEGLU, GEGLU_TANH, IDENTITY, RELU2, SWIGLU, Activation
from .checkpoints import Checkpoint, load, quantize_checkpoint
from .experts import Experts
from .formats import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    INT4,
    INT8_GROUP,
    INT8_ROW,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
)
from .groups import Groups, Plan
from .layer import MoE
from .norm import RMSNorm
from .projection import Projection
from .qarray import QArray
from .router import Router
from .runtime.architecture import limited_to
from .serving import reload, trace, warm_up
from .verbs.activate import activate
from .verbs.combine import combine
from .verbs.dispatch import dispatch
from .verbs.matmul import matmul
from .verbs.moe import moe, workspace_size
from .verbs.plan import check_ids, plan
from .verbs.quantize import dequantize, quantize
from .verbs.route import route

__version__ = "0.1.0"

__all__ = [
    "FP8_BLOCK",
    "FP8_GROUP",
    "FP8_ROW",
    "FP8_TENSOR",
    "GEGLU",
    "GEGLU_TANH",
    "IDENTITY",
    "INT4",
    "INT8_GROUP",
    "INT8_ROW",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "RELU2",
    "SWIGLU",
    "Activation",
    "Checkpoint",
    "Experts",
    "Format",
    "Groups",
    "MoE",
    "Plan",
    "Projection",
    "QArray",
    "RMSNorm",
    "Router",
    "activate",
    "calibration",
    "check_ids",
    "combine",
    "dequantize",
    "dispatch",
    "layouts",
    "limited_to",
    "load",
    "matmul",
    "moe",
    "parallel",
    "plan",
    "quantize",
    "quantize_checkpoint",
    "reload",
    "route",
    "trace",
    "warm_up",
    "workspace_size",
]
