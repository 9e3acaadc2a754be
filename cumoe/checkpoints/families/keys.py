"""A model's config under one set of key names, whatever its makers call them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..config import Config

# The other spellings of the keys that the rules read.
SPELLINGS = {
    "num_hidden_layers": ("n_layers",),
    "hidden_size": ("dim",),
    "num_experts": ("n_routed_experts", "num_local_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "num_experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
    "moe_intermediate_size": ("expert_ffn_hidden_size", "expert_hidden_dim"),
    "moe_latent_size": ("moe_hidden_size", "routed_expert_hidden_size"),
    "n_shared_experts": ("num_shared_experts", "num_shared_expert", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": (
        "shared_experts_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        "share_expert_dim",
        "share_expert_dims",
    ),
    "first_k_dense_replace": ("num_dense_layers", "num_dense_blocks", "dense_mlp_idx"),
    "moe_layer_freq": ("route_every_n",),
    "moe_layers_enum": ("moe_layer_list",),
    "layers_block_type": ("layer_types",),
    "num_nextn_predict_layers": ("num_mtp_layers", "num_mtp_modules"),
    "scoring_func": (
        "score_function",
        "score_func",
        "expert_selection_fn",
        "moe_router_activation",
        "moe_router_activation_func",
    ),
    "n_group": ("num_expert_group", "num_expert_groups"),
    "topk_group": ("num_expert_groups_per_tok",),
    "norm_topk_prob": ("moe_renormalize", "norm_expert_weight"),
    "routed_scaling_factor": (
        "routed_scale",
        "route_scale",
        "router_scaling_factor",
        "moe_routed_scaling_factor",
        "moe_router_scaling_factor",
    ),
    "swiglu_limits": ("expert_swiglu_limit_list",),
    "swiglu_limits_shared": ("share_expert_swiglu_limit_list",),
}

# Those that may be lists, with a value for each layer.
BY_LAYER = (
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "n_shared_experts",
    "swiglu_limits",
    "swiglu_limits_shared",
)


@dataclass(frozen=True)
class Keys(Config):
    """A config in which each key is found under any of its `SPELLINGS`.

    Attributes:
        renamed: Keys that have just one spelling here, which is not among those.
        defaults: The values of keys that the file leaves out. A null in the file overrides them.
        layer: Whose value a list of `BY_LAYER` gives. Past the list's end there is none.
    """

    renamed: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    layer: int = 0

    def lookup(self, key: str) -> tuple[str, Any]:
        names = [self.renamed[key]] if key in self.renamed else [key, *SPELLINGS.get(key, ())]
        present = {name: self._own(key, self.values[name]) for name in names if name in self.values}
        given = [(name, value) for name, value in present.items() if value is not None]
        if not given:
            return next(iter(present.items()), (names[0], self.defaults.get(key)))
        (name, value), *others = given
        for other, rival in others:
            if rival != value:
                raise ValueError(f"{self.where}: {name} and {other} mean the same, but they differ")
        return name, value

    def _own(self, key: str, value: Any) -> Any:
        if key in BY_LAYER and isinstance(value, list):
            return value[self.layer] if self.layer < len(value) else None
        return value
