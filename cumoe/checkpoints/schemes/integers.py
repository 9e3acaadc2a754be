"""The methods whose codes are integers: GPTQ, AWQ, AutoRound and SGLang's W4AFP8."""

import re
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from numpy.typing import NDArray

from ...formats import FP8_TENSOR
from ...layouts.checks import WIDTHS
from ..config import Config
from ..linear import Linear
from .floats import block_fp8
from .method import Method, Uniform
from .patterns import MIXTRAL_NAMES, Patterns
from .readers import InputScale
from .scheme import Scheme
from .words import AwqWords, GptqWords, Nibbles

VERSIONS = ["gptq", "gptq_v2"]
AS_THEY_ARE = (0,)


class Gptq(Method):
    """`dynamic` maps regular expressions to the keys that they override. The first match wins.

    Those that start with "-:" exclude modules.
    """

    name = "gptq"

    def __init__(self, config: Config, model: Config) -> None:
        super().__init__(config, model)
        self._dynamic = dynamic = config.section("dynamic", {})
        keys = {key.removeprefix("+:"): key for key in dynamic.values if not key.startswith("-:")}
        self._overrides, self._scheme = Patterns(keys, dynamic.where), cache(self._read_scheme)

    def scheme(self, module: str, routed: bool) -> Scheme:
        return self._scheme(self._overrides.first(module))

    def excludes(self, module: str, routed: bool) -> bool:
        return (self._all_rules.first(module) or "").startswith("-:")

    @cached_property
    def _all_rules(self) -> Patterns:
        keys = {re.sub("^[-+]:", "", key): key for key in self._dynamic.values}
        return Patterns(keys, self._dynamic.where)

    def _read_scheme(self, key: str | None) -> Scheme:
        config = self.config if key is None else self._dynamic.section(key).over(self.config)
        bits, group = config.choice("bits", WIDTHS), group_size(config, "group_size")
        act_order, symmetric = config.flag("desc_act", False), config.flag("sym", False)
        version = config.choice(config.either("checkpoint_format", "format"), VERSIONS, "gptq")
        subtracted = AS_THEY_ARE if version == "gptq_v2" else subtracted_by_v1(config, bits)
        return Scheme(GptqWords(bits, group, act_order, symmetric, subtracted))


def subtracted_by_v1(config: Config, bits: int) -> tuple[int, ...] | None:
    """GPTQModel takes a one in every field from each whole word: 0x11111111 for 4 bits.

    Fields of 3 bits straddle words, and it takes one from each field. Until version 7 it took three
    words in turn, whose order is the reverse of what would put a one in every field.
    """
    if bits != 3:
        return (0xFFFFFFFF // (2**bits - 1),)
    writers = repr(config.section("meta", {}).values.get("quantizer"))
    is_old = re.search(r"gptqmodel:([0-5]\.|6\.0)", writers)
    return (0x24924924, 0x92492492, 0x49249249) if is_old else None


def group_size(config: Config, key: str) -> int | None:
    return None if config.values.get(key) == -1 else config.integer(key)


def awq_scheme(config: Config) -> Scheme:
    bits = config.choice(config.either("bits", "w_bit"), [4])
    return Scheme(AwqWords(bits, group_size(config, config.either("group_size", "q_group_size"))))


class Awq(Uniform):
    name = "awq"

    def __init__(self, config: Config, model: Config) -> None:
        super().__init__(config, model)
        config.choice("version", ["gemm", "GEMM"], "gemm")
        self.routed = self.other = awq_scheme(config)


class AutoRound(Method):
    """Integers in GPTQ's layout or AWQ's.

    `extra_config` maps a module's name, the end of it, or a regular expression that is found in
    it, to the keys that it overrides. 16 bits leave the module unquantized.
    """

    name = "auto-round"

    # By `packing_format`.
    LAYOUTS = {  # noqa: RUF012
        "auto_round": "gptq_v2",
        "auto_round:auto_awq": "awq",
        "auto_round:auto_gptq": "gptq",
        "auto_round:gptqmodel": "gptq_v2",
    }

    def __init__(self, config: Config, model: Config) -> None:
        super().__init__(config, model)
        for key in ("rotation_config", "spinquant_config"):
            if config.values.get(key):
                raise ValueError(
                    f"{config.where}: {key} transforms activations, which cumoe does not do"
                )
        # Early versions have this under `backend`, where later ones name a kernel.
        early = str(config.values.get("backend")).startswith("auto_round")
        key = "backend" if early and "packing_format" not in config else "packing_format"
        self._layout = self.LAYOUTS[config.choice(key, self.LAYOUTS, "auto_round:auto_gptq")]
        self._extra = extra = config.section("extra_config", {})
        expressions = (key for key in extra.values if re.search(r"[][*+?^$(){}|\\]", key))
        rules = {found_anywhere(key): key for key in expressions}
        self._patterns, self._scheme = Patterns(rules, extra.where), cache(self._read_scheme)

    def scheme(self, module: str, routed: bool) -> Scheme:
        return self._scheme(self._override(module))

    def excludes(self, module: str, routed: bool) -> bool:
        if (key := self._override(module)) is not None:
            return self._settings(key).integer("bits") >= 16
        blocks = self.config.values.get("block_name_to_quantize")
        if isinstance(blocks, str):
            return not module.startswith(tuple(block.strip() for block in blocks.split(",")))
        return False

    def _override(self, module: str) -> str | None:
        path = module.split(".")
        ends = (".".join(path[start:]) for start in range(len(path)))
        return next((end for end in ends if end in self._extra), None) or self._patterns.first(
            module
        )

    def _settings(self, key: str | None) -> Config:
        return self.config if key is None else self._extra.section(key).over(self.config)

    def _read_scheme(self, key: str | None) -> Scheme:
        config = self._settings(key)
        config.choice("data_type", ["int", "int_sym", "int_asym"], "int")
        config.integer("act_bits", 16, least=16)
        if self._layout == "awq":
            return awq_scheme(config)
        bits, group = config.choice("bits", WIDTHS), group_size(config, "group_size")
        subtracted = AS_THEY_ARE if self._layout == "gptq_v2" else subtracted_by_v1(config, bits)
        return Scheme(GptqWords(bits, group, False, config.flag("sym", False), subtracted))


def found_anywhere(pattern: str) -> str:
    """One that matches from the start. A second wildcard there would square the time."""
    return pattern if pattern.startswith(".*") and "|" not in pattern else f".*?(?:{pattern})"


class MixtralInputScale(InputScale):
    """It is under Mixtral's names for the projections, whatever the weights are under."""

    def __call__(self, linear: Linear) -> NDArray[Any]:
        if not linear.has(self.suffix):
            expert, _, name = linear.module.rpartition(".")
            linear = replace(linear, module=f"{expert}.{MIXTRAL_NAMES.get(name, name)}")
        return super().__call__(linear)


class W4afp8(Uniform):
    """Only the routed experts have 4 bits."""

    name = "w4afp8"
    routed = Scheme(Nibbles(), FP8_TENSOR, MixtralInputScale("input_scale"))
    other = block_fp8((128, 128))
