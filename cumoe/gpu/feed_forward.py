"""The GEMMs of some `Experts`, and the passes around them, whichever rows the experts have."""

from dataclasses import replace
from typing import Any

from ..activations import IDENTITY
from ..base.dtypes import BF16, FP16, FP32, DType
from ..experts import Experts, as_scalar
from ..formats import FP8_GROUP, Format
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray, Static, storage
from ..runtime.builder import current_gpu
from .activate import activate
from .gemm.config import Gemm, Tile
from .gemm.operands import Tokens, Weights, check_pair, is_plain
from .gemm.product import Product
from .matmul import as_tokens
from .quantize import dequantize
from .rowwise.passes import Passes, activation_params
from .rowwise.reorder import reorder
from .workspace import rows_buffer


def layer_gemms(experts: Experts) -> tuple[Weights, ...]:
    """Gate and up, then down. The first two are one GEMM, unless they need different kernels."""
    gate = [] if experts.gate is None else [(experts.gate, experts.gate_bias)]
    firsts = (*gate, (experts.up, experts.up_bias))
    second = experts.down, experts.down_bias
    for w, _ in (*firsts, second):
        check_pair("moe", "the activations and weights", experts.act_format or BF16, storage(w))
    *apart, down = map(Weights, (*firsts, second))
    is_alike = all(w.types == apart[0].types and w.order is None for w in apart)
    return (Weights(*firsts), down) if is_alike else (*apart, down)


class FeedForward:
    """Describes each GEMM as a `Product` for its caller to launch, after any passes that it needs.

    Attributes:
        rows: How many all experts have together, at most.
        half: The 16-bit type that quantized weights are decoded to, where they are.
        powers: Whether the scales of `act_format` are powers of two.
        is_fusable: Whether the plan and the first GEMM can quantize to it, as `FP8_GROUP`.
        takes_input, takes_hidden: Whether the GEMMs multiply those in `act_format`.
        quantizes_hidden: Whether the first GEMM writes its result in that format.
        needs_no_pass: Whether GEMVs could do all, quantizing their own tokens.
        groups, live: The rows by expert, and all of them as one group. None for one expert.
    """

    groups: Groups | None = None
    live: Groups | None = None

    def __init__(self, experts: Experts, rows: int, dtype: DType) -> None:
        self.weight_sets = layer_gemms(experts)
        *self.firsts, self.second = self.weight_sets
        self.experts, self.rows, self.format = experts, rows, experts.act_format
        self.half = BF16 if self.format else dtype
        self.powers = self.format is not None and self.format.scale == "e8m0"
        self.is_fusable = self.format in (FP8_GROUP, replace(FP8_GROUP, scale="e8m0"))

    @property
    def gemms(self) -> tuple[Gemm, ...]:
        """Gate and up read the same tokens, so if one cannot take them quantized, neither does."""
        gpu, format = current_gpu(), self.format
        is_taken = all(w.takes(format, gpu, widens=False) for w in self.firsts)
        formats = *[format if is_taken else None] * len(self.firsts), format
        pairs = zip(self.weight_sets, formats, strict=True)
        return tuple(w.gemm(each, w.half_type(self.half), gpu) for w, each in pairs)

    def use(self, first: Tile, second: Tile) -> None:
        """Settle what follows from the tiles of the first GEMMs and of the second."""
        gpu, format, experts = current_gpu(), self.format, self.experts
        self.takes_input = all(w.takes(format, gpu, first.widens) for w in self.firsts)
        self.takes_hidden = self.second.takes(format, gpu, second.widens)
        is_fused = len(self.firsts) == 1
        quantizes = self.is_fusable and self.takes_hidden and experts.hidden_scale is None
        self.quantizes_hidden = quantizes and is_fused and not first.is_gemv

        is_dynamic = experts.input_scale is None and experts.hidden_scale is None
        is_taken = self.takes_input and self.takes_hidden
        suits_gemv = format is None or (is_taken and is_dynamic and format.block[0] == 1)
        is_simple = is_fused and self.firsts[0].order is None and self.second.order is None
        self.needs_no_pass = first.is_gemv and second.is_gemv and is_simple and suits_gemv

    @property
    def fuses_input(self) -> bool:
        """Whether the first GEMMs take `FP8_GROUP` with dynamic scales, which any can share."""
        return self.is_fusable and self.takes_input and self.experts.input_scale is None

    def buffer(self, columns: int, kind: Format | DType) -> Any:
        """For a value of each row. FP16 is too short for those, so float32 stands in."""
        return rows_buffer((self.rows, columns), FP32 if kind == FP16 else kind)

    def output_buffer(self) -> Array:
        return self.buffer(self.second.shape[0], self.second.half_type(self.half))

    def quantized(self, x: Array, static: Static, live: Groups | None = None) -> QArray:
        """`x` in `act_format`. Where that is fusable, it has the float32 scales of `FP8_GROUP`."""
        assert self.format is not None
        passes = Passes(None, x, IDENTITY, live)
        is_fused = self.is_fusable and static is None
        passes.powers = is_fused and self.powers
        out = rows_buffer(x.shape, FP8_GROUP if is_fused else self.format)
        return passes.quantize(out, as_scalar(static))

    def multipliable(self, x: Operand, y: Array) -> Operand:
        """`x`, dequantized unless the first GEMMs take it. The output buffer `y` is still free."""
        if not isinstance(x, QArray):
            return x
        is_own = x.format == self.format or (self.is_fusable and x.format == FP8_GROUP)
        if is_own and self.takes_input and is_plain(x):
            return x
        return dequantize(x, spare_rows(y, len(x), BF16))

    def first_products(self, x: Operand, **fields: Any) -> list[Product]:
        """Those of gate and up. `fields` are of their `Tokens`."""
        kind = FP8_GROUP if self.quantizes_hidden else self.second.half_type(self.half)
        activation = self.experts.activation if len(self.firsts) == 1 else IDENTITY
        products, function = [], (activation.kind, activation_params(activation))
        for w in self.firsts:
            half = w.half_type(self.half if isinstance(x, QArray) else x.dtype)
            if w.order is None:
                tokens = as_tokens(x, half)._replace(**fields)
            else:  # This pass gathers the rows too.
                gather = {name: fields[name] for name in ("slots", "k") if name in fields}
                rows = rows_buffer((self.rows, w.shape[1]), half)
                reorder(x, w.order, self.groups, **gather, out=rows)
                tokens = Tokens(rows, **fields)._replace(k=0)
            out = self.buffer(w.shape[0], kind)
            products.append(Product(tokens, w, out, function, self.powers))
        return products

    def second_product(self, firsts: list[Product], y: Array, quantizes: bool) -> Product:
        """That of down, once `firsts` are launched. A GEMV `quantizes` its own tokens."""
        w, hidden = self.second, firsts[-1].out
        if len(firsts) > 1:
            activate(firsts[0].out, hidden, self.experts.activation, hidden, groups=self.groups)
        format = None if isinstance(hidden, QArray) else self.format
        if format is not None and not quantizes:
            q = self.quantized(hidden, self.experts.hidden_scale, self.live)
            hidden = q if self.takes_hidden else dequantize(q, hidden, self.live)
        tokens = as_tokens(hidden, w.half_type(self.half), self.live)
        if w.order is not None:
            rows = rows_buffer(hidden.shape, storage(tokens.rows))
            tokens = tokens._replace(rows=reorder(tokens.rows, w.order, self.groups, out=rows))
        tokens = tokens._replace(quantized_to=format if quantizes else None)
        return Product(tokens, w, y, power_scales=self.powers)


def spare_rows(y: Array, count: int, half: DType) -> Array:
    """The first rows of a buffer, as a 16-bit type."""
    return replace(y[:count], dtype=half, strides=(y.strides[0], half.itemsize))
