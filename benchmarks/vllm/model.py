"""Layers of Qwen3-30B-A3B's shape, with seeded random weights. Nothing here comes from cumoe."""

import zlib
from typing import Any

import torch
from torch import Tensor

VOCABULARY = 1024
SHAPE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 1024,
}
BITS = {"bf16": 16, "fp8": 8, "int4": 4, "mxfp4": 4}
GROUPS = {"int4": 128, "mxfp4": 32}

STD = 0.02
"""That of every matrix but the embedding. It is large enough for the experts to move the logits."""

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
VALUES = {"int4": [code - 8 for code in range(16)], "mxfp4": E2M1 + [-x for x in E2M1]}


def config_of(scheme: str, layers: int) -> dict[str, Any]:
    """Only the experts are quantized."""
    config = SHAPE | {"num_hidden_layers": layers}
    if scheme == "fp8":
        names = "mlp.gate", *(f"self_attn.{p}_proj" for p in "qkvo")
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "ignored_layers": [f"model.layers.{i}.{name}" for i in range(layers) for name in names],
        }
    elif scheme in GROUPS:
        weights = {"num_bits": 4, "strategy": "group", "group_size": GROUPS[scheme]}
        weights["type"] = "int" if scheme == "int4" else "float"
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized" if scheme == "int4" else "mxfp4-pack-quantized",
            "config_groups": {"experts": {"targets": [r"re:.*\.experts\..*"], "weights": weights}},
        }
    return config


def expert_bytes(scheme: str, layers: int) -> int:
    sizes = SHAPE["num_experts"], SHAPE["hidden_size"], SHAPE["moe_intermediate_size"]
    return 3 * layers * torch.Size(sizes).numel() * BITS[scheme] // 8


def fill(model: torch.nn.Module, scheme: str) -> None:
    """Draw each parameter from a seed of its name, so that engines of one scheme agree.

    BF16 experts may be filled in a 4-bit scheme, and then get the values that its codes stand for.
    """
    parameters = {name: x.data for name, x in model.named_parameters()}
    for name, x in parameters.items():
        torch.manual_seed(zlib.crc32(name.removesuffix("_packed").encode()))
        is_expert = name.removesuffix("_packed").endswith(("w13_weight", "w2_weight"))
        if is_expert and name.endswith("_packed"):
            codes, scales = draw_4_bits(scheme, x.view(torch.uint8).shape, x.device)
            x.view(torch.uint8).copy_(codes)
            parameters[name.replace("_packed", "_scale")].copy_(scales)
        elif is_expert and scheme in GROUPS:
            codes, scales = draw_4_bits(scheme, (*x.shape[:-1], x.shape[-1] // 2), x.device)
            for expert, own in enumerate(x):
                own.copy_(decoded(scheme, codes[expert], scales[expert]))
        elif name.endswith("_scale_inv"):
            x.uniform_(0.5 * STD, 1.5 * STD)
        elif "norm" in name:
            x.fill_(1)
        elif name.endswith("weight"):
            std = 1 if "embed" in name or x.dtype == torch.float8_e4m3fn else STD
            x.copy_(torch.empty_like(x, dtype=torch.bfloat16).normal_(0, std))


def draw_4_bits(scheme: str, shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Bytes of two codes, low nibble first, and their scales as a checkpoint stores them."""
    codes = torch.randint(256, shape, dtype=torch.uint8, device=device)
    groups = *shape[:-1], 2 * shape[-1] // GROUPS[scheme]
    if scheme == "mxfp4":  # 2^-8 and 2^-7, for codes whose deviation is 2.9
        return codes, torch.randint(119, 121, groups, dtype=torch.uint8, device=device)
    # Of either sign, or the codes' mean of -0.5 would send every token the same way.
    signs = 2 * torch.randint(2, groups, device=device) - 1
    # Not in the default type, which is BF16 while vLLM loads a model and float32 afterwards.
    sizes = 0.5 + torch.rand(groups, dtype=torch.float32, device=device)
    return codes, (signs * sizes * STD / 4.6).bfloat16()


def decoded(scheme: str, codes: Tensor, scales: Tensor) -> Tensor:
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    values = torch.tensor(VALUES[scheme], device=codes.device)[nibbles.long()]
    factors = 2.0 ** (scales.float() - 127) if scheme == "mxfp4" else scales.float()
    return values * factors.repeat_interleave(GROUPS[scheme], -1)
