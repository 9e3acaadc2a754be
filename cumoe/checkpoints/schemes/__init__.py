"""Quantization methods: each turns a checkpoint's config into the `Scheme` of each module.

detection    which method a checkpoint has
dense        any one linear layer, by its name
inputs       the format and the static scales of activations
floats       FP8, MXFP8 and MXFP4, with DeepSeek's, MiniMax's and Mistral's variants
integers     GPTQ, AWQ, AutoRound and W4AFP8
compressed   compressed-tensors
modelopt     ModelOpt
quark        Quark
method       what a method provides
patterns     the names and regular expressions by which configs pick modules
readers      the tensors of one projection as a `QArray`, if they are laid out as one
words        the same, if its integers are packed into words
scheme       what a method says of one module
"""

from .dense import is_quantized, read_linear, shape_of
from .detection import find_method, method_of
from .inputs import settle_inputs
from .method import Method
from .scheme import Scheme

__all__ = [
    "Method",
    "Scheme",
    "find_method",
    "is_quantized",
    "method_of",
    "read_linear",
    "settle_inputs",
    "shape_of",
]
