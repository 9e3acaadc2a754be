"""Quantization schemes: each turns `quantization_config` into a reader of one `Linear`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ..formats import BF16, E4M3, FP8_GROUP, Format, scale_shape
from ..qarray import Operand, QArray
from .config import Config
from .linear import Linear
from .tensors import DTYPES, FLOATS


@dataclass(frozen=True)
class Scheme:
    """How to read a projection's weights, and what its input is meant to be quantized to."""

    read: Callable[[Linear], Operand]
    act_format: Format | None


def read_unquantized(linear: Linear, for_gpu: bool) -> NDArray[Any]:
    """The weights in their stored type, except that a GPU takes float32 ones as BF16."""
    stored = linear.tensors.type_of(linear.names("weight")[0], FLOATS)
    dtype = BF16 if for_gpu and stored == "F32" else DTYPES[stored]
    return linear.read("weight", linear.shape, [stored], dtype)


def block_scaled(block: tuple[int, int], scale_suffix: str) -> Scheme:
    format = Format("e4m3", block)

    def read(linear: Linear) -> QArray:
        data = linear.read("weight", linear.shape, ["F8_E4M3"], E4M3)
        scale = linear.read_float32(scale_suffix, scale_shape(format, linear.shape))
        return QArray(data, scale, format)

    return Scheme(read, FP8_GROUP)


def fp8_by_block(config: Config) -> Scheme:
    # Despite its name, this scale multiplies.
    return block_scaled(config.block("weight_block_size"), "weight_scale_inv")


def compressed_fp8_by_block(config: Config) -> Scheme:
    return block_scaled(compressed_weights(config)[0].block("block_structure"), "weight_scale")


# By `scheme_name`.
SCHEMES: dict[str, Callable[[Config], Scheme]] = {
    "fp8 by block": fp8_by_block,
    "compressed-tensors float-quantized by block": compressed_fp8_by_block,
}


def scheme_of(config: Config) -> Scheme | None:
    """The scheme of a checkpoint, or None if it is unquantized."""
    if "quantization_config" not in config:
        return None
    quantization = config.section("quantization_config")
    name = scheme_name(quantization)
    if name not in SCHEMES:
        raise ValueError(
            f"{config.where}: the weights are quantized as {name!r}, which cumoe cannot load; "
            f"known: unquantized, {', '.join(SCHEMES)}"
        )
    return SCHEMES[name](quantization)


def scheme_name(config: Config) -> str:
    """`quant_method`, qualified where one method covers several layouts."""
    match method := config.text("quant_method", "an unnamed method"):
        case "fp8":
            return "fp8 by block" if "weight_block_size" in config else "fp8 by tensor"
        case "compressed-tensors":
            strategies = sorted({group.text("strategy") for group in compressed_weights(config)})
            return f"{method} {config.text('format')} by {' and '.join(strategies)}"
        case _:
            return method


def compressed_weights(config: Config) -> list[Config]:
    """What each group of a compressed-tensors config says of its weights."""
    groups = config.section("config_groups")
    return [groups.section(name).section("weights") for name in groups.values]
