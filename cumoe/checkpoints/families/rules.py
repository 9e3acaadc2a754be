"""The ways in which a config sets up an MoE block. A `Family` picks among those of each kind."""

import math
from dataclasses import replace
from typing import Any

from ...activations import RELU2, SWIGLU, Activation
from ..config import Config
from .keys import Keys

MAX_LAYERS = 4096  # Far beyond any model, and few enough to list.

Keywords = dict[str, Any]

# A config in the usual keys.


def dots_tower(config: Config) -> Keywords:
    """dots3's vision tower has more experts in each layer, which transformers saves otherwise."""
    k = config.integer("num_experts_per_tok", config.integer("capacity_factor", 2))
    depth = config.integer("num_hidden_layers", 42)
    if "pyramid_num_routed" in config or "mlp_layer_types" not in config:
        counts = [0] * 25 + [*range(4, 65, 4), 64]
        if "pyramid_num_routed" in config:
            counts = _for_each(range(depth), config, "pyramid_num_routed", int)
        ks = [min(k, count) for count in counts]
    else:
        given, kinds = config.section("per_layer_config", {}), config.texts("mlp_layer_types")
        # Its keys are the layers' numbers, which may be padded with zeros.
        given = Config({str(n).zfill(4): own for n, own in given.values.items()}, given.where)
        layers = [given.section(f"{n:04}", {}) for n in range(len(kinds))]
        usual = config.integer("num_local_experts", 64)
        counts = [own.integer("num_local_experts", usual) for own in layers]
        counts = [count * (kind == "sparse") for count, kind in zip(counts, kinds, strict=True)]
        ks = [own.integer("num_experts_per_tok", k) for own in layers]
    scale = config.number("router_scaling_factor", config.number("router_scale", 1.0))
    return {
        "num_hidden_layers": depth,
        "mlp_layer_types": ["sparse" if count > 0 else "dense" for count in counts],
        "hidden_size": config.integer("embed_dim", config.integer("hidden_size", 1536)),
        "hidden_act": config.text("hidden_act", "silu"),
        "moe_intermediate_size": config.integer("moe_intermediate_size", 2112),
        "num_experts": counts,
        "num_experts_per_tok": ks,
        "routed_scaling_factor": scale,
    }


# For each decoder layer, whether it is MoE.


def _layers(config: Config) -> range:
    return range(config.integer("num_hidden_layers", most=MAX_LAYERS))


def all_layers(config: Keys) -> list[bool]:
    return [True for _ in _layers(config)]


def all_if_experts(config: Keys) -> list[bool]:
    """Granite 4 and Gemma 4 have dense models of the same type."""
    is_moe = config.flag("enable_moe_block", True) and config.integer("num_experts", least=0) > 0
    return [is_moe for _ in _layers(config)]


def after_dense(config: Keys) -> list[bool]:
    """By a list of the layers' types if there is one, and otherwise after some dense layers."""
    layers = _layers(config)
    if "mlp_layer_types" in config:
        return [kind == "sparse" for kind in _for_each(layers, config, "mlp_layer_types", str)]
    if isinstance(config.lookup("moe_layer_freq")[1], list):
        first = replace(config, defaults={}).integer("first_k_dense_replace", 0, least=0)
        flags = _for_each(layers, config, "moe_layer_freq", int)
        return [layer >= first and flags[layer] > 0 for layer in layers]
    first = config.integer("first_k_dense_replace", 0, least=0)
    step = config.integer("moe_layer_freq", 1)
    return [layer >= first and layer % step == 0 for layer in layers]


def _for_each(layers: range, config: Config, key: str, kind: type) -> list[Any]:
    """A list may go on past the decoder layers, to the prediction layers."""
    values = config.texts(key) if kind is str else config.integers(key)
    if len(values) < len(layers):
        raise ValueError(f"{config.where}: {key} lists {len(values)} of {len(layers)} layers")
    return values[: len(layers)]


def qwen_layers(config: Keys) -> list[bool]:
    step = config.integer("decoder_sparse_step", 1)
    dense = set(config.integers("mlp_only_layers", config.defaults.get("mlp_only_layers", [])))
    return [(layer + 1) % step == 0 and layer not in dense for layer in _layers(config)]


def llama4_layers(config: Keys) -> list[bool]:
    layers, step = _layers(config), config.integer("interleave_moe_layer_step", 1)
    chosen = set(config.integers("moe_layers", list(layers[step - 1 :: step])))
    return [layer in chosen for layer in layers]


def ernie_layers(config: Keys) -> list[bool]:
    layers, step = _layers(config), config.integer("moe_layer_interval", 1)
    first = config.integer("moe_layer_start_index", 1, least=0)
    last = config.integer("moe_layer_end_index", -1, least=-1)
    chosen = layers[first : last + 1 or None]
    return [layer in chosen and (layer + 1) % step == 0 for layer in layers]


def jamba_layers(config: Keys) -> list[bool]:
    period = config.integer("expert_layer_period", 2)
    offset = config.integer("expert_layer_offset", 1, least=0)
    is_moe = config.integer("num_experts") > 1
    return [is_moe and layer % period == offset for layer in _layers(config)]


def step_layers(config: Keys) -> list[bool]:
    """The numbers of the MoE layers are in a list, or in a string with commas."""
    key, value = config.lookup("moe_layers_enum")
    if value is None or "mlp_layer_types" in config:
        return after_dense(config)
    if isinstance(value, str):
        words = value.replace(",", " ").split()
        numbers = [int(word) if word.isdecimal() and len(word) < 9 else word for word in words]
        config = replace(config, values=config.values | {key: numbers})
    chosen = set(config.integers(key))
    return [layer in chosen for layer in _layers(config)]


def nemotron_layers(config: Keys) -> list[bool]:
    """A layer is only attention, Mamba, an MLP or MoE. The list says how many there are."""
    if "layers_block_type" in config:
        return [kind == "moe" for kind in config.texts("layers_block_type")[:MAX_LAYERS]]
    return [letter == "E" for letter in config.text("hybrid_override_pattern")[:MAX_LAYERS]]


# Keywords of `Router`. With none, it takes the best of a softmax and divides by their sum.


def sigmoid(config: Keys) -> Keywords:
    return {"score": config.choice("scoring_func", ["sigmoid"], "sigmoid")}


def stated_score(config: Keys) -> Keywords:
    return {"score": config.choice("scoring_func", ["softmax", "sigmoid", "sqrtsoftplus"])}


def never_normalize(config: Keys) -> Keywords:
    return {"normalize": False}


def stated_normalize(config: Keys) -> Keywords:
    return {"normalize": config.flag("norm_topk_prob", False)}


def scaled(config: Keys) -> Keywords:
    return {"scale": config.number("routed_scaling_factor", 1.0)}


def groups(config: Keys) -> Keywords:
    if "n_group" not in config or not config.flag("use_grouped_topk", True):
        return {}
    return {"n_groups": config.integer("n_group"), "top_groups": config.integer("topk_group", 1)}


def groups_by_best(config: Keys) -> Keywords:
    if config.choice("topk_method", ["greedy", "group_limited_greedy"], "greedy") == "greedy":
        return {}
    return groups(config) | {"group_score": "max"}


def cohere_score(config: Keys) -> Keywords:
    """Its softmax is over the chosen logits, and so is normalized in any case."""
    if config.choice("scoring_func", ["softmax", "sigmoid"], "softmax") == "softmax":
        return {}
    return {"score": "sigmoid"} | stated_normalize(config)


def dbrx_normalize(config: Keys) -> Keywords:
    """The key is the order of a norm, and only the first is a sum."""
    order = config.choice("moe_normalize_expert_weights", [1, 1.0], 0)
    return {"normalize": order == 1}


def dropped_groups_score_zero(config: Keys) -> Keywords:
    return {"dropped_score": 0.0} if "n_group" in config else {}


def bias_on_logits(config: Keys) -> Keywords:
    return {"choose_by": "logits"}


def capped_logits(config: Keys) -> Keywords:
    cap = config.number("moe_router_logit_softcapping", 0, zero=True)
    return {"softcap": cap} if cap else {}


def multiplied_logits(config: Keys) -> Keywords:
    return {"logit_scale": config.number("output_multiplier")}


def logits_over_root_of_hidden(config: Keys) -> Keywords:
    return {"logit_scale": config.integer("hidden_size") ** -0.5}


def sparsemixer(config: Keys) -> Keywords:
    """It takes two experts, whatever the config says."""
    jitter = config.number("router_jitter_noise", 0.01, zero=True)
    return {"k": 2, "score": "sparsemixer", "jitter": jitter, "normalize": False}


# The activation.


def swiglu(config: Keys) -> Activation:
    config.choice("hidden_act", ["silu", "swish"], "silu")
    return SWIGLU


def dbrx_swiglu(config: Keys) -> Activation:
    config.section("ffn_act_fn", {}).choice("name", ["silu", "swish"], "silu")
    return SWIGLU


def clamped_swiglu(config: Keys) -> Activation:
    return replace(swiglu(config), limit=config.number("swiglu_limit", math.inf))


def gpt_oss_swiglu(config: Keys) -> Activation:
    alpha, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
    return Activation("swiglu", alpha=alpha, beta=1.0, limit=limit)


def step_swiglu(config: Keys, key: str = "swiglu_limits") -> Activation:
    """Each layer has its own limit, where 0 is none."""
    plain, limit = swiglu(config), config.number(key, 0, zero=True)
    return Activation("swiglu_step", limit=limit) if limit else plain


def shared_step_swiglu(config: Keys) -> Activation:
    return step_swiglu(config, "swiglu_limits_shared")


def inkling_swiglu(config: Keys) -> Activation:
    gate, up = config.number("mlp_gate_softcap"), config.number("mlp_up_softcap")
    return Activation("swiglu_softcap", gate_limit=gate, limit=up)


def kimi_swiglu(config: Keys) -> Activation:
    if config.choice("hidden_act", ["silu", "swish", "situ"], "silu") != "situ":
        return SWIGLU
    gate = config.number("activation_situ_beta", 1.0)
    up = config.number("activation_situ_linear_beta", math.inf)
    return Activation("swiglu_softcap", gate_limit=gate, limit=up)


def geglu_tanh(config: Keys) -> Activation:
    config.choice("hidden_activation", ["gelu_pytorch_tanh"], "gelu_pytorch_tanh")
    return Activation("geglu_tanh")


def relu2(config: Keys) -> Activation:
    config.choice("mlp_hidden_act", ["relu2"], "relu2")
    return RELU2


# The width of the shared expert, given that of a routed one. 0 is none.


def counted(config: Keys, width: int) -> int:
    """Several shared experts are stored as one, which is that many times as wide."""
    return config.integer("n_shared_experts", 0, least=0) * width


def stated(config: Keys, width: int) -> int:
    return config.integer("shared_expert_intermediate_size", least=0)


def counted_and_stated(config: Keys, width: int) -> int:
    return counted(config, config.integer("shared_expert_intermediate_size", width))
