"""A layer with DeepSeek-V3's routing, and random weights."""

from ..formats import Format
from ..layer import MoE
from .models import MODELS, random_layer

DEMO = MODELS["deepseek-v3"]._replace(experts=32, shared=True)
"""As many experts as one of eight ranks holds: 1.5 GB in FP8 at full size, with the shared one."""

FULL_SIZE, CPU_SIZE = ((model.hidden, model.inner) for model in (DEMO, DEMO.for_numpy()))
"""H and I."""


def deepseek_layer(
    hidden: int, inner: int, device: str, format: Format | None, act_format: Format | None
) -> MoE:
    """The layer, with the same BF16 weights each time, quantized to `format` if there is one."""
    model = DEMO._replace(hidden=hidden, inner=inner, format=format, act_format=act_format)
    return random_layer(model, device)
