"""Writes whole checkpoints in the compressed-tensors format.

quantizing    `quantize_checkpoint`, which streams an unquantized checkpoint into a `Writer`
loaded        writes the layers of a model that is in memory
handover      the config, and what plain transformers needs where it would misread the experts
naming        the modules that experts are written as, and the stacks that those stand for
writer        collects tensors into shards, and ends with their index and config.json
encoding      a format as compressed-tensors describes it, and a matrix as its tensors
unpacking     undoes what `QArray.packed` did to the scales
other_files   the tokenizer, and all else of the source that is not its weights
destination   a folder whose files appear only once all of them are written
"""

from .quantizing import quantize_checkpoint

__all__ = ["quantize_checkpoint"]
