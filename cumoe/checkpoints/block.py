"""Puts a `MoE` together from the tensors of one block."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from ..base.values import check_device, first_array, move
from ..experts import Experts
from ..formats import Format
from ..interop.core.dlpack import Array
from ..interop.core.scopes import scope
from ..layer import MoE
from ..qarray import Operand, packed
from ..router import Router
from ..shares import WHOLE, Share, columns_of, ids_of, placement_of
from ..verbs.quantize import dequantize, quantize
from .families import Architecture
from .families.known import ROUTER, STACKS
from .linear import ALL_ROWS, Linear, StackedLinear
from .parts import needed_parts
from .schemes import Method, Scheme, settle_inputs
from .slicing import slice_experts
from .stacking import stack_experts
from .storage.tensors import FLOATS, Tensors


class Projection(NamedTuple):
    """Gate, up, down, or gate and up as one.

    Attributes:
        linears: That of each expert.
        scheme: None if it is stored unquantized.
        rows: Those of each matrix that it holds.
    """

    linears: Sequence[Linear]
    scheme: Scheme | None
    rows: Sequence[slice]


@dataclass(frozen=True)
class Block:
    """An MoE block of a checkpoint, and how it is to be read. The last three are `load`'s."""

    model: Architecture
    tensors: Tensors
    method: Method | None
    format: Format | None
    act_format: Format | Literal["checkpoint"] | None
    device: str

    def moe(self, share: Share) -> MoE:
        family, width = self.model.family, self.model.shared_width
        # Found first, so that an unknown scheme is refused before a weight is downloaded.
        routed = self.routed()
        shared = self.separate([family.shared], width) if width else None
        gate = None
        if shared and family.shared_gate:
            gate = Linear(self.tensors, family.shared_gate, (1, self.model.hidden))
        count = self.model.num_experts
        ids = ids_of(share, count)
        parts = needed_parts(self.tensors, [p.linears[0] for p in routed], count, ids)
        columns_of(share, self.model.width)  # Raises before the download, if it is to.
        with self.tensors.reading(parts):
            return MoE(
                self.router().to(self.device),
                self.experts(routed, family.weight_on_input, share),
                shared=self.experts(shared, False, WHOLE) if shared else None,
                shared_gate=move(self.scores(gate), self.device) if gate else None,
                **placement_of(share, count, self.device),
            )

    @property
    def for_gpu(self) -> bool:
        return check_device(self.device) is not None

    # Where the projections are.

    def routed(self) -> list[Projection]:
        if any(re.match(r"experts\.\d", name) for name in self.tensors):
            modules = [f"experts.{expert}" for expert in range(self.model.num_experts)]
            return self.separate(modules, self.model.width)
        return self.stacked(self.model.width)

    def separate(self, modules: Sequence[str], width: int) -> list[Projection]:
        """Gate, up and down of experts that each have a module."""
        hidden = self.model.hidden
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return [
            self.projection([Linear(self.tensors, f"{module}.{name}", shape) for module in modules])
            for name, shape in zip(self.model.family.projections, shapes, strict=True)
        ]

    def stacked(self, width: int) -> list[Projection]:
        """Gate with up, and down, of experts that are stored stacked."""
        family, hidden, count = self.model.family, self.model.hidden, self.model.num_experts
        renamed = any(name.startswith(STACKS[0]) for name in self.tensors)
        shapes = (2 * width, hidden), (hidden, width)
        halves = np.s_[0::2, 1::2] if family.interleaved else np.s_[:width, width:]
        gate_up, down = (
            [
                StackedLinear(self.tensors, module, shape, e, count, family.transposed, rows)
                for e in range(count)
            ]
            for module, shape, rows in zip(
                STACKS if renamed else family.stacks, shapes, (halves, ALL_ROWS), strict=True
            )
        )
        return [self.projection(gate_up, halves), self.projection(down)]

    def projection(self, linears: Sequence[Linear], rows: Sequence[slice] = ALL_ROWS) -> Projection:
        """All the experts are compared, so that every rank refuses what one would."""
        first, prefix = linears[0], self.tensors.prefix
        scheme = self.scheme(first)
        for other in linears[1:]:
            if self.scheme(other) != scheme:
                raise ValueError(
                    f"{self.tensors.source}: {prefix}{other.module} is not quantized as "
                    f"{prefix}{first.module} is, but all the experts of a layer must be alike"
                )
            if scheme is None and self.format is None:
                other.type_of("weight", [first.type_of("weight", FLOATS)])
        return Projection(linears, scheme, rows)

    def scheme(self, linear: Linear) -> Scheme | None:
        routed = isinstance(linear, StackedLinear) or linear.module.startswith("experts.")
        return self.method.scheme_of(linear, routed) if self.method else None

    # The router.

    def router(self) -> Router:
        model, family, count = self.model, self.model.family, self.model.num_experts
        module = ROUTER if f"{ROUTER}.weight" in self.tensors else family.router
        linear = Linear(self.tensors, module, (count, model.hidden))
        weight, bias = self.scores(linear), None
        [linear_bias] = self.biases(self.projection([linear]), [0])
        linear_bias = None if linear_bias is None else linear_bias[0]
        if family.correction_bias:
            bias = linear.read_floats("e_score_correction_bias", (count,))
        return Router(weight, model.k, linear_bias=linear_bias, bias=bias, **model.routing)

    def scores(self, linear: Linear) -> Array:
        """The weight of the router or of a shared gate. It is small, so it is decoded."""
        if (scheme := self.scheme(linear)) is None:
            return linear.read_unquantized(self.for_gpu)
        return dequantize(scheme.read(linear))

    # The experts.

    def experts(
        self, projections: Sequence[Projection], weight_on_input: bool, share: Share
    ) -> Experts:
        ids = ids_of(share, len(projections[0].linears))
        weights: Iterable[Any] = chain.from_iterable(
            stack_experts(len(ids), (self.matrices(p, e) for e in ids)) for p in projections
        )
        biases: Iterable[Any] = [bias for p in projections for bias in self.biases(p, ids)]
        if share.tensor_parallel > 1:
            each = (self.down_gate_up(projections, e) for e in ids)
            weights, biases = slice_experts(len(ids), each, biases, share)
        gate, up, down = map(self.place, weights)
        gate_bias, up_bias, down_bias = (move(part, self.device) for part in biases)
        return Experts(
            gate,
            up,
            down,
            activation=self.model.activation,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            weight_on_input=weight_on_input,
            **self.activations(projections, weight_on_input),
        )

    def down_gate_up(self, projections: Sequence[Projection], expert: int) -> Iterator[Operand]:
        """Each is read only when it is asked for, and is not held once it has been handed over."""
        *firsts, down = projections
        return chain.from_iterable(self.matrices(p, expert) for p in (down, *firsts))

    def matrices(self, projection: Projection, expert: int) -> list[Operand]:
        """Gate and up are parted before they are quantized, so that they share no scale."""
        linear, scheme, format = projection.linears[expert], projection.scheme, self.format
        w = scheme.read(linear) if scheme else linear.read_unquantized(self.for_gpu and not format)
        parts = [w[rows] for rows in projection.rows]
        if format is None:
            return parts
        return [quantize(move(part, self.device), format).to("cpu") for part in parts]

    def place(self, weights: Operand) -> Operand:
        """On the device, and there only in the layout that the kernels read."""
        weights = move(weights, self.device)
        with scope(first_array(weights)):
            return packed(weights) if self.for_gpu else weights

    def biases(self, projection: Projection, ids: Sequence[int]) -> list[Array | None]:
        """`[E, N]` for each matrix. AutoGPTQ writes zeros in place of none, which are dropped."""
        linears, required = [projection.linears[e] for e in ids], self.model.family.biases
        if required or linears[0].has("bias"):
            bias = np.stack([linear.read_floats("bias", linear.shape[:1]) for linear in linears])
            if required or bias.any():
                return [bias[:, rows] for rows in projection.rows]
        return [None] * len(projection.rows)

    def activations(self, projections: Sequence[Projection], is_weighted: bool) -> dict[str, Any]:
        """The keywords of `Experts` for the format of both GEMMs' inputs, and any static scales."""
        schemes = [p.scheme for p in projections]
        if self.method is not None and None in schemes:
            return {}
        if not isinstance(self.act_format, str):
            return {"act_format": self.act_format}
        format, *others = {scheme.act_format if scheme else None for scheme in schemes}
        if others:  # One format must serve both GEMMs.
            return {}
        # Llama 4's scales were calibrated on weighted tokens, and we quantize before the weighting.
        gemms = projections[:-1], projections[-1:]
        format, scales = settle_inputs(format, *(None if is_weighted else static(g) for g in gemms))
        first, second = move(scales or (None, None), self.device)
        return {"act_format": format, "input_scale": first, "hidden_scale": second}


def static(projections: Sequence[Projection]) -> Array | None:
    """The static scales of these projections' input in all the experts, if they have any."""
    scales: list[Array] = []
    for linears, scheme, _ in projections:
        if scheme is None or scheme.input_scale is None:
            return None
        scales += map(scheme.input_scale, linears)
    return np.concatenate(scales)
