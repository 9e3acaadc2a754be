"""The weights of a layer's experts."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from .activations import SWIGLU, Activation, check_activation
from .base import checks
from .base.display import Facts, Summarized
from .base.limits import MAX_EXPERTS
from .base.resident import Resident
from .base.values import footprint
from .formats import Format
from .interop.core import dlpack
from .interop.core.dlpack import Array
from .norm import RMSNorm, check_norm
from .qarray import Operand, QArray, Static, check_operand, packed


@dataclass(frozen=True, eq=False, repr=False)
class Experts(Resident, Summarized):
    """`E` feed-forward networks: `down @ activation(gate @ x, up @ x)`.

    Attributes:
        gate: `[E, I, H]`, an array or a `QArray`; None for experts with no gate.
        up: `[E, I, H]`. Gate and up are usually two views of one array.
        down: `[E, H, I]`.
        activation: The function between the GEMMs.
        act_format: The format that each GEMM's input is quantized to, or None to leave it.
        input_scale, hidden_scale: Static scales for the inputs of the first and second GEMM: a
            number or an array of one element. For NVFP4 they are the outer scales.
        gate_bias, up_bias, down_bias: `[E, I]`, `[E, I]` and `[E, H]`.
        weight_on_input: Apply the router's weight to an expert's input, as Llama 4 does.
        output_norm: Normalizes each expert's output, before the router's weight multiplies it.

    On a GPU, weights of 8 or 16 bits are read where they lie, if their rows are contiguous and
    16-byte aligned, and so are biases and what `QArray.packed` gives. Other weights are packed into
    a copy here, which is renewed when torch or cumoe has changed them: see `refresh`.
    """

    gate: Operand | None
    up: Operand
    down: Operand
    _: KW_ONLY
    activation: Activation = SWIGLU
    act_format: Format | None = None
    input_scale: Array | float | None = None
    hidden_scale: Array | float | None = None
    gate_bias: Array | None = None
    up_bias: Array | None = None
    down_bias: Array | None = None
    weight_on_input: bool = False
    output_norm: RMSNorm | None = None

    def __post_init__(self) -> None:
        check_operand("Experts", "up", self.up, E=None, I=None, H=None)
        count, inner, hidden = self.up.shape
        checks.integer("Experts", "the number of experts", count, 1, MAX_EXPERTS)
        checks.integer("Experts", "the smaller of I and H", min(inner, hidden), 1)
        check_operand("Experts", "down", self.down, E=count, H=hidden, I=inner)
        if self.gate is not None:
            check_operand("Experts", "gate", self.gate, E=count, I=inner, H=hidden)
        elif self.gate_bias is not None:
            raise ValueError("Experts: there is a gate_bias but no gate; did you mean up_bias?")
        for name, width in (("gate_bias", inner), ("up_bias", inner), ("down_bias", hidden)):
            if (bias := getattr(self, name)) is not None:
                checks.array("Experts", name, bias, E=count, N=width)
        check_activation("Experts", self.activation, count)
        if self.act_format is not None:
            checks.instance("Experts", "act_format", self.act_format, Format)
            if self.act_format.bits == 4 and (inner % 2 or hidden % 2):
                raise ValueError(
                    f"Experts: I is {inner} and H is {hidden}, but {self.act_format} packs two "
                    "codes to a byte, so both must be even"
                )
        for name in ("input_scale", "hidden_scale"):
            scale = check_static_scale("Experts", name, getattr(self, name), self.act_format)
            object.__setattr__(self, name, scale)
        check_norm("Experts", "output_norm", self.output_norm, hidden, count)
        checks.flag("Experts", "weight_on_input", self.weight_on_input)
        self.refresh()

    def __len__(self) -> int:
        return int(self.up.shape[0])

    def _facts(self) -> Facts:
        count, inner, hidden = self.up.shape
        weights = matrices(self)
        formats = (str(w.format if isinstance(w, QArray) else w.dtype) for w in weights)
        return {
            "E": count,
            "I": inner,
            "H": hidden,
            "format": "/".join(dict.fromkeys(formats)).replace("torch.", ""),
            "act_format": self.act_format,
            **footprint(self, weights),
        }

    def _for_kernels(self, views: dict[str, Any]) -> dict[str, Any]:
        weights = {name: views[name] for name in ("gate", "up", "down")}
        return {name: packed(w) for name, w in weights.items() if w is not None}


def matrices(experts: Experts) -> tuple[Operand, ...]:
    """Gate, if there is one, up and down."""
    return tuple(w for w in (experts.gate, experts.up, experts.down) if w is not None)


def check_static_scale(call: str, name: str, scale: Any, act_format: Format | None) -> Static:
    """Check any scale of activations. Returns it, with a number as a float."""
    if scale is None:
        return None
    if act_format is None:
        raise ValueError(f"{call}: {name} is for quantized activations, so pass act_format=")
    if not dlpack.is_array(scale):
        return checks.positive(call, name, scale)
    if checks.array(call, name, scale).size != 1:
        raise ValueError(
            f"{call}: {name} is {list(scale.shape)}, but all experts share one, and so do all "
            "tokens; if theirs differ, leave it out for dynamic scales"
        )
    return scale


def as_scalar(scale: Static) -> Static:
    """A static scale with no axes."""
    return scale if scale is None or isinstance(scale, float) else scale.reshape(())
