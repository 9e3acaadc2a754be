"""Quantization methods: each turns a checkpoint's config into the `Scheme` of each module.

scheme       what a method provides
floats       FP8 and MXFP4
integers     GPTQ, AWQ and W4AFP8
compressed   compressed-tensors
modelopt     ModelOpt
patterns     the regular expressions by which configs pick modules
readers      the tensors of one projection, as a `QArray`
"""

from collections.abc import Callable

from ..config import Config
from .compressed import compressed_tensors
from .floats import fp8, mxfp4
from .integers import awq, gptq, w4afp8
from .modelopt import modelopt
from .scheme import Method, Scheme

__all__ = ["Method", "Scheme", "method_of"]

# By `quant_method`.
METHODS: dict[str, Callable[[Config], Method]] = {
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "gptq": gptq,
    "modelopt": modelopt,
    "mxfp4": mxfp4,
    "w4afp8": w4afp8,
}


def method_of(quantization: Config) -> Method:
    """The method that a `quantization_config` describes. ModelOpt may name only its algorithm."""
    default = "modelopt" if "quant_algo" in quantization else None
    return METHODS[quantization.choice("quant_method", METHODS, default)](quantization)
