"""Any one linear layer of a checkpoint, such as a projection of attention, by its name."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from ...formats import Format
from ...qarray import Operand
from ..linear import Linear
from ..storage.tensors import UNNEEDED_SUFFIXES, Tensors
from .inputs import settle_inputs
from .method import Method

UNKNOWN_SHAPE = (0, 0)


class Dense(NamedTuple):
    """A linear layer, on the host.

    Attributes:
        weight: `[N, K]`: a `QArray`, or an array if it is stored unquantized.
        bias: `float32 [N]`, if it has one.
        act_format: What its input is meant to be quantized to. With no `input_scale`, each token
            has scales of its own.
        input_scale: `float32 [1]`: the static scale of that format, or its outer scale.
        names: The whole names of the tensors that all this accounts for.
    """

    weight: Operand
    bias: NDArray[Any] | None
    act_format: Format | None
    input_scale: NDArray[Any] | None
    names: frozenset[str]


def is_quantized(tensors: Tensors, module: str) -> bool:
    """Whether a module has codes, going by its tensors' names and types."""
    linear = Linear(tensors, module, UNKNOWN_SHAPE)
    has_weights = any(map(linear.has, ("weight", "weight_packed", "qweight")))
    return has_weights and not linear.is_unquantized


def shape_of(tensors: Tensors, module: str, method: Method | None) -> tuple[int, int]:
    """A module's N and K, going by its tensors."""
    linear = Linear(tensors, module, UNKNOWN_SHAPE)
    scheme = method.scheme_of(linear) if method else None
    return scheme.read.shape_of(linear) if scheme else linear.matrix_shape("weight")


def read_linear(
    tensors: Tensors,
    module: str,
    method: Method | None,
    shape: tuple[int, int] | None = None,
    for_gpu: bool = False,
) -> Dense:
    """Reads the layer whose tensors are `<module>.weight` and so on.

    Args:
        tensors: Those under some prefix, which `module` leaves out.
        module: The layer's name.
        method: The checkpoint's, if it is quantized.
        shape: The `(N, K)` that it must have. By default the tensors tell.
        for_gpu: Whether to round float32 weights to BF16.
    """
    linear = Linear(tensors, module, shape or shape_of(tensors, module, method))
    scheme = method.scheme_of(linear) if method else None
    bias = linear.read_floats("bias", linear.shape[:1]) if linear.has("bias") else None
    weight: Operand
    if scheme is None:
        weight, act_format, static = linear.read_unquantized(for_gpu), None, None
    else:
        weight = scheme.read(linear)
        stored = scheme.input_scale(linear) if scheme.input_scale else None
        act_format, static = settle_inputs(scheme.act_format, stored)
        if bias is not None and not bias.any():  # AutoGPTQ writes zeros in place of none.
            bias = None
    unneeded = {linear.name(suffix) for suffix in UNNEEDED_SUFFIXES if linear.has(suffix)}
    names = frozenset(tensors.prefix + name for name in linear.consumed | unneeded)
    return Dense(weight, bias, act_format, static[0] if static else None, names)
