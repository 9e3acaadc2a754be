"""The model families, as data: where each keeps its MoE block, and how its config sets it up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ...activations import Activation
from ..config import Config
from . import rules

# transformers 5's own names, which it may save in place of a family's published ones.
BLOCK = "mlp"
ROUTER = "router"
STACKS = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True)
class Family:
    """An architecture. Names are relative to the block, `model.layers.<layer>.<block>.`."""

    # The config.
    routing: Callable[[Config], dict[str, Any]] = rules.normalized_softmax
    moe_layers: Callable[[Config, range], list[int]] = rules.all_layers
    activation: Callable[[Config], Activation] = rules.swiglu
    shared_width: Callable[[Config], int] = rules.no_shared_expert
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
    routing=rules.grouped_sigmoid,
    moe_layers=rules.deepseek_layers,
    shared_width=rules.deepseek_shared_width,
    count_key="n_routed_experts",
    width_key="moe_intermediate_size",
    correction_bias=True,
    shared="shared_experts",
)
QWEN3 = Family(
    routing=rules.softmax,
    moe_layers=rules.qwen_layers,
    count_key="num_experts",
    width_key="moe_intermediate_size",
)
QWEN2 = replace(QWEN3, shared_width=rules.qwen2_shared_width, shared_gate="shared_expert_gate")
OLMOE = Family(routing=rules.softmax, count_key="num_experts")
MIXTRAL = Family(block="block_sparse_moe", projections=("w1", "w3", "w2"))
GRANITE = Family(
    block="block_sparse_moe",
    router="router.layer",
    stacks=("input_linear.weight", "output_linear.weight"),
)
GPT_OSS = Family(
    activation=rules.clamped_swiglu,
    router="router",
    transposed=True,
    interleaved=True,
    biases=True,
)
LLAMA4 = Family(
    routing=rules.sigmoid,
    moe_layers=rules.llama4_layers,
    shared_width=rules.llama4_shared_width,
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
