"""The methods whose codes are integers: GPTQ, AWQ and SGLang's W4AFP8."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from ...formats import FP8_TENSOR
from ..config import Config
from ..linear import Linear
from .floats import block_fp8
from .readers import Awq, Gptq, Number, W4afp8
from .scheme import Method, Scheme

BITS = (2, 3, 4, 8)
GPTQ_VERSIONS = {"gptq": 1, "gptq_v2": 2}
MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def gptq(config: Config) -> Method:
    """`dynamic` maps regular expressions to the keys that they override. The first match wins.

    Those that start with "-:" exclude modules, which the tensors show anyway.
    """
    default = gptq_scheme(config)
    dynamic = config.section("dynamic", {})
    rules = [
        (dynamic.pattern(key.removeprefix("+:")), gptq_scheme(dynamic.section(key).over(config)))
        for key in dynamic.values
        if not key.startswith("-:")
    ]
    return lambda module: next((scheme for rule, scheme in rules if rule.match(module)), default)


def gptq_scheme(config: Config) -> Scheme:
    layout = config.choice(config.either("checkpoint_format", "format"), GPTQ_VERSIONS, "gptq")
    bits, act_order = config.one_of("bits", BITS), config.flag("desc_act", False)
    return Scheme(Gptq(bits, group_size(config, "group_size"), act_order, GPTQ_VERSIONS[layout]))


def awq(config: Config) -> Method:
    config.choice("version", ["gemm", "GEMM"], "gemm")
    bits = config.one_of(config.either("bits", "w_bit"), [4])
    scheme = Scheme(Awq(bits, group_size(config, config.either("group_size", "q_group_size"))))
    return lambda module: scheme


def group_size(config: Config, key: str) -> int | None:
    return None if config.values.get(key) == -1 else config.integer(key)


def w4afp8(config: Config) -> Method:
    """Only the routed experts have 4 bits."""
    routed = Scheme(W4afp8(), FP8_TENSOR, w4afp8_input_scales)
    return lambda module: routed if ".experts." in module else block_fp8((128, 128))


def w4afp8_input_scales(linear: Linear) -> NDArray[Any]:
    """They are under Mixtral's names for the projections, whatever the weights are under."""
    if not linear.has("input_scale"):
        parts = (module.rpartition(".") for module in linear.modules)
        modules = [f"{expert}.{MIXTRAL_NAMES.get(name, name)}" for expert, _, name in parts]
        linear = replace(linear, modules=modules)
    return Number("input_scale")(linear)
