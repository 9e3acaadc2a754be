"""What a config.json says of a model's MoE layers.

known   each model family, as a `Family`
rules   the readers of config keys that families are made of
"""

from ...base.limits import MAX_EXPERTS, check_router
from ...reference.route import Rule
from ...verbs.route import check_rule
from ..config import Config
from .known import FAMILIES

MAX_LAYERS = 4096  # Far beyond any model, and few enough to list.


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

        # `Router` would check this too, but only once its weight had been fetched.
        call = f"{config.where}: num_experts_per_tok, n_group and topk_group make no router"
        rule = check_rule(call, self.num_experts, Rule(self.k, **self.routing))
        if for_gpu:
            check_router(call, self.k, rule.n_groups)
