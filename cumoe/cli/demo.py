"""A layer with DeepSeek-V3's routing, and random weights."""

import numpy as np

from ..experts import Experts
from ..formats import BF16, FP32, Format
from ..layer import MoE
from ..qarray import Operand
from ..router import Router
from ..values import move
from ..verbs import quantize

EXPERTS = 32
"""As many as one of eight ranks holds: 1.5 GB in FP8 at full size, with the shared expert."""

FULL_SIZE, CPU_SIZE = (7168, 2048), (896, 256)
"""H and I."""

_CYCLE = 1_000_003
"""Drawing every weight would take a minute, so this many repeat. A prime makes all rows differ."""


def deepseek_layer(
    hidden: int, inner: int, device: str, format: Format | None, act_format: Format | None
) -> MoE:
    """The layer, with the same BF16 weights each time, quantized to `format` if there is one."""
    rng = np.random.default_rng(0)

    def weights(*shape: int) -> Operand:
        cycle = rng.normal(0, shape[-1] ** -0.5, _CYCLE).astype(BF16)
        stack = move(np.resize(cycle, shape), device)
        return stack if format is None else quantize(stack, format)

    def experts(count: int) -> Experts:
        gate, up = weights(count, inner, hidden), weights(count, inner, hidden)
        return Experts(gate, up, weights(count, hidden, inner), act_format=act_format)

    router = Router(
        rng.normal(0, hidden**-0.5, (EXPERTS, hidden)).astype(BF16),
        8,
        score="sigmoid",
        bias=rng.normal(0, 0.02, EXPERTS).astype(FP32),
        n_groups=8,
        top_groups=4,
        scale=2.5,
    )
    return MoE(router.to(device), experts(EXPERTS), shared=experts(1))
