"""FlashInfer's low-latency Frost kernels, in CuTe-DSL, for up to eight tokens."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from benchmarks.peers import glue
from benchmarks.peers.flashinfer_layout import MULTIPLE, padded_mxfp4, padded_tokens, up_first
from benchmarks.peers.flashinfer_loader import fused_moe
from benchmarks.problems import Moe, Run, Weight, per_weight

# For each format of weights: Frost's names for it and for the activations, and what packs it.
FORMATS = {
    "bf16": ("BF16", "BF16", "prepare_bf16_weights"),
    "fp8_block": ("DeepSeekFp8", "DeepSeekFp8", "prepare_deepseek_fp8_weights"),
    "int4": ("MXINT4", "BF16", "prepare_mxint4_weight_only_weights"),
    "int4_32": ("MXINT4", "BF16", "prepare_mxint4_weight_only_weights"),
    "mxfp4": ("MXFP4", "BF16", "prepare_mxfp4_weight_only_weights"),
}
# The columns of each GEMM that a warp computes, and for MXFP4 the values that a lane loads at once.
# On tensor cores, which take no 4-bit weights: the routes that share a tile, the stages, and K.
TACTICS: dict[str, list[tuple[Any, ...]]] = {
    "bf16": [("ffma", 1, 2), ("wgmma", 2, 4, 128)],
    "fp8_block": [("ffma", 1, 4), ("wgmma", 2, 4, 128)],
    "int4": [("ffma", 1, 8)],
    "int4_32": [("ffma", 1, 4)],
    "mxfp4": [("ffma", 1, 4, 8, 8)],
}


def candidates(p: Moe) -> list[dict[str, Any]]:
    return [{"tactic": tactic} for tactic in TACTICS[p.w2.format]]


def _parts(w: Weight, parts: int) -> tuple[Tensor, ...]:
    """Codes and any scales, as Frost takes them. Its INT4 is signed, and has groups of 32."""
    if w.scale is None:
        return (w.data,)
    if w.format == "fp8_block":
        return w.data, w.scale
    if w.format == "mxfp4":
        codes, scale = padded_mxfp4(w, parts)
        return codes, scale.view(w.scale.dtype)
    return w.data ^ 0x88, w.scale.repeat_interleave(w.shape[2] // 32 // w.scale.shape[2], 2)


@per_weight
def _prepared(w13: Weight, w2: Weight, top_k: int) -> tuple[Any, Any]:
    """Frost's runner, and the weights for it."""
    api, (experts, _, inner) = fused_moe("api"), w2.shape
    weight, activation, prepare = FORMATS[w2.format]
    backend = api.FrostLowLatencyConfig(max_num_tokens=8)
    config = api.MoEConfig(
        api.RoutingConfig(experts, top_k),
        api.QuantConfig(api.QuantFormat[weight], api.QuantFormat[activation]),
        api.ExpertConfig(inner + -inner % MULTIPLE),
        backend=api.BackendOptions((backend,)),
    )
    module = fused_moe("backends.frost_low_latency.runner")
    runner = module.FrostLowLatencyRunner(config, w2.data.device)
    runner.check_support()
    runner.build()
    parts = *_parts(up_first(w13), 2), *_parts(w2, 1)
    return runner, api.MoEWeightPack({runner.backend_key: getattr(backend, prepare)(*parts)})


def moe(p: Moe, tactic: tuple[Any, ...]) -> Run:
    """With FP8 weights it quantizes BF16 tokens itself. With 4 bits they stay in BF16."""
    api, hidden = fused_moe("api"), p.x.shape[1]
    runner, prepared = _prepared(p.w13, p.w2, p.router.top_k)
    x, scale = padded_tokens(p.x), None if p.x_scale is None else p.x_scale.T.contiguous()
    mode = api.RoutingInputMode.UnpackedPrecomputed

    def run() -> Tensor:
        weights, ids = glue.route(p)
        tokens = api.MoEActivationPack(x, scale, ids, weights, routing_input_mode=mode)
        return runner.forward(runner.pack_inputs(tokens, prepared), tactic)[:, :hidden]

    return run
