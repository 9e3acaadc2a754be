"""Reads the MoE layers of a published checkpoint, and writes whole ones.

Each module builds only on those below it:

    writing      `quantize_checkpoint`, and the compressed-tensors format
    loader       `load`: one layer, in one call
    checkpoint   `Checkpoint`: a model that is opened once
    survey       a layer's schemes and size, by the config alone
    assembly     puts the router, the experts and what is around them together
    experts      reads, quantizes and stacks the experts' weights
    request      the caller's keywords
    block        which of a block's tensors are which projection
    parts        the bytes that a rank needs, if it holds only some experts
    places       where a layer's block is
    families     what each architecture calls its tensors, and how it routes
    schemes      one reader for each way of quantizing a projection
    slicing      one rank's slice of each expert's width
    stacking     experts that are read one at a time, gathered into one array or `QArray`
    linear       the tensors of one expert's projection
    sources      the files and the config that a name stands for
    config       checked access to config.json
    storage      tensors, from safetensors files in a folder or on Hugging Face
"""

from .checkpoint import Checkpoint
from .loader import load, moe_layers
from .writing import quantize_checkpoint

__all__ = ["Checkpoint", "load", "moe_layers", "quantize_checkpoint"]
