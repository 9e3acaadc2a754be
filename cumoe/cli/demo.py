"""A layer with DeepSeek-V3's routing and formats, and random weights."""

import numpy as np

from ..experts import Experts
from ..formats import BF16, FP8_BLOCK, FP8_GROUP, FP8_TENSOR, FP32, scale_shape
from ..layer import MoE
from ..qarray import QArray
from ..router import Router
from ..verbs import quantize

EXPERTS = 32
"""As many as one of eight ranks holds: 1.5 GB at full size, with the shared expert."""

FULL_SIZE, CPU_SIZE = (7168, 2048), (896, 256)
"""H and I."""

_CYCLE = 1_000_003
"""Drawing every weight would take a minute, so this many repeat. A prime makes all rows differ."""


def deepseek_layer(hidden: int, inner: int) -> MoE:
    """The layer, in NumPy arrays."""
    rng = np.random.default_rng(0)

    def weights(*shape: int) -> QArray:
        cycle = quantize(rng.standard_normal((1, _CYCLE), FP32), FP8_TENSOR)
        factors = rng.uniform(0.5, 1.5, scale_shape(FP8_BLOCK, shape)) * shape[-1] ** -0.5
        return QArray(np.resize(cycle.data, shape), (cycle.scale * factors).astype(FP32), FP8_BLOCK)

    def experts(count: int) -> Experts:
        gate, up = weights(count, inner, hidden), weights(count, inner, hidden)
        return Experts(gate, up, weights(count, hidden, inner), act_format=FP8_GROUP)

    router = Router(
        rng.normal(0, hidden**-0.5, (EXPERTS, hidden)).astype(BF16),
        8,
        score="sigmoid",
        bias=rng.normal(0, 0.02, EXPERTS).astype(FP32),
        n_groups=8,
        top_groups=4,
        scale=2.5,
    )
    return MoE(router, experts(EXPERTS), shared=experts(1))
