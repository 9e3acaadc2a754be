"""Reads the projections of routed or shared experts, and gives the keywords of `Experts`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ..base.values import first_array, move
from ..calibration import Importance, quantize_gate_up
from ..interop.core.dlpack import Array
from ..interop.core.scopes import scope
from ..qarray import Operand, QArray, packed
from ..shares import Share, ids_of
from ..verbs.quantize import quantize
from .block import ROLES, ExpertProjection
from .request import Request
from .schemes import settle_inputs
from .slicing import slice_experts
from .stacking import stack_experts
from .storage.tensors import FLOATS
from .storage.threads import READERS, read_ahead

Projections = Sequence[ExpertProjection]


def gemms_of(projections: Projections) -> tuple[Projections, Projections]:
    """Those of the first GEMM, which are any gate and up, and that of the second."""
    return projections[:-1], projections[-1:]


def read_matrices(
    gemm: Projections, expert: int, request: Request, importance: Importance | None
) -> Iterator[Operand]:
    """One expert's matrices for one GEMM, on the host."""
    format, device = request.format, request.device
    matrices: Iterator[Any] = chain.from_iterable(read_stored(p, expert, request) for p in gemm)
    if format is None:
        return matrices
    columns = None
    if importance is not None:
        own = importance.hidden if gemm[0].roles == ("down",) else importance.input
        columns = move(own[expert], device)

    def search(w: Array) -> QArray:
        options: dict[str, Any] = {"importance": columns, "zero_points": request.zero_points}
        return quantize(move(w, device), format, search=True, **options).to("cpu")

    if gemm[0].roles[0] == "gate":
        return quantize_gate_up(matrices, format, search)
    return map(search, matrices)


def read_stored(projection: ExpertProjection, expert: int, request: Request) -> list[Operand]:
    linear, scheme = projection.linears[expert], projection.scheme
    is_for_kernels = request.for_gpu and request.format is None
    w = scheme.read(linear) if scheme else linear.read_unquantized(is_for_kernels)
    return [w[rows] for rows in projection.rows]


def read_weights(
    projections: Projections,
    biases: Sequence[Array | None],
    share: Share,
    request: Request,
    importance: Importance | None = None,
) -> dict[str, Any]:
    """The share's gate, up and down, and their biases, on the device."""
    ids = ids_of(share, len(projections[0].linears))
    no_gate = [None] * (len(ROLES) - sum(len(p.roles) for p in projections))

    def down_gate_up(expert: int) -> Iterator[Operand | None]:
        """Each is read only when it is asked for, and is not held once it has been handed over."""
        first, second = gemms_of(projections)
        yield from read_matrices(second, expert, request, importance)
        yield from no_gate
        yield from read_matrices(first, expert, request, importance)

    # Threads hold a small part of the layer. With a format, they would be searching on the device.
    ahead = min(READERS, len(ids) // 32) if request.format is None else 0

    def stacks(gemm: Projections) -> list[Operand]:
        experts = read_ahead(lambda e: [*read_matrices(gemm, e, request, importance)], ids, ahead)
        return stack_experts(len(ids), experts, request.device)

    weights: Iterable[Any]
    if share.tensor_parallel > 1:
        weights, biases = slice_experts(len(ids), map(down_gate_up, ids), biases, share)
    else:
        weights = chain(no_gate, chain.from_iterable(map(stacks, gemms_of(projections))))
    placed = [None if w is None else place(w, request) for w in weights]
    return {
        **dict(zip(ROLES, placed, strict=True)),
        **{f"{role}_bias": move(b, request.device) for role, b in zip(ROLES, biases, strict=True)},
    }


def place(weights: Operand, request: Request) -> Operand:
    """On the device, and there only in the layout that the kernels read."""
    weights = move(weights, request.device)
    if isinstance(weights, QArray):
        return weights.packed()
    with scope(first_array(weights)):
        return packed(weights) if request.for_gpu else weights


def check_types(projections: Projections) -> None:
    """Unquantized experts are stacked as they are, so they must be of one type."""
    for first, *others in (p.linears for p in projections if p.scheme is None):
        for other in others:
            other.type_of("weight", [first.type_of("weight", FLOATS)])


def read_biases(projections: Projections, ids: Sequence[int], required: bool) -> list[Array | None]:
    """`[E, N]` for each of `ROLES`. AutoGPTQ writes zeros in place of none, which are dropped."""
    biases: dict[str, Array | None] = dict.fromkeys(ROLES)
    for projection in projections:
        linears = [projection.linears[e] for e in ids]
        if required or linears[0].has("bias"):
            bias = np.stack([linear.read_floats("bias", linear.shape[:1]) for linear in linears])
            if required or bias.any():
                each = (bias[:, rows] for rows in projection.rows)
                biases.update(zip(projection.roles, each, strict=True))
    return list(biases.values())


def read_activations(
    projections: Projections, request: Request, is_quantized: bool, is_weighted: bool
) -> dict[str, Any]:
    """The format of both GEMMs' inputs, and any static scales.

    Args:
        is_quantized: Whether the checkpoint is, whatever these experts are.
        is_weighted: Whether the router's weight multiplies their input.
    """
    schemes = [p.scheme for p in projections]
    if is_quantized and None in schemes:
        return {}
    if not request.keeps_activations:
        return {"act_format": request.act_format}
    format, *others = {scheme.act_format if scheme else None for scheme in schemes}
    if others:  # One format must serve both GEMMs.
        return {}
    # Llama 4's scales were calibrated on weighted tokens, and we quantize before the weighting.
    gemms = gemms_of(projections)
    format, scales = settle_inputs(format, *(None if is_weighted else static(g) for g in gemms))
    first, second = move(scales or (None, None), request.device)
    return {"act_format": format, "input_scale": first, "hidden_scale": second}


def static(projections: Projections) -> Array | None:
    """The static scales of these projections' input in all the experts, if they have any."""
    scales: list[Array] = []
    for linears, scheme, *_ in projections:
        if scheme is None or scheme.input_scale is None:
            return None
        scales += map(scheme.input_scale, linears)
    return np.concatenate(scales)
