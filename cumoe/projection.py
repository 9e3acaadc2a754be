"""A linear layer, such as those before and after latent experts."""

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
        bias: `[N]`.
        act_format, input_scale: As in `Experts`.
    """

    weight: Operand
    _: KW_ONLY
    bias: Array | None = None
    act_format: Format | None = None
    input_scale: Array | float | None = None

    def __post_init__(self) -> None:
        check_operand("Projection", "weight", self.weight, N=None, K=None)
        features, columns = self.weight.shape
        for name, side in ("N", features), ("K", columns):
            checks.integer("Projection", name, side, 1, MAX_WIDTH)
        if self.bias is not None:
            checks.array("Projection", "bias", self.bias, N=features)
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
        features, columns = self.weight.shape
        return f"Projection(N={features}, K={columns}, act_format={self.act_format})"

    @prepared
    def __call__(
        self, x: Array, *, batch_invariant: bool = False, out: Array | None = None
    ) -> Array:
        """`[..., N]` from `[..., K]`, in the type of `out`, or else of `x`.

        With `batch_invariant`, each row gets the same bits whatever else is in the batch.
        """
        features, columns = self.weight.shape
        if checks.array("Projection", "x", x).shape[-1:] != (columns,):
            raise ValueError(f"Projection: x is {list(x.shape)}, but must be [..., K={columns}]")
        if on_gpu(x):
            checks.array("Projection", "on a GPU, x", x, HALVES)
        check_matrices("Projection", "x", x.shape)
        if invariant := checks.flag("Projection", "batch_invariant", batch_invariant):
            check_invariant_projection("Projection", self)
        machine, out = backend(x), result("Projection", x, (*x.shape[:-1], features), None, out)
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
