"""A linear layer, such as those before and after latent experts."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from .base import checks
from .base.dtypes import HALVES
from .base.limits import MAX_WIDTH, check_matrices
from .base.resident import Resident
from .base.values import on_gpu
from .experts import as_scalar, check_static_scale
from .formats import Format, shares_scales
from .interop.core.dlpack import Array
from .qarray import Operand, check_operand, empty_quantized, packed
from .verbs.boundary import backend, prepared
from .verbs.outputs import result


@dataclass(frozen=True, eq=False)
class Projection(Resident):
    """`x @ weight.T + bias`, by itself or around the experts of a `MoE`.

    Attributes:
        weight: `[N, K]`, an array or a `QArray`. A GPU reads it as it does those of `Experts`.
            `[G, N, K]` is a matrix for each of a token's `G` heads, in one batched `matmul`.
        bias: `[N]`, or `[G, N]`.
        act_format, input_scale: As in `Experts`.
    """

    weight: Operand
    _: KW_ONLY
    bias: Array | None = None
    act_format: Format | None = None
    input_scale: Array | float | None = None

    def __post_init__(self) -> None:
        check_operand("Projection", "weight", self.weight)
        if len(shape := self.weight.shape) not in (2, 3):
            raise ValueError(
                f"Projection: weight is {list(shape)}, but must be [N, K] or [G, N, K]"
            )
        for name, side in self._sides("GNK").items():
            checks.integer("Projection", name, side, 1, MAX_WIDTH)
        columns = shape[-1]
        if self.bias is not None:
            bias = checks.array("Projection", "bias", self.bias)
            checks.shape("Projection", "bias", bias, **self._sides("GN"))
        if self.act_format is not None:
            checks.instance("Projection", "act_format", self.act_format, Format)
            if self.act_format.bits == 4 and columns % 2:
                raise ValueError(
                    f"Projection: K is {columns}, but {self.act_format} packs two codes to a byte, "
                    "so it must be even"
                )
        scale = check_static_scale("Projection", "input_scale", self.input_scale, self.act_format)
        object.__setattr__(self, "input_scale", scale)
        self.refresh()

    def __repr__(self) -> str:
        return f"Projection({_listed(self._sides('GNK'))}, act_format={self.act_format})"

    def _sides(self, axes: str) -> dict[str, int]:
        """Those of these axes that the weight has."""
        shape = self.weight.shape
        own = zip("GNK"[-len(shape) :], shape, strict=True)
        return {axis: side for axis, side in own if axis in axes}

    @prepared
    def __call__(
        self, x: Array, *, batch_invariant: bool = False, out: Array | None = None
    ) -> Array:
        """`[..., N]` from `[..., K]`, in the type of `out`, or else of `x`.

        With heads, it is `[..., G, N]` from `[..., G, K]`.
        With `batch_invariant`, each row gets the same bits whatever else is in the batch.
        """
        token, features = self._sides("GK"), self.weight.shape[-2]
        if checks.array("Projection", "x", x).shape[-len(token) :] != (*token.values(),):
            raise ValueError(
                f"Projection: x is {list(x.shape)}, but must be [..., {_listed(token)}]"
            )
        if on_gpu(x):
            checks.array("Projection", "on a GPU, x", x, HALVES)
        check_matrices("Projection", "x", x.shape)
        if invariant := checks.flag("Projection", "batch_invariant", batch_invariant):
            check_invariant_projection("Projection", self)
        machine, out = backend(x), result("Projection", x, (*x.shape[:-1], features), None, out)
        if "G" in token:
            _project_heads(self, x, invariant, out)
        else:
            project(self, machine.as_matrix(x), invariant, machine.as_matrix(out))
        return out

    def _for_kernels(self, views: dict[str, Any]) -> dict[str, Any]:
        return {"weight": packed(views["weight"])}


def check_invariant_projection(call: str, projection: Projection) -> None:
    """Check that `batch_invariant` can hold."""
    format = projection.act_format
    if format is not None and shares_scales(format, projection.input_scale is not None):
        raise ValueError(
            f"{call}: tokens share dynamic scales in {format}, so batch_invariant cannot hold; "
            "give the Projection an input_scale, or scale by row or group"
        )


def project(projection: Projection, x: Array, batch_invariant: bool, out: Array) -> Array:
    """Fill `out` with the projection of checked rows, within a prepared function."""
    machine = backend(x)
    if projection.act_format is not None:
        codes = empty_quantized(x.shape, projection.act_format, machine.empty)
        x = machine.quantize(x, codes, as_scalar(projection.input_scale))
    return machine.matmul(x, projection.weight, None, projection.bias, batch_invariant, out)


def _project_heads(projection: Projection, x: Array, batch_invariant: bool, out: Array) -> None:
    """A batched `matmul` wants the heads first. For one token that takes no copy."""
    machine, tokens = backend(x), math.prod(x.shape[:-2])
    if not x.flags.c_contiguous:
        x = machine.copy(x, machine.empty(x.shape, x.dtype))
    x, out = (each.reshape((tokens, *each.shape[-2:])).swapaxes(0, 1) for each in (x, out))
    if out.flags.c_contiguous:
        project(projection, x, batch_invariant, out)
    else:
        by_head = machine.empty(out.shape, out.dtype)
        machine.copy(project(projection, x, batch_invariant, by_head), out)


def _listed(sides: dict[str, int]) -> str:
    return ", ".join(f"{axis}={side}" for axis, side in sides.items())
