"""The methods whose codes are integers: GPTQ, AWQ and SGLang's W4AFP8."""

import re
from dataclasses import replace
from functools import cache
from typing import Any

from numpy.typing import NDArray

from ...formats import FP8_TENSOR
from ...layouts.checks import WIDTHS
from ..config import Config
from ..linear import Linear
from .floats import block_fp8
from .patterns import Patterns
from .readers import Awq, Gptq, InputScale, read_w4afp8
from .scheme import Method, Scheme

MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def gptq(config: Config) -> Method:
    """`dynamic` maps regular expressions to the keys that they override. The first match wins.

    Those that start with "-:" exclude modules, which the tensors show anyway.
    """
    dynamic = config.section("dynamic", {})
    keys = {key.removeprefix("+:"): key for key in dynamic.values if not key.startswith("-:")}
    patterns = Patterns(keys, dynamic.where)

    @cache
    def scheme(key: str | None) -> Scheme:
        return gptq_scheme(config if key is None else dynamic.section(key).over(config))

    return lambda module: scheme(patterns.first(module))


def gptq_scheme(config: Config) -> Scheme:
    bits, group = config.choice("bits", WIDTHS), group_size(config, "group_size")
    act_order, symmetric = config.flag("desc_act", False), config.flag("sym", False)
    return Scheme(Gptq(bits, group, act_order, symmetric, subtracted_from_zeros(config, bits)))


def subtracted_from_zeros(config: Config, bits: int) -> tuple[int, ...] | None:
    """For v1, GPTQModel takes a one in every field from each whole word: 0x11111111 for 4 bits.

    Fields of 3 bits straddle words, and it takes one from each field. Until version 7 it took three
    words in turn, whose order is the reverse of what would put a one in every field.
    """
    key = config.either("checkpoint_format", "format")
    if config.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq_v2":
        return (0,)
    if bits != 3:
        return (0xFFFFFFFF // (2**bits - 1),)
    writers = repr(config.section("meta", {}).values.get("quantizer"))
    is_old = re.search(r"gptqmodel:([0-5]\.|6\.0)", writers)
    return (0x24924924, 0x92492492, 0x49249249) if is_old else None


def awq(config: Config) -> Method:
    config.choice("version", ["gemm", "GEMM"], "gemm")
    bits = config.choice(config.either("bits", "w_bit"), [4])
    scheme = Scheme(Awq(bits, group_size(config, config.either("group_size", "q_group_size"))))
    return lambda module: scheme


def group_size(config: Config, key: str) -> int | None:
    return None if config.values.get(key) == -1 else config.integer(key)


def w4afp8_input_scale(linear: Linear) -> NDArray[Any]:
    """It is under Mixtral's names for the projections, whatever the weights are under."""
    if not linear.has("input_scale"):
        expert, _, name = linear.module.rpartition(".")
        linear = replace(linear, module=f"{expert}.{MIXTRAL_NAMES.get(name, name)}")
    return InputScale("input_scale")(linear)


W4AFP8 = Scheme(read_w4afp8, FP8_TENSOR, w4afp8_input_scale)


def w4afp8(config: Config) -> Method:
    """Only the routed experts have 4 bits."""
    return lambda module: W4AFP8 if ".experts." in module else block_fp8((128, 128))
