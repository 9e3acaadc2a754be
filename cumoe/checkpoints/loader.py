"""`load` and `moe_layers`, for a checkpoint that is opened for one call."""

from ..calibration import Importance
from ..formats import Format
from ..layer import MoE
from ..shares import Share
from .checkpoint import Checkpoint, short_errors
from .families import Architecture
from .request import ActFormat, Request
from .sources import Source, open_config, open_files


def load(
    source: Source,
    layer: int,
    *,
    device: str = "cpu",
    format: Format | None = None,
    act_format: ActFormat = "checkpoint",
    revision: str | None = None,
    share: Share | None = None,
    importance: Importance | None = None,
) -> MoE:
    """One MoE layer of a checkpoint. Only that layer's tensors are downloaded and read.

    For several layers, open a `Checkpoint` once.

    Args:
        source: A folder with `config.json` and safetensors files, or a name on Hugging Face.
        layer: The index of a decoder layer, from 0. Prediction layers follow the last.
        device: "cpu", "cuda" or "cuda:N". On a GPU, float32 experts are rounded to BF16.
        format: What to quantize the experts of an unquantized checkpoint to, as they are read.
            Their scales are searched for, as by `quantize(..., search=True)`.
        act_format: What the experts' inputs are quantized to: a `Format`, with dynamic scales;
            None for nothing; or "checkpoint" for what the model was published with. Its static
            scales are kept if all experts have the same, and otherwise each token gets its own.
            Experts that a quantized checkpoint left unquantized take unquantized inputs.
        revision: A branch, tag or commit on Hugging Face.
        share: Read only one rank's experts, and only its slice of them: see `cumoe.parallel`.
        importance: With `format`, what each input column of the routed experts counts for in the
            search: `[E, H]` for gate and up, and `[E, I]` for down; or an `Importance`.
    """
    Request(device, format, act_format, share, importance)  # Checked before any download.
    return Checkpoint(source, revision=revision).layer(
        layer,
        device=device,
        format=format,
        act_format=act_format,
        share=share,
        importance=importance,
    )


@short_errors()
def moe_layers(source: Source, *, revision: str | None = None) -> list[int]:
    """The decoder layers of a checkpoint that are MoE. Only the config is downloaded and read."""
    config, _ = open_config(open_files(source, revision))
    return Architecture(config).moe_layers
