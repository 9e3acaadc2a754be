"""Puts a `MoE` together from the tensors of one block."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.values import check_device, first_array, map_arrays, move
from ..experts import Experts
from ..formats import Format, has_outer_scale
from ..interop.core.dlpack import Array
from ..interop.core.scopes import scope
from ..layer import MoE
from ..qarray import Operand, QArray, packed
from ..router import Router
from ..shares import WHOLE, Share, columns_of, ids_of, placement_of
from ..verbs import dequantize, quantize
from .families import Architecture
from .families.known import ROUTER, STACKS
from .linear import Linear, StackedLinear
from .parts import needed_parts
from .schemes import Method, Scheme
from .slicing import slice_experts
from .stacking import stack_experts
from .storage.tensors import FLOATS, Tensors


class Projection(NamedTuple):
    """Gate, up, down, or gate and up as one. It has no scheme if it is stored unquantized."""

    linear: Linear
    scheme: Scheme | None
    fused: bool = False

    def select(self, experts: Sequence[int]) -> "Projection":
        return self._replace(linear=self.linear.select(experts))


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
        gate = family.shared_gate if shared else None
        count = self.model.num_experts
        parts = needed_parts(self.tensors, [p.linear for p in routed], ids_of(share, count))
        columns_of(share, self.model.width)  # Raises before the download, if it is to.
        with self.tensors.reading(parts):
            return MoE(
                self.router().to(self.device),
                self.experts(routed, family.weight_on_input, share),
                shared=self.experts(shared, False, WHOLE) if shared else None,
                shared_gate=move(self.scores(self.scorer(gate, 1)), self.device) if gate else None,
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
            self.projection(Linear(self.tensors, [f"{module}.{name}" for module in modules], shape))
            for name, shape in zip(self.model.family.projections, shapes, strict=True)
        ]

    def stacked(self, width: int) -> list[Projection]:
        """Gate with up, and down, of experts that are stored stacked."""
        family, hidden, count = self.model.family, self.model.hidden, self.model.num_experts
        renamed = any(name.startswith(STACKS[0]) for name in self.tensors)
        shapes = (2 * width, hidden), (hidden, width)
        gate_up, down = (
            StackedLinear(self.tensors, [module], shape, count, family.transposed)
            for module, shape in zip(STACKS if renamed else family.stacks, shapes, strict=True)
        )
        return [self.projection(gate_up, fused=True), self.projection(down)]

    def scorer(self, module: str, rows: int) -> Projection:
        """The router, or a shared expert's gate."""
        return self.projection(Linear(self.tensors, [module], (rows, self.model.hidden)))

    def projection(self, linear: Linear, *, fused: bool = False) -> Projection:
        """All the experts are compared, so that every rank refuses what one would."""
        first, *others = linear.modules
        scheme, prefix = self.scheme(linear, first), self.tensors.prefix
        for other in others:
            if self.scheme(linear, other) != scheme:
                raise ValueError(
                    f"{self.tensors.source}: {prefix}{other} is not quantized as {prefix}{first} "
                    "is, but all the experts of a layer must be alike"
                )
        if scheme is None and self.format is None:
            for name in linear.names("weight"):
                self.tensors.type_of(name, [linear.type_of("weight", FLOATS)])
        return Projection(linear, scheme, fused)

    def scheme(self, linear: Linear, module: str) -> Scheme | None:
        if self.method is None or replace(linear, modules=[module]).is_unquantized:
            return None
        return self.method(self.tensors.prefix + module)

    # The router.

    def router(self) -> Router:
        model, family, count = self.model, self.model.family, self.model.num_experts
        scorer = self.scorer(ROUTER if f"{ROUTER}.weight" in self.tensors else family.router, count)
        weight, bias = self.scores(scorer), None
        linear_bias = map_arrays(itemgetter(0), self.bias(scorer.linear))
        if family.correction_bias:
            bias = scorer.linear.read_floats("e_score_correction_bias", (count,))[0]
        return Router(weight, model.k, linear_bias=linear_bias, bias=bias, **model.routing)

    def scores(self, scorer: Projection) -> Array:
        """The `[rows, H]` weight of a scorer. It is small, so a quantized one is decoded."""
        if scorer.scheme is None:
            return scorer.linear.read_unquantized(self.for_gpu)[0]
        return dequantize(scorer.scheme.read(scorer.linear))[0]

    # The experts.

    def experts(
        self, projections: Sequence[Projection], weight_on_input: bool, share: Share
    ) -> Experts:
        ids = ids_of(share, len(projections[0].linear))
        own = [p.select(ids) for p in projections]
        weights: Iterable[Any] = (part for p in own for part in self.weights(p))
        biases: Iterable[Any] = (part for p in own for part in self.unfuse(p, self.bias(p.linear)))
        if share.tensor_parallel > 1:
            weights, biases = slice_experts(len(ids), self.each_expert(own), biases, share)
        gate, up, down = map(self.place, weights)
        gate_bias, up_bias, down_bias = (move(part, self.device) for part in biases)
        act_format, input_scale, hidden_scale = self.activations(projections, weight_on_input)
        return Experts(
            gate,
            up,
            down,
            activation=self.model.activation,
            act_format=act_format,
            input_scale=move(input_scale, self.device),
            hidden_scale=move(hidden_scale, self.device),
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            weight_on_input=weight_on_input,
        )

    def each_expert(self, projections: Sequence[Projection]) -> Iterator[Iterator[Operand]]:
        """Down, gate and up, `[N, K]`, of each expert. Each is read only when it is asked for."""
        for expert in range(len(projections[0].linear)):
            *firsts, down = (p.select([expert]) for p in projections)
            # Unlike a generator, `map` keeps no hold on a matrix once it has handed it over.
            yield map(itemgetter(0), chain.from_iterable(map(self.weights, [down, *firsts])))

    def weights(self, projection: Projection) -> Sequence[Operand]:
        linear, format = projection.linear, self.format
        if projection.scheme is not None:
            return self.unfuse(projection, projection.scheme.read(linear))
        if format is None:
            return self.unfuse(projection, linear.read_unquantized(self.for_gpu))

        def quantized(expert: Linear) -> list[QArray]:
            """Gate and up are parted first, so that they share no scale."""
            parts = self.unfuse(projection, expert.read_unquantized())
            return [quantize(move(part[0], self.device), format).to("cpu") for part in parts]

        return stack_experts(len(linear), map(quantized, linear))

    def place(self, weights: Operand) -> Operand:
        """On the device, and there only in the layout that the kernels read."""
        weights = move(weights, self.device)
        with scope(first_array(weights)):
            return packed(weights) if self.for_gpu else weights

    def bias(self, linear: Linear) -> NDArray[Any] | None:
        """`[E, N]`. AutoGPTQ writes zeros for modules that have no bias, and those are dropped."""
        required = self.model.family.biases
        if not (required or linear.has("bias")):
            return None
        bias = linear.read_floats("bias", linear.shape[:1])
        return bias if required or bias.any() else None

    def unfuse(self, projection: Projection, rows: Any) -> Sequence[Any]:
        """A projection's `[E, N, ...]` as it is, or as views of gate and up if it has both."""
        if not projection.fused:
            return [rows]
        if rows is None:
            return [None, None]
        if self.model.family.interleaved:
            return [rows[:, 0::2], rows[:, 1::2]]
        width = rows.shape[1] // 2
        return [rows[:, :width], rows[:, width:]]

    def activations(
        self, projections: Sequence[Projection], weight_on_input: bool
    ) -> tuple[Format | None, Array | None, Array | None]:
        """The format of both GEMMs' inputs, and the static scale of each."""
        schemes = [p.scheme for p in projections]
        if self.method is not None and None in schemes:
            return None, None, None
        if not isinstance(self.act_format, str):
            return self.act_format, None, None
        format, *others = {scheme.act_format if scheme else None for scheme in schemes}
        if format is None or others:  # One format must serve both GEMMs.
            return None, None, None
        if format.block[0] == 1 and not has_outer_scale(format):
            return format, None, None

        # The format has a scale for the whole tensor, which the checkpoint means for one expert's
        # tokens. `Experts` has one for all experts, so it will do only if theirs are equal. Llama
        # 4's was calibrated on weighted tokens, and we quantize before the weighting.
        scales = common_scale(projections[:-1]), common_scale(projections[-1:])
        if weight_on_input or any(scale is None for scale in scales):
            return Format(format.element, (1, format.block[1])), None, None
        return format, *scales


def common_scale(projections: Sequence[Projection]) -> Array | None:
    """The static scale of these projections' input, if every expert has the same one.

    It is an array, since a graph would capture a number and `reload` could not change it.
    """
    scales = []
    for linear, scheme, _ in projections:
        if scheme is None or scheme.input_scales is None:
            return None
        scales.append(scheme.input_scales(linear))
    distinct = np.unique(scales)
    return distinct if len(distinct) == 1 and distinct[0] > 0 else None
