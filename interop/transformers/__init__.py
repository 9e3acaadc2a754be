"""transformers' models on cumoe.

`from_pretrained` loads a whole model, quantized or not, with each MoE block as one operator.
Importing this module also lets any model take `experts_implementation="cumoe"`: it keeps its
routers and shared experts, and its routed experts run on their own parameters.
"""

from transformers.integrations.moe import ExpertsInterface

from . import saving  # noqa: F401 (it wraps `save_pretrained`)
from .experts import forward
from .inputs import importances, layer_inputs
from .loading import from_pretrained
from .quantizing import quantize

__all__ = ["from_pretrained", "importances", "layer_inputs", "quantize"]

ExpertsInterface.register("cumoe", forward)
