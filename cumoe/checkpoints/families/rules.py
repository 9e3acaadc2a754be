"""The ways in which a config.json sets up an MoE block. A `Family` picks one of each kind."""

from typing import Any

from ...activations import SWIGLU, Activation
from ..config import Config

# Which layers are MoE.


def all_layers(config: Config, layers: range) -> list[int]:
    return list(layers)


def deepseek_layers(config: Config, layers: range) -> list[int]:
    first = config.integer("first_k_dense_replace", least=0)
    step = config.integer("moe_layer_freq", 1)
    return [layer for layer in layers[first:] if layer % step == 0]


def qwen_layers(config: Config, layers: range) -> list[int]:
    step = config.integer("decoder_sparse_step", 1)
    dense = set(config.integers("mlp_only_layers", []))
    return [layer for layer in layers[step - 1 :: step] if layer not in dense]


def llama4_layers(config: Config, layers: range) -> list[int]:
    step = config.integer("interleave_moe_layer_step", 1)
    chosen = set(config.integers("moe_layers", list(layers[step - 1 :: step])))
    return [layer for layer in layers if layer in chosen]


# The keywords of `Router`.


def normalized_softmax(config: Config) -> dict[str, Any]:
    return {"score": "softmax", "normalize": True}


def softmax(config: Config) -> dict[str, Any]:
    return {"score": "softmax", "normalize": config.flag("norm_topk_prob", False)}


def sigmoid(config: Config) -> dict[str, Any]:
    return {"score": "sigmoid", "normalize": False}


def grouped_sigmoid(config: Config) -> dict[str, Any]:
    return {
        "score": config.choice("scoring_func", ["sigmoid"], "sigmoid"),
        "n_groups": config.integer("n_group"),
        "top_groups": config.integer("topk_group"),
        "normalize": config.flag("norm_topk_prob"),
        "scale": config.number("routed_scaling_factor"),
    }


# The activation.


def swiglu(config: Config) -> Activation:
    config.choice("hidden_act", ["silu", "swish"], "silu")
    return SWIGLU


def clamped_swiglu(config: Config) -> Activation:
    alpha, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
    return Activation(kind="swiglu", alpha=alpha, beta=1.0, limit=limit)


# The width of the shared expert.


def no_shared_expert(config: Config) -> int:
    return 0


def deepseek_shared_width(config: Config) -> int:
    return config.integer("n_shared_experts", 0, least=0) * config.integer("moe_intermediate_size")


def qwen2_shared_width(config: Config) -> int:
    return config.integer("shared_expert_intermediate_size", least=0)


def llama4_shared_width(config: Config) -> int:
    return config.integer("intermediate_size")
