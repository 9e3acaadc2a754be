"""Puts a `MoE` together, on NumPy, from the tensors of one block."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ..experts import Experts
from ..formats import Format
from ..layer import MoE
from ..qarray import Operand, QArray
from ..router import Router
from .families import ROUTER, STACKS, Architecture
from .linear import Linear, StackedLinear
from .schemes import Scheme, read_unquantized
from .tensors import Tensors


@dataclass(frozen=True)
class Block:
    """An MoE block of a checkpoint, and how it is to be read."""

    model: Architecture
    tensors: Tensors
    scheme: Scheme | None
    act_format: Format | None
    for_gpu: bool

    def moe(self) -> MoE:
        router, experts = self.router(), self.routed_experts()
        family, width = self.model.family, self.model.shared_width
        if width == 0:
            return MoE(router, experts)
        return MoE(
            router,
            experts,
            shared=self.experts(self.separate([family.shared], width)),
            shared_gate=self.scorer(family.shared_gate, 1) if family.shared_gate else None,
        )

    def router(self) -> Router:
        family, count = self.model.family, self.model.num_experts
        module = ROUTER if f"{ROUTER}.weight" in self.tensors else family.router

        def bias(suffix: str) -> NDArray[Any]:
            linear = Linear(self.tensors, [module], (count, self.model.hidden))
            return linear.read_float32(suffix, (count,)).reshape(count)

        return Router(
            self.scorer(module, count),
            self.model.k,
            linear_bias=bias("bias") if family.biases else None,
            bias=bias("e_score_correction_bias") if family.correction_bias else None,
            **self.model.routing,
        )

    def routed_experts(self) -> Experts:
        family, width = self.model.family, self.model.width
        if any(re.match(r"experts\.\d", name) for name in self.tensors):
            modules = [f"experts.{expert}" for expert in range(self.model.num_experts)]
            linears = self.separate(modules, width)
        else:
            linears = self.stacked(width)
        return self.experts(linears, weight_on_input=family.weight_on_input)

    def separate(self, modules: Sequence[str], width: int) -> list[Linear]:
        """Gate, up and down of experts that each have a module."""
        hidden = self.model.hidden
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return [
            Linear(self.tensors, [f"{module}.{projection}" for module in modules], shape)
            for projection, shape in zip(self.model.family.projections, shapes, strict=True)
        ]

    def stacked(self, width: int) -> list[Linear]:
        """Gate with up, and down, of experts that are stored stacked."""
        family, hidden, count = self.model.family, self.model.hidden, self.model.num_experts
        modules = STACKS if STACKS[0] in self.tensors else family.stacks
        shapes = (2 * width, hidden), (hidden, width)
        return [
            StackedLinear(self.tensors, [module], shape, count, family.transposed)
            for module, shape in zip(modules, shapes, strict=True)
        ]

    def experts(self, linears: Sequence[Linear], *, weight_on_input: bool = False) -> Experts:
        family = self.model.family
        gate, up, down = self.unfuse([self.weights(linear) for linear in linears])
        gate_bias = up_bias = down_bias = None
        if family.biases:
            biases = [linear.read_float32("bias", linear.shape[:1]) for linear in linears]
            gate_bias, up_bias, down_bias = self.unfuse(biases)
        left_unquantized = self.scheme is not None and not isinstance(down, QArray)
        return Experts(
            gate,
            up,
            down,
            activation=self.model.activation,
            act_format=None if left_unquantized else self.act_format,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            weight_on_input=weight_on_input,
        )

    def unfuse(self, parts: Sequence[Operand]) -> Sequence[Operand]:
        """Gate, up and down. If the first two came as one array, they are views of it."""
        if len(parts) == 3:
            return parts
        gate_up, down = parts
        if self.model.family.interleaved:
            return [gate_up[:, 0::2], gate_up[:, 1::2], down]
        width = gate_up.shape[1] // 2
        return [gate_up[:, :width], gate_up[:, width:], down]

    def weights(self, linear: Linear) -> Operand:
        if self.scheme is None or linear.is_unquantized:
            return read_unquantized(linear, self.for_gpu)
        return self.scheme.read(linear)

    def scorer(self, module: str, rows: int) -> NDArray[Any]:
        """The `[rows, H]` weight of the router or of a shared expert's gate."""
        linear = Linear(self.tensors, [module], (rows, self.model.hidden))
        return read_unquantized(linear, self.for_gpu).reshape(linear.shape)
