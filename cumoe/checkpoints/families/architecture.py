"""A config, read by its family's rules. All of it is checked before any weight is fetched."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from ...activations import Activation
from ...base.limits import MAX_EXPERTS, check_router
from ...reference.route import Rule
from ...verbs.route import check_rule
from ..config import Config
from . import sigmoid, softmax
from .family import INNER, OUTER, Family, Norm
from .keys import Keys

FAMILIES = dict(sorted((sigmoid.FAMILIES | softmax.FAMILIES).items()))
"""By `model_type`. A type that ends in "_text" is the same family, with no wrapper around it."""

# Where a model that also takes images or sound keeps the config of its language model.
TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")


@dataclass(frozen=True)
class Settings:
    """What the config says of one MoE layer.

    Attributes:
        num_experts: The routed ones, without `identity_experts` or `routed_shared`.
        k: How many of the router's outputs a token takes, the `routed_shared` ones included.
        latent: The size of the routed experts' inputs and outputs: `hidden`, unless projected.
        shared_width: 0 if there is no shared expert.
        routed_shared: How many shared experts the router weighs. If 0, there is at most one.
        routing: Keywords of `Router`.
        is_averaged: The output is the mean of the routed and the shared part, not their sum.
        norms: Those of the family that are turned on, each with its epsilon.
    """

    num_experts: int
    identity_experts: int
    k: int
    hidden: int
    latent: int
    is_projected: bool
    width: int
    shared_width: int
    routed_shared: int
    routing: dict[str, Any]
    has_bias: bool
    is_averaged: bool
    activation: Activation
    shared_activation: Activation
    norms: dict[str, tuple[Norm, float]]

    @property
    def outputs(self) -> int:
        """The rows of the router's weight."""
        return self.num_experts + self.identity_experts + self.routed_shared


class Architecture:
    """A model's family and layers, or those of its family's `companion`.

    Attributes:
        config: That of the language model, if it is one part of a larger model.
        layers: The decoder layers. Prediction layers are numbered on from the last.
    """

    def __init__(self, config: Config, companion: Family | None = None) -> None:
        self._whole_config, configs = config, nested(config)
        self.model_type, family = family_of(configs)
        if len(configs) == 1 and family.root in (INNER, OUTER):
            family = family.but(root=Family.root)
        text = configs[-1]
        if companion is not None:
            family = companion
            if family.config_path:
                text = reduce(Config.section, family.config_path, config)
        if family.restated:
            text = Config(family.restated(text), text.where)
        if family.section:
            text = Config(text.values | text.section(family.section).values, text.where)
        self.family = family
        self.config = Keys(text.values, text.where, family.renamed, family.defaults)

        is_moe = family.layers(self.config)
        self.layers = range(len(is_moe))
        self.moe_layers = [layer for layer in self.layers if is_moe[layer]]
        for layer in self.moe_layers:
            self.settings(layer)

    def companion(self) -> "Architecture | None":
        """The model's second MoE, if it has one."""
        family, config = self.family.companion, self._whole_config
        if family is None or any(key not in config for key in family.config_path[:1]):
            return None
        is_enabled = family.enabled_by is None or config.flag(family.enabled_by, True)
        return Architecture(config, family) if is_enabled else None

    @property
    def first_expert(self) -> int:
        """The number in the name of each block's first."""
        return self.config.integer("num_experts") if self.family.expert_set else 0

    def settings(self, layer: int, for_gpu: bool = False) -> Settings:
        # With two sets of experts, a list has a value for each set and not for each layer.
        expert_set = self.family.expert_set
        config = replace(self.config, layer=layer if expert_set is None else expert_set)
        if layer not in self.layers:
            own = {key: to for key, to in self.family.renamed_in_prediction.items() if to in config}
            config = replace(config, renamed={**config.renamed, **own})
        settings = read_settings(self.family, config)

        # `Router` would check this too, but only once its weight had been fetched.
        call = f"{config.where}: num_experts_per_tok, n_group and topk_group make no router"
        rule = check_rule(call, settings.outputs, Rule(settings.k, **settings.routing))
        if for_gpu:
            check_router(call, rule.k, rule.n_groups)
        return settings


def nested(config: Config) -> list[Config]:
    """A config, and those within it on the way to the language model's."""
    configs = [config]
    while key := next((key for key in TEXT_CONFIGS if key in configs[-1]), None):
        configs.append(configs[-1].section(key))
    return configs


def family_of(configs: list[Config]) -> tuple[str, Family]:
    """That of the outermost type that is known, since any model may wrap a language model."""
    for config in configs:
        name = config.text("model_type", "")
        if family := FAMILIES.get(name.removesuffix("_text")):
            return name, family
    if "dim" in configs[0] and "moe" in configs[0]:  # Mistral's params.json names no type.
        return "mistral", softmax.MISTRAL_PARAMS
    name = configs[0].choice("model_type", FAMILIES)  # It raises.
    return name, FAMILIES[name]


def read_settings(family: Family, config: Keys) -> Settings:
    for key, value in family.requires.items():
        config.choice(key, [value], value)
    count, hidden = config.integer("num_experts", most=MAX_EXPERTS), config.integer("hidden_size")
    routing = {key: value for rule in family.routing for key, value in rule(config).items()}
    k = routing.pop("k", None) or config.integer("num_experts_per_tok", most=count)

    width_key = next((key for key in family.width_keys if key in config), family.width_keys[0])
    width = config.integer(width_key)
    routed_shared = config.integer("n_shared_experts") if family.routed_shared else 0
    shared_width = family.shared_width(config, width) if family.shared else 0

    combination = config.choice("shared_expert_combination_strategy", ["sum", "average"], "sum")
    if is_averaged := shared_width > 0 and combination == "average":
        routing["scale"] = routing.get("scale", 1.0) / 2
    is_projected = bool(family.latent) and "moe_latent_size" in config
    return Settings(
        num_experts=count,
        identity_experts=config.integer("zero_expert_num", 0, least=0),
        k=k + routed_shared,
        hidden=hidden,
        latent=config.integer("moe_latent_size") if is_projected else hidden,
        is_projected=is_projected,
        width=width,
        shared_width=width if routed_shared else shared_width,
        routed_shared=routed_shared,
        routing=routing,
        has_bias=family.bias is not None and is_on(config, family.bias_flag),
        is_averaged=is_averaged,
        activation=family.activation(config),
        shared_activation=(family.shared_activation or family.activation)(config),
        norms={
            place: (norm, config.number(norm.eps))
            for place, norm in family.norms.items()
            if is_on(config, norm.flag) and (is_projected or place != "sum")
        },
    )


def is_on(config: Config, flag: str | None) -> bool:
    return flag is None or config.flag(flag, False)
