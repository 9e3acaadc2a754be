"""The architectures, as data: where each keeps its MoE block, and how its config sets it up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..activations import SWIGLU, Activation
from ..base.limits import MAX_EXPERTS
from ..verbs.boundary import import_gpu
from ..verbs.route import check_rule
from .config import Config

MAX_LAYERS = 4096  # Far beyond any model, and few enough to list.

# transformers 5's own names, which it may save in place of a family's published ones.
BLOCK = "mlp"
ROUTER = "router"
STACKS = ("experts.gate_up_proj", "experts.down_proj")


# Which layers are MoE.


def all_layers(config: Config, layers: range) -> list[int]:
    return list(layers)


def deepseek_layers(config: Config, layers: range) -> list[int]:
    first = config.integer("first_k_dense_replace", least=0)
    step = config.integer("moe_layer_freq", 1)
    return [layer for layer in layers[first:] if layer % step == 0]


def qwen_layers(config: Config, layers: range) -> list[int]:
    step = config.integer("decoder_sparse_step", 1)
    dense = config.integers("mlp_only_layers", [])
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


@dataclass(frozen=True)
class Family:
    """An architecture. Names are relative to the block, `model.layers.<layer>.<block>.`."""

    # The config.
    routing: Callable[[Config], dict[str, Any]]
    moe_layers: Callable[[Config, range], list[int]] = all_layers
    activation: Callable[[Config], Activation] = swiglu
    shared_width: Callable[[Config], int] = no_shared_expert
    count_key: str = "num_local_experts"
    width_key: str = "intermediate_size"

    # The router.
    root: str = "model"
    block: str = BLOCK
    router: str = "gate"
    correction_bias: bool = False

    # The experts: `experts.<e>.<projection>` for gate, up and down, or else two stacks.
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacks: tuple[str, str] = STACKS
    transposed: bool = False  # The stacks are [E, K, N]. Shapes cannot tell when N = K.
    interleaved: bool = False  # Gate and up alternate, instead of gate coming first.
    biases: bool = False  # On the router and on every projection.
    weight_on_input: bool = False

    # The shared expert, and the module that weights its output.
    shared: str = "shared_expert"
    shared_gate: str | None = None

    def prefixes(self, layer: int) -> list[str]:
        """Where the block may be: as published, then as transformers 5 names it."""
        roots, blocks = (self.root, "model"), (self.block, BLOCK)
        return [f"{root}.layers.{layer}.{block}." for root in roots for block in blocks]


DEEPSEEK_V3 = Family(
    routing=grouped_sigmoid,
    moe_layers=deepseek_layers,
    shared_width=deepseek_shared_width,
    count_key="n_routed_experts",
    width_key="moe_intermediate_size",
    correction_bias=True,
    shared="shared_experts",
)
QWEN3 = Family(
    routing=softmax,
    moe_layers=qwen_layers,
    count_key="num_experts",
    width_key="moe_intermediate_size",
)
QWEN2 = replace(QWEN3, shared_width=qwen2_shared_width, shared_gate="shared_expert_gate")
OLMOE = Family(routing=softmax, count_key="num_experts")
MIXTRAL = Family(
    routing=normalized_softmax,
    block="block_sparse_moe",
    projections=("w1", "w3", "w2"),
)
GRANITE = Family(
    routing=normalized_softmax,
    block="block_sparse_moe",
    router="router.layer",
    stacks=("input_linear.weight", "output_linear.weight"),
)
GPT_OSS = Family(
    routing=normalized_softmax,
    activation=clamped_swiglu,
    router="router",
    transposed=True,
    interleaved=True,
    biases=True,
)
LLAMA4 = Family(
    routing=sigmoid,
    moe_layers=llama4_layers,
    shared_width=llama4_shared_width,
    root="language_model.model",
    block="feed_forward",
    router="router",
    transposed=True,
    weight_on_input=True,
)

# By `model_type`.
FAMILIES = {
    "deepseek_v3": DEEPSEEK_V3,
    "glm4_moe": DEEPSEEK_V3,
    "gpt_oss": GPT_OSS,
    "granitemoe": GRANITE,
    "llama4": LLAMA4,
    "llama4_text": LLAMA4,
    "mixtral": MIXTRAL,
    "olmoe": OLMOE,
    "qwen2_moe": QWEN2,
    "qwen3_moe": QWEN3,
}


class Architecture:
    """What a config.json says of a model's MoE layers, all checked before any weight is fetched."""

    def __init__(self, config: Config, for_gpu: bool = False) -> None:
        self.family = family = FAMILIES[config.choice("model_type", FAMILIES)]
        if "text_config" in config:
            config = config.section("text_config")
        # transformers 5 saves the count of some families under this one name.
        count_key = "num_local_experts" if "num_local_experts" in config else family.count_key

        self.layers = range(config.integer("num_hidden_layers", most=MAX_LAYERS))
        self.moe_layers = family.moe_layers(config, self.layers)
        self.num_experts = config.integer(count_key, most=MAX_EXPERTS)
        self.k = config.integer("num_experts_per_tok", most=self.num_experts)
        self.hidden = config.integer("hidden_size")
        self.width = config.integer(family.width_key)
        self.shared_width = family.shared_width(config)
        self.routing = family.routing(config)
        self.activation = family.activation(config)
        self._check_routing(config, for_gpu)

    def _check_routing(self, config: Config, for_gpu: bool) -> None:
        """As `Router` would, once its weight had been fetched."""
        call = f"{config.where}: num_experts_per_tok, n_group and topk_group make no router"
        rule = check_rule(call, self.num_experts, self.k, **self.routing)
        if for_gpu:
            import_gpu().check_router(call, self.k, rule["n_groups"])
