"""What a command runs: a checkpoint's layer or a published shape's, and random tokens for it."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from ..base.dtypes import BF16, FP16, FP32, INT32
from ..base.values import device_name, move
from ..checkpoints import load, moe_layers
from ..experts import Experts
from ..formats import FP8_BLOCK, FP8_GROUP, INT4, MXFP4, Format
from ..interop.core.dlpack import Array, device_of
from ..layer import MoE
from ..parallel import Share, cut
from ..qarray import Operand
from ..router import Router
from ..verbs.quantize import quantize

_CYCLE = 1_000_003
"""Drawing every weight would take a minute, so this many repeat. A prime makes all rows differ."""


class Model(NamedTuple):
    """A layer of SwiGLU experts.

    Attributes:
        local: How many of the experts one GPU holds, if not all.
        shared: It has a shared expert, as wide as the others.
        gated: A sigmoid of each token weighs the shared expert.
        routing: The keywords of `Router`. A sigmoid comes with a bias.
        format, act_format, shared_format: Those that it was published in. A shared expert that is
            left in BF16 takes BF16 activations.
    """

    experts: int
    k: int
    hidden: int
    inner: int
    local: int | None = None
    shared: bool = False
    gated: bool = False
    routing: Mapping[str, Any] = {}
    format: Format | None = None
    act_format: Format | None = None
    shared_format: Format | None = None


INT4_32 = Format("int4", (1, 32))
FP8_UE8M0 = Format("e4m3", (1, 128), "e8m0")

_SIGMOID = {"score": "sigmoid", "scale": 2.5}
_GROUPED = {**_SIGMOID, "n_groups": 8, "top_groups": 4}

LAYERS = {
    "deepseek-v3-tp8": Model(
        experts=256, k=8, hidden=7168, inner=256, shared=True, routing=_GROUPED,
        format=FP8_BLOCK, act_format=FP8_GROUP, shared_format=FP8_BLOCK,
    ),
    "qwen3-next-fp8": Model(
        experts=512, k=10, hidden=2048, inner=512, shared=True, gated=True,
        format=FP8_BLOCK, act_format=FP8_GROUP, shared_format=FP8_BLOCK,
    ),
    "qwen3.5-35b-int4": Model(
        experts=256, k=8, hidden=2048, inner=512, shared=True, gated=True, format=INT4
    ),
    "gpt-oss-120b": Model(experts=128, k=4, hidden=2880, inner=2880, format=MXFP4),
    "kimi-k2-tp8-int4": Model(
        experts=384, k=8, hidden=7168, inner=256, shared=True, routing=_SIGMOID, format=INT4_32
    ),
    "deepseek-v4-flash-tp4": Model(
        experts=256, k=6, hidden=4096, inner=512, shared=True, routing=_SIGMOID,
        format=MXFP4, act_format=FP8_UE8M0, shared_format=FP8_BLOCK,
    ),
}  # fmt: skip
"""The benchmark's whole layers. A name with "tp8" is that of one of eight tensor-parallel ranks."""

MODELS = {
    **LAYERS,
    "deepseek-v3": Model(
        experts=256,
        k=8,
        hidden=7168,
        inner=2048,
        local=32,
        routing=_GROUPED,
        format=FP8_BLOCK,
        act_format=FP8_GROUP,
    ),
    "gpt-oss-20b": Model(experts=32, k=4, hidden=2880, inner=2880, format=MXFP4),
    "granite-1b": Model(experts=32, k=8, hidden=1024, inner=512),
    "mixtral-8x7b": Model(experts=8, k=2, hidden=4096, inner=14336),
    "qwen3-30b": Model(experts=128, k=8, hidden=2048, inner=768),
    "qwen3-235b": Model(experts=128, k=8, hidden=4096, inner=1536),
}

DEMO = MODELS["deepseek-v3"]._replace(experts=32, shared=True, shared_format=FP8_BLOCK)
"""As many experts as one of eight ranks holds: 1.5 GB in FP8 at full size, with the shared one."""


class Source(NamedTuple):
    """A layer that has not been read yet.

    Attributes:
        open: Gives the layer, for the `device`, `format`, `act_format` and `share` of `load`.
        unquantized: Gives the weights that a `format` is applied to, in NumPy.
    """

    name: str
    open: Callable[..., MoE]
    unquantized: Callable[[], MoE]


def from_checkpoint(checkpoint: str, layer: int | None) -> Source:
    """By default, its first MoE layer."""
    layer = min(moe_layers(checkpoint), default=0) if layer is None else layer
    read = partial(load, checkpoint, layer)
    return Source(f"{checkpoint}, layer {layer}", read, read)


def from_shape(name: str, model: Model, device: str) -> Source:
    """With an eighth of H and I for NumPy, which would take minutes over the full size."""
    name = f"{name}, with random weights"
    if device == "cpu":
        name = f"{name} and an eighth of H and I"
        model = model._replace(hidden=model.hidden // 8, inner=model.inner // 8)
    plain = model._replace(format=None, act_format=None, shared_format=None)
    return Source(name, partial(random_layer, model), partial(random_layer, plain))


def checkpoint_or_demo(args: Namespace, device: str) -> Source:
    """The layer of `cumoe run`."""
    if args.checkpoint is not None:
        return from_checkpoint(args.checkpoint, args.layer)
    if args.layer is not None:
        raise ValueError("run: --layer picks a layer of a checkpoint, so name one too")
    return from_shape("DeepSeek-shaped", DEMO, device)


def random_layer(
    model: Model,
    device: str = "cpu",
    format: Format | None = None,
    act_format: Format | Literal["checkpoint"] | None = "checkpoint",
    share: Share | None = None,
) -> MoE:
    """What `load` would give of such a model. The weights are quantized from the same BF16 ones."""
    if act_format == "checkpoint":
        act_format = None if format else model.act_format
    format, shared_format = format or model.format, format or model.shared_format
    shared_act_format = None if format and not shared_format else act_format
    rng, hidden, inner = np.random.default_rng(0), model.hidden, model.inner

    def weights(format: Format | None, *shape: int) -> Operand:
        cycle = rng.normal(0, shape[-1] ** -0.5, _CYCLE).astype(BF16)
        stack = move(np.resize(cycle, shape), device)
        return stack if format is None else quantize(stack, format, search=True)

    def experts(count: int, format: Format | None, act_format: Format | None) -> Experts:
        gate, up = weights(format, count, inner, hidden), weights(format, count, inner, hidden)
        return Experts(gate, up, weights(format, count, hidden, inner), act_format=act_format)

    scorer = rng.normal(0, hidden**-0.5, (model.experts, hidden)).astype(BF16)
    biased = model.routing.get("score") == "sigmoid"
    bias = rng.normal(0, 0.02, model.experts).astype(FP32) if biased else None
    whole = MoE(
        Router(scorer, model.k, bias=bias, **model.routing).to(device),
        experts(model.local or model.experts, format, act_format),
        shared=experts(1, shared_format, shared_act_format) if model.shared else None,
        shared_gate=weights(None, 1, hidden) if model.gated else None,
    )
    return whole if share is None else cut(whole, share)


def token_type(moe: MoE) -> np.dtype[Any]:
    """The 16-bit type that the layer was saved for."""
    return FP16 if moe.router.weight.dtype == FP16 else BF16


def random_tokens(moe: MoE, count: int, device: str) -> Array:
    """`[count, H]`, normal, and the same each time."""
    x = np.random.default_rng(0).standard_normal((count, moe.router.weight.shape[1]), FP32)
    return move(x.astype(token_type(moe)), device)


def random_ids(moe: MoE, x: Array) -> Array:
    """Token ids for `x`, on its device. Only a router with a table reads them."""
    count = 1 if moe.router.table is None else len(moe.router.table)
    ids = np.random.default_rng(0).integers(count, size=len(x), dtype=INT32)
    return move(ids, device_name(device_of(x)))
