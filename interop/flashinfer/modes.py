"""The weights and `quant_scales` of each mode of `cutlass_fused_moe`, as `Experts`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...base import checks
from ...base.dtypes import FLOATS, INT32, INT64, UINT8
from ...experts import Experts
from ...formats import FP8_BLOCK, FP8_GROUP, FP8_TENSOR, MXFP4, NVFP4, Format, scale_shape
from ...layouts.fields import as_bytes
from ...layouts.integers import check_part
from ...qarray import Operand, QArray
from ..core.dlpack import Array
from ..dropin.arguments import FP8, each, numbers
from ..dropin.weights import experts_of, unswizzled
from .activations import activation_of


class Network(NamedTuple):
    """Experts, and the static scales of the inputs of their two GEMMs: `[1]`, `[E]` or None.

    `experts` has those scales too, unless they differ between experts, which `moe` does not take.
    """

    experts: Experts
    input_scale: Array | None
    hidden_scale: Array | None


class Quantized(NamedTuple):
    """What a mode makes of its tensors."""

    fc1: Operand
    fc2: Operand
    act_format: Format | None = None
    input_scale: Array | None = None
    hidden_scale: Array | None = None


Mode = Callable[..., Quantized]
_FC1, _FC2 = "fc1_expert_weights", "fc2_expert_weights"


def choose_mode(call: str, scales: int, is_block_fp8: bool, is_mxfp4: bool) -> Mode:
    """The mode with these flags and this many `quant_scales`."""
    modes: dict[tuple[int, bool, bool], Mode] = {
        (0, False, False): unquantized,
        (4, False, False): fp8,
        (6, False, False): nvfp4,
        (2, True, False): block_fp8,
        (2, False, True): mxfp4,
    }
    if (scales, is_block_fp8, is_mxfp4) not in modes:
        raise ValueError(
            f"{call}: quant_scales has {scales} entries, with use_deepseek_fp8_block_scale="
            f"{is_block_fp8} and use_w4_group_scaling={is_mxfp4}. It takes 2 with one of those "
            "flags, and with neither 0 for 16-bit weights, 4 for FP8 or 6 for NVFP4"
        )
    return modes[scales, is_block_fp8, is_mxfp4]


def network_of(
    call: str,
    mode: Mode,
    fc1: Array,
    fc2: Array,
    quant_scales: tuple[Array, ...],
    activation_type: Any,
    swiglu: tuple[Array | None, ...] = (None, None, None),
    fc1_bias: Array | None = None,
    fc2_bias: Array | None = None,
) -> Network:
    """The experts, whose up rows come before their gate rows in `fc1` and in its bias."""
    activation, gated = activation_of(call, activation_type, *swiglu)
    w1, w2, act_format, input_scale, hidden_scale = mode(call, fc1, fc2, *quant_scales)
    count, hidden, inner = w2.shape
    rows = {"2I": 2 * inner} if gated else {"I": inner}
    checks.shape(call, f"in elements, {_FC1}", w1, E=count, **rows, H=hidden)
    options = {"activation": activation, "act_format": act_format, "down_bias": fc2_bias}
    if fc1_bias is not None:
        checks.array(call, "fc1_expert_biases", fc1_bias, FLOATS, E=count, **rows)
        options["up_bias"] = fc1_bias[:, :inner]
        options["gate_bias"] = fc1_bias[:, inner:] if gated else None
    if input_scale is not None and hidden_scale is not None:
        input_scale, hidden_scale = _shared(input_scale), _shared(hidden_scale)
        if len(input_scale) == len(hidden_scale) == 1:
            options |= {"input_scale": input_scale, "hidden_scale": hidden_scale}
    experts = experts_of(w1[:, inner:] if gated else None, w1[:, :inner], w2, **options)
    return Network(experts, input_scale, hidden_scale)


def unquantized(call: str, fc1: Array, fc2: Array) -> Quantized:
    return Quantized(*_stacks(f"{call} with no quant_scales", fc1, fc2, FLOATS))


def fp8(call: str, fc1: Array, fc2: Array, *scales: Array) -> Quantized:
    """The scales are those of the first product, 1 over the hidden one, the second, the input."""
    count = len(_stacks(f"{call} in FP8", fc1, fc2, FP8)[0])
    first, second = (each(call, f"quant_scales[{i}]", scales[i], fc1, count) for i in (0, 2))
    to_hidden = numbers(call, "quant_scales[1]", scales[1], fc1, count)
    input_scale = numbers(call, "quant_scales[3]", scales[3], fc1)
    w1 = QArray(fc1, (first / input_scale)[:, None, None], FP8_TENSOR)
    w2 = QArray(fc2, (second * to_hidden)[:, None, None], FP8_TENSOR)
    return Quantized(w1, w2, FP8_TENSOR, input_scale, 1 / to_hidden)


def nvfp4(call: str, fc1: Array, fc2: Array, *scales: Array) -> Quantized:
    """Each GEMM has 1 over its input's outer scale, its block scales, and its product's scale."""
    weights, outer_scales = [], []
    for at, words in zip(
        (0, 3), _stacks(f"{call} in NVFP4", fc1, fc2, (INT64, UINT8)), strict=True
    ):
        codes = as_bytes(words)
        shape = scale_shape(NVFP4, (*codes.shape[:2], 2 * codes.shape[2]))
        blocks = unswizzled(call, f"quant_scales[{at + 1}]", scales[at + 1], shape)
        divisor = numbers(call, f"quant_scales[{at}]", scales[at], fc1, len(codes))
        product = each(call, f"quant_scales[{at + 2}]", scales[at + 2], fc1, len(codes))
        weights.append(QArray(codes, blocks, NVFP4, outer_scale=(product * divisor)[:, None, None]))
        outer_scales.append(1 / divisor)
    return Quantized(weights[0], weights[1], NVFP4, *outer_scales)


def mxfp4(call: str, fc1: Array, fc2: Array, *scales: Array) -> Quantized:
    weights = []
    for i, codes in enumerate(_stacks(f"{call} in MXFP4", fc1, fc2, (UINT8,))):
        name = f"quant_scales[{i}]"
        exponents = as_bytes(checks.array(call, name, scales[i], (INT32, UINT8)))
        if exponents.shape != (shape := scale_shape(MXFP4, (*codes.shape[:2], 2 * codes.shape[2]))):
            raise ValueError(
                f"{call}: in bytes, {name} is {list(exponents.shape)}, but must be {list(shape)}; "
                "prepare it with cumoe's interleave_moe_scales_for_sm90_mixed_gemm"
            )
        weights.append(QArray(codes, exponents, MXFP4))
    return Quantized(weights[0], weights[1])


def block_fp8(call: str, fc1: Array, fc2: Array, *scales: Array) -> Quantized:
    weights = []
    for i, codes in enumerate(_stacks(f"{call} in block FP8", fc1, fc2, FP8)):
        check_part(
            call, f"the scale of GEMM {i + 1}", scales[i], scale_shape(FP8_BLOCK, codes.shape)
        )
        weights.append(QArray(codes, scales[i], FP8_BLOCK))
    return Quantized(weights[0], weights[1], FP8_GROUP)


def _stacks(call: str, fc1: Any, fc2: Any, dtypes: Any) -> tuple[Array, Array]:
    count = len(checks.array(call, _FC1, fc1, dtypes, E=None, N=None, K=None))
    return fc1, checks.array(call, _FC2, fc2, dtypes, E=count, N=None, K=None)


def _shared(scales: Array) -> Array:
    """One scale, if all experts have the same. Asking waits for the device."""
    return scales[:1] if len(scales) == 1 or (scales == scales[:1]).all() else scales
