"""Reads one MoE layer of a published checkpoint.

Each module builds only on those below it:

    loader     checks the request and opens the checkpoint
    block      puts the router, the experts and the shared expert together
    families   what each architecture calls its tensors, and how it routes
    schemes    one reader for each way of quantizing a projection
    slicing    one rank's slice of each expert's width
    parts      the bytes that a rank needs, if it holds only some experts
    stacking   experts that are read one at a time, gathered into one array or `QArray`
    linear     the tensors of one expert's projection
    config     checked access to config.json
    storage    tensors, from safetensors files in a folder or on Hugging Face
"""

from .loader import load, moe_layers

__all__ = ["load", "moe_layers"]
