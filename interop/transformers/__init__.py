"""transformers' models on cumoe.

Importing this module lets any model take `experts_implementation="cumoe"`: it keeps its
routers and shared experts, and its routed experts run on their own parameters.
"""

from transformers.integrations.moe import ExpertsInterface

from .experts import forward
from .inputs import importances, layer_inputs
from .quantizing import quantize

__all__ = ["importances", "layer_inputs", "quantize"]

ExpertsInterface.register("cumoe", forward)
