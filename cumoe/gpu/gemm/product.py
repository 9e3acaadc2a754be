"""What a GEMM computes, as gemm.cu and gemv.cu are both told of it."""

from typing import Any, NamedTuple

from ...activations import IDENTITY
from ...base.dtypes import E4M3, UINT8, DType
from ...qarray import Operand, QArray, storage
from ...runtime.architecture import Gpu
from ...runtime.sources import Setting, struct
from ..rowwise.passes import activation_params
from ..rowwise.strips import row_stride
from .config import Operands
from .operands import Tokens, Weights, codes


class Epilogue(NamedTuple):
    """Where a GEMM's rows come from, and what becomes of its sums: see `MatmulConfig`."""

    result: DType
    activation: str = "identity"
    gated: bool = False
    gather: bool = False
    weighted: bool = False
    biased: bool = False
    token_factors: bool = False
    power_scales: bool = False


class Product(NamedTuple):
    """What a GEMM computes. `out` is a matrix of floats, or one in `FP8_GROUP`.

    Attributes:
        activation: Its kind, and its `ActivationParams`.
        power_scales: Whether any scale that it makes is rounded up to a power of two.
    """

    tokens: Tokens
    weights: Weights
    out: Operand
    activation: tuple[str, Any] = IDENTITY.kind, activation_params(IDENTITY)
    power_scales: bool = False

    @property
    def operands(self) -> Operands:
        return self.weights.by(storage(self.tokens.rows), self.tokens.quantized_to)

    @property
    def epilogue(self) -> Epilogue:
        tokens, matrices = self.tokens, self.weights.matrices
        quantizes = isinstance(self.out, QArray)
        return Epilogue(
            result=E4M3 if quantizes else codes(self.out).dtype,
            activation=self.activation[0],
            gated=len(matrices) == 2,
            gather=tokens.k > 0,
            weighted=tokens.slot_weights is not None,
            token_factors=tokens.factors is not None,
            biased=any(bias is not None for _, bias in matrices),
            power_scales=self.power_scales and (quantizes or tokens.quantized_to is not None),
        )

    def params(self, schedule: Any) -> Any:
        """The `GemmParams`, with the kernel's `Schedule`."""
        data = codes(self.out)
        output = struct("Output")(data, stride=row_stride(data))
        if isinstance(self.out, QArray):
            output.scales, output.scale_stride = self.out.scale, row_stride(self.out.scale)
        return struct("GemmParams")(
            self.tokens.params(),
            self.weights.params(),
            *self.weights.shape,
            self.activation[1],
            output,
            schedule,
        )


def matmul_config(operands: Operands, epilogue: Epilogue, gpu: Gpu) -> dict[str, Setting]:
    """The fields of `MatmulConfig`, but for `planless`."""
    return epilogue._asdict() | {
        "token": operands.token,
        "weight": operands.weight,
        "token_groups": operands.token_groups,
        "scaling": int(operands.scaling),
        "scale": operands.scale,
        "group": operands.group,
        "has_zeros": operands.zero is not None,
        "zero": UINT8 if operands.zero is None else operands.zero,
        "has_factors": operands.factors,
        "promoted": operands.promoted(gpu),
        "hopper": gpu.hopper,
    }
