"""What tells one architecture's MoE blocks from another's, as data.

A name is that of a module or a tensor in the block, `<root>.<layer>.<block>.`. One that starts with
"../" is beside the block, in the decoder layer.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from ...activations import Activation
from ..config import Config
from . import rules
from .keys import Keys

Names = tuple[str, ...]

GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj")
W132 = ("w1", "w3", "w2")

# Where transformers 5 and transformers 4 keep the layers of a model that also takes images.
INNER = "model.language_model.layers"
OUTER = "language_model.model.layers"


def within(module: str, projections: Names = GATE_UP_DOWN) -> Names:
    return tuple(f"{module}.{name}" for name in projections)


class Stacks(NamedTuple):
    """The tensors that each hold one projection of all the experts, `[E, N, K]`.

    Attributes:
        names: Gate, up and down; or gate with up, and down; or with no gate, up and down.
        transposed: They are `[E, K, N]`.
        either_way: They are found both ways, so `transposed` holds only if their shapes allow it.
        interleaved: The rows of gate and up alternate, instead of gate's coming first.
        flat: They are all `[E * I, H]`, so down is transposed and the others are not.
    """

    names: Names = ("experts.gate_up_proj", "experts.down_proj")
    transposed: bool = False
    either_way: bool = False
    interleaved: bool = False
    flat: bool = False


STACKS = Stacks()
"""Those of transformers 5."""


class Norm(NamedTuple):
    """The weight of an `RMSNorm`, and the keys of its epsilon and of any flag that turns it on."""

    name: str
    eps: str = "rms_norm_eps"
    flag: str | None = None
    offset: float = 0.0
    weight_first: bool = False
    per_expert: bool = False


@dataclass(frozen=True)
class Family:
    """An architecture. The defaults are Qwen3-MoE's names, with a softmax in every layer."""

    # The config. Keys have the names that `keys.SPELLINGS` starts from.
    section: str | None = None  # An object in the config that holds more keys.
    renamed: Mapping[str, str] = field(default_factory=dict)  # As in `Keys`.
    renamed_in_prediction: Mapping[str, str] = field(default_factory=dict)  # Where they are given.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # As in `Keys`.
    requires: Mapping[str, Any] = field(default_factory=dict)  # Keys with only one value that runs.
    layers: Callable[[Keys], list[bool]] = rules.all_layers
    restated: Callable[[Config], rules.Keywords] | None = None  # The config, in the usual keys.

    # Where the block is. If it has no name, its parts are the decoder layer's own.
    root: str = "model.layers"
    block: str = "mlp"

    # The router.
    router: str = "gate"
    routing: tuple[Callable[[Keys], rules.Keywords], ...] = ()
    bias: str | None = None  # The correction bias, which moves only the choice.
    bias_flag: str | None = None  # The key that says whether there is one.
    table: str | None = None  # In some layers, the experts of each token id.
    expert_scale: str | None = None  # Multiplies the weights: one for each expert, or for all.

    # The routed experts: `experts.<e>.<projection>` if there are such modules, and else stacks.
    width_keys: Names = ("moe_intermediate_size",)  # The first that the config has.
    projections: Names = GATE_UP_DOWN  # With no gate, there are two.
    stacks: Stacks = STACKS
    activation: Callable[[Keys], Activation] = rules.swiglu
    biases: bool = False  # The router and every projection must have one.
    output_bias: str | None = None  # One for the whole block.
    weight_on_input: bool = False

    # The shared expert.
    shared: Names = ()  # Its projections. Gate and up may be one.
    shared_width: Callable[[Keys, int], int] = rules.counted
    shared_activation: Callable[[Keys], Activation] | None = None  # If it is not the others'.
    shared_gate: str | None = None
    routed_shared: bool = False  # There are several, stacked, and the router weighs them.

    # Around the experts. With a `moe_latent_size`, two projections lead into it and out of it.
    latent: Names = ()
    norms: Mapping[str, Norm] = field(default_factory=dict)
    """By place: "router", "input", "experts", "shared", "sum" or "output". See `MoE`."""

    # A model may have a second MoE, for images or speech. `load` reads the one for text.
    companion: "Family | None" = None  # That second one.
    config_path: Names = ()  # In a companion, the keys that lead to its config, if it has its own.
    enabled_by: str | None = None  # In a companion, the key that can turn it off.
    modules: Names = ()  # With `enabled_by`, those of the model that are then not built.
    left_out: Names = ()  # Tensors and modules in the block that are not read for this one.
    expert_set: int | None = None
    """0 or 1, if both are in one block. Each has its own width and row of `bias`, and the numbers
    of the second's experts follow the first's."""

    def but(self, **fields: Any) -> Self:
        return replace(self, **fields)

    def assuming(self, **defaults: Any) -> Self:
        """With more `defaults`."""
        return replace(self, defaults={**self.defaults, **defaults})

    @property
    def is_gated(self) -> bool:
        return len(self.projections) == len(GATE_UP_DOWN)

    @property
    def beside(self) -> Names:
        """The children of the decoder layer, other than the block, that the `MoE` is made from."""
        norms = (norm.name for norm in self.norms.values())
        names = ["experts", self.router, self.bias or self.router, *self.shared, *norms]
        outside = (name for name in names if name.startswith("../") or not self.block)
        return tuple(dict.fromkeys(name.removeprefix("../").partition(".")[0] for name in outside))
