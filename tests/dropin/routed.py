"""Small layers in each mode of `cutlass_fused_moe`, as upstream's tensors and as `Experts`."""

from dataclasses import replace
from types import SimpleNamespace

import cases
import formulas
import numpy as np
from exchange import as_experts, swizzle

from cumoe import FP8_BLOCK, FP8_GROUP, FP8_TENSOR, MXFP4, NVFP4
from cumoe.base.dtypes import BF16, E4M3, FP32, INT32, INT64

T, E, H, INNER = 24, 3, 256, 128
FLAGS = {"mxfp4": {"use_w4_group_scaling": True}, "block": {"use_deepseek_fp8_block_scale": True}}


def stacks(rng, storage, gated=True):
    w13 = cases.matrix(rng, (E, INNER * (1 + gated), H), storage, H**-0.5)
    return w13, cases.matrix(rng, (E, H, INNER), storage, INNER**-0.5)


def layer(rng, mode, input_scale=None, hidden_scale=None):
    """A layer and its tokens. Static scales multiply, and are one number or one for each expert."""
    storage = {"bf16": BF16, "fp8": FP8_TENSOR, "fp4": NVFP4, "mxfp4": MXFP4, "block": FP8_BLOCK}
    w13, w2 = stacks(rng, storage[mode])
    act_format = {"fp8": FP8_TENSOR, "fp4": NVFP4, "block": FP8_GROUP}.get(mode)
    top = {"fp8": 448, "fp4": 2688}.get(mode)
    if top is not None:
        input_scale = np.array(input_scale or 7.1, FP32) / np.float32(top)
        hidden_scale = np.array(hidden_scale or 9.3, FP32) / np.float32(top)

    tensors, scales = ((w13, w2) if mode == "bf16" else (w13.data, w2.data)), ()
    if mode == "fp8":
        first, second = w13.scale.ravel() * input_scale, w2.scale.ravel() * hidden_scale
        scales = first, np.asarray(1 / hidden_scale), second, np.asarray(input_scale)
    elif mode == "fp4":
        tensors = tuple(codes.view(INT64) for codes in tensors)
        for w, outer in ((w13, input_scale), (w2, hidden_scale)):
            blocks = swizzle(w.scale).view(INT32)
            scales += np.asarray(1 / outer), blocks, w.outer_scale.ravel() * outer
    elif mode != "bf16":
        scales = tuple(w.scale.view(INT32) if mode == "mxfp4" else w.scale for w in (w13, w2))
    if mode in ("fp8", "block"):
        tensors = tuple(codes.view(E4M3) for codes in tensors)

    ids, weights = cases.routing(rng, T, E, 2)
    static = None if input_scale is None else input_scale.ravel()[:1]
    return SimpleNamespace(
        x=cases.tokens(rng, T, H, act_format or BF16, act_format, static),
        ids=ids,
        weights=weights,
        tensors=tensors,
        scales=scales,
        experts=as_experts(w13, w2, up_first=True, act_format=act_format),
        static={"input_scale": input_scale, "hidden_scale": hidden_scale},
        element=act_format and act_format.element,
    )


def expected(layer, x=None, offset=0, **changes):
    """The formulas, an expert at a time, since each may have static scales of its own."""
    x, total = layer.x if x is None else x, 0
    for e in range(E):
        own = {
            k: v if v is None else np.broadcast_to(v, E)[e : e + 1] for k, v in layer.static.items()
        }
        experts = replace(layer.experts, **own, **changes)
        total += formulas.moe(x, experts, np.where(layer.ids - offset == e, e, -1), layer.weights)
    return total
