"""Writes the layers of a model that is in memory. They are on the CPU, but may have been packed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...base.dtypes import FLOATS, FP32, DType
from ...base.values import arrays
from ...experts import Experts
from ...interop.core.dlpack import Array
from ...layer import MoE
from ...projection import Projection
from ...qarray import QArray
from ...verbs.quantize import dequantize
from ..assembly import Assembly
from ..block import ROLES, Block, ExpertProjection
from ..linear import BareLinear, Linear, StackedLinear
from ..places import Place
from ..request import Request
from ..schemes import is_quantized, read_linear
from .naming import named
from .unpacking import as_stored, narrowed
from .writer import Writer


@dataclass(frozen=True)
class LayerWriter:
    """Adds cumoe's values to a `Writer`. `dtype` is the model's."""

    writer: Writer
    dtype: DType

    def add_linear(self, module: str, linear: Projection) -> None:
        self.writer.add_linear(module, self._as_stored(module, linear))

    def add_experts(self, place: Place, experts: Experts, is_shared: bool = False) -> None:
        """Each expert as modules of its own."""
        experts = with_one_format(experts)
        for expert in range(len(experts)):
            call = f"expert {expert} of {place.prefix}{place.block}"
            stored = [self._as_stored(call, own) for own in projections_of(experts, expert)]
            for module, linear in named(place, place.first_expert + expert, is_shared, stored):
                self.writer.add_linear(module, linear)

    def add_block(self, layer: MoE, source: Block) -> None:
        """A layer that was read from `source`, whose names it gets."""
        routed = layer.experts
        if source.family.output_bias:  # `load` gave it to each expert, and the block has it too.
            routed = replace(routed, down_bias=None)
        for experts, stored in (routed, source.routed), (layer.shared, source.shared):
            if experts is None or not stored:  # Its shared expert may be that of another block.
                continue
            if is_unquantized(experts):
                self._add_unquantized(experts, stored)
            else:
                self.add_experts(source.place, experts, is_shared=stored is source.shared)

        latent = [source.place.name(name) for name in source.family.latent]
        for module, linear in zip(latent, (layer.input_proj, layer.output_proj), strict=False):
            if linear is not None:
                self.add_linear(source.tensors.prefix + module, linear)
        check_unchanged(layer, source)
        self._copy_the_rest(source, but=tuple(f"{module}." for module in latent))

    def _as_stored(self, module: str, linear: Projection) -> Projection:
        weight, bias = linear.weight, linear.bias
        return replace(
            linear,
            weight=as_stored(module, weight, self.dtype) if isinstance(weight, QArray) else weight,
            bias=None if bias is None else narrowed(bias, self.dtype),
        )

    def _add_unquantized(self, experts: Experts, stored: Sequence[ExpertProjection]) -> None:
        """In the source's own layout, which any program that reads the source can read."""
        for linears, _, rows, roles in stored:
            first = linears[0]
            weights = woven([getattr(experts, role) for role in roles], rows)
            is_turned = (
                first.transposed
                if isinstance(first, StackedLinear)
                else isinstance(first, BareLinear)
            )
            self._add_stack(linears, "weight", weights.mT if is_turned else weights)
            if first.has("bias"):
                biases = [getattr(experts, f"{role}_bias") for role in roles]
                zeros = np.zeros(weights.shape[:2], FP32)  # `load` drops a bias of zeros.
                self._add_stack(
                    linears, "bias", zeros if biases[0] is None else woven(biases, rows)
                )

    def _add_stack(self, linears: Sequence[Linear], suffix: str, stack: Array) -> None:
        """As one tensor, or one for each expert, with the source's names and shapes."""
        tensors, stack = linears[0].tensors, narrowed(stack, self.dtype)
        parts = [stack] if isinstance(linears[0], StackedLinear) else stack
        for linear, part in zip(linears, parts, strict=False):
            name = linear.name(suffix)
            self.writer.add(tensors.prefix + name, part.reshape(tensors[name].shape))

    def _copy_the_rest(self, source: Block, but: tuple[str, ...]) -> None:
        """The router, the norms and the like. Any that is quantized is decoded, as `load` does."""
        tensors, experts = source.tensors, set(source.expert_names())
        names = [n for n in tensors if tensors.prefix + n not in experts and not n.startswith(but)]
        decoded: set[str] = set()
        for module in sorted({name.rpartition(".")[0] for name in names}):
            if source.method is not None and is_quantized(tensors, module):
                stored = read_linear(tensors, module, source.method)
                plain = Projection(dequantize(stored.weight), bias=stored.bias)
                self.writer.add_linear(tensors.prefix + module, plain)
                decoded |= stored.names
        done = decoded | self.writer.names  # Two sets of experts have one tensor of biases.
        for name in names:
            if tensors.prefix + name not in done:
                self.writer.add(tensors.prefix + name, tensors.array(name))


def is_unquantized(experts: Experts) -> bool:
    return not any(isinstance(getattr(experts, role), QArray) for role in ROLES)


def woven(parts: Sequence[Array], rows: Sequence[slice]) -> Array:
    """The stack in which each of `parts`, `[E, N, ...]`, has its `rows`."""
    count, size, *rest = parts[0].shape
    whole = np.empty((count, size * len(parts), *rest), parts[0].dtype)
    for own, part in zip(rows, parts, strict=True):
        whole[:, own] = part
    return whole


def with_one_format(experts: Experts) -> Experts:
    """`load` calls a row that is a single group a row. vLLM wants all projections named alike."""
    weights = {role: q for role in ROLES if isinstance(q := getattr(experts, role), QArray)}
    changes: dict[str, Any] = {}
    for role, q in weights.items():
        grouped = replace(q.format, block=(1, q.shape[-1]))
        if q.format.block == (1, None) and any(w.format == grouped for w in weights.values()):
            changes[role] = replace(q, format=grouped)
    return replace(experts, **changes)


def projections_of(experts: Experts, expert: int) -> Iterator[Projection]:
    """Its gate, if it has one, up and down."""
    for role in ROLES:
        weights, biases = getattr(experts, role), getattr(experts, f"{role}_bias")
        if weights is not None:
            yield Projection(
                weights[expert],
                bias=None if biases is None else biases[expert],
                act_format=experts.act_format,
                input_scale=experts.hidden_scale if role == "down" else experts.input_scale,
            )


def check_unchanged(layer: MoE, source: Block) -> None:
    """`load` rearranges what is around the experts, so that is copied from the source instead."""
    assembly, settings = Assembly(source, Request()), source.settings
    pairs = [
        (layer.router, assembly.router()),
        (layer.shared_gate, assembly.shared_gate()),
        (layer.input_norm, assembly.norm("input", settings.latent)),
        (layer.sum_norm, assembly.norm("sum", settings.latent)),
        (layer.output_norm, assembly.norm("output", settings.hidden)),
        (
            layer.experts.output_norm,
            assembly.norm("experts", settings.latent, [*range(len(layer.experts))]),
        ),
        (
            None if layer.shared is None else layer.shared.output_norm,
            assembly.norm("shared", settings.hidden),
        ),
    ]
    now, stored = ([*arrays(side)] for side in zip(*pairs, strict=True))
    if len(now) != len(stored) or not all(map(is_cast_of, now, stored)):
        raise ValueError(
            f"the router or a norm of {source.tensors.prefix}{source.place.block} is no longer "
            f"that of {source.tensors.source}, from which it is copied; change it there instead"
        )


def is_cast_of(now: Array, stored: Array) -> bool:
    casts = (stored.astype(dtype).astype(FP32) for dtype in FLOATS)
    return any(np.array_equal(now.astype(FP32), cast) for cast in casts)
