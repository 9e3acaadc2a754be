"""compressed-tensors, where each group of modules describes its own weights and activations."""

import re
from collections.abc import Callable, Mapping
from functools import cache

from ...formats import INT8_ROW, Format
from ...layouts.checks import WIDTHS
from ..config import Config
from .floats import compressed_nvfp4
from .method import Method
from .patterns import MIXTRAL_NAMES, Patterns
from .readers import InputScale, Narrowed, Plain
from .scheme import Reader, Scheme
from .words import PackQuantized

USUAL_NAMES = {"block_sparse_moe": "mlp"} | {own: usual for usual, own in MIXTRAL_NAMES.items()}

# By `type` and `num_bits`.
ELEMENTS = {"float": {8: "e4m3", 4: "e2m1"}, "int": {8: "int8", 4: "int4"}}


class CompressedTensors(Method):
    """A module's group names it, or else matches it, or else targets its class.

    A group is read only when a module needs it, since others may hold what cumoe does not know.
    """

    name = "compressed-tensors"
    exclusion_keys = ("ignore",)

    def __init__(self, config: Config, model: Config) -> None:
        super().__init__(config, model)
        self._groups = groups = config.section("config_groups")
        names = {
            target: name
            for name in groups.values
            if "weights" in (group := groups.section(name))
            for target in group.texts("targets", ["Linear"])
        }
        self._targets, self._scheme = Targets(names, groups.where), cache(self._read_scheme)
        # The only group must be that of any quantized module, whatever it calls its targets.
        distinct = set(names.values())
        self._only = distinct.pop() if len(distinct) == 1 else None
        self._transforms = [Transform(use) for use in transforms_at_run_time(config)]

    def scheme(self, module: str, routed: bool) -> Scheme:
        if (name := self._targets.first(module, routed) or self._only) is None:
            raise ValueError(f"{self._groups.where}: no group targets {module}, which is quantized")
        return self._scheme(name)

    def excludes(self, module: str, routed: bool) -> bool:
        return super().excludes(module, routed) or self._targets.first(module, routed) is None

    def check(self, module: str) -> None:
        for transform in self._transforms:
            if transform.applies_to(module):
                transform.refuse()

    def check_whole_model(self) -> None:
        for transform in self._transforms:
            transform.refuse()

    def _read_scheme(self, name: str) -> Scheme:
        group = self._groups.section(name)
        layout = (group if "format" in group else self.config).choice("format", LAYOUTS)
        return with_activations(LAYOUTS[layout](group.section("weights")), group)


class Targets:
    """Modules' names, regular expressions after "re:" and classes, each with what it picks."""

    def __init__(self, names: Mapping[str, str], where: str) -> None:
        rules = {text[3:]: name for text, name in sorted(names.items()) if text.startswith("re:")}
        classes = (text for text in names if re.fullmatch(r"\w*(Experts|FusedMoE)", text))
        self._names, self._patterns = names, Patterns(rules, where)
        self._experts = next((names[text] for text in classes), None)

    def first(self, module: str, routed: bool) -> str | None:
        by_class = (self._experts if routed else None) or self._names.get("Linear")
        return self._names.get(module) or self._patterns.first(module) or by_class


# Transforms.


def transforms_at_run_time(config: Config) -> list[Config]:
    """The others are folded into the weights, and need nothing."""
    groups = config.section("transform_config", {}).section("config_groups", {})
    uses = (use for name in groups.values for use in groups.section(name).sections("apply"))
    return [use for use in uses if not use.text("location").startswith("weight_")]


class Transform:
    """A rotation of some modules' inputs or outputs, or of attention's queries or keys."""

    def __init__(self, use: Config) -> None:
        self._use = use
        self._targets, self._ignored = (
            Targets(dict.fromkeys(use.texts(key, default), key), use.where)
            for key, default in (("targets", ["Linear"]), ("ignore", []))
        )

    def applies_to(self, module: str) -> bool:
        """Targets have the names that transformers gives modules, which may not be the files'."""
        if self._use.text("location") in ("q_attn", "k_cache"):
            return False
        usual = ".".join(USUAL_NAMES.get(part, part) for part in module.split("."))
        names, routed = (module, usual), "experts" in module.split(".")
        targeted, ignored = (
            any(targets.first(name, routed) for name in names)
            for targets in (self._targets, self._ignored)
        )
        return targeted and not ignored

    def refuse(self) -> None:
        raise ValueError(f"{self._use.where} transforms activations, which cumoe does not do")


# The weights.


def unpacked(weights: Config) -> Plain | Narrowed:
    """A byte for each code, however few bits it has."""
    kind = weights.choice("type", ELEMENTS)
    bits = weights.choice("num_bits", [8] if kind == "float" else WIDTHS, 8)
    format = Format(ELEMENTS[kind][8], block_of(weights, "tensor", "channel", "group", "block"))
    has_zero = kind == "int" and not weights.flag("symmetric", True)
    stored = Plain(format, zero="weight_zero_point" if has_zero else None)
    return stored if bits == 8 else Narrowed(stored, bits)


def pack_quantized(weights: Config) -> PackQuantized:
    weights.choice("type", ["int"], "int")
    return PackQuantized(
        weights.choice("num_bits", WIDTHS),
        block_of(weights, "channel", "group")[1],
        act_order=weights.values.get("actorder") in (True, "group", "dynamic"),
        symmetric=weights.flag("symmetric", True),
    )


def nvfp4(weights: Config) -> Plain:
    return compressed_nvfp4(Format("e2m1", block_of(weights, "tensor_group"), "e4m3"))


def mxfp4(weights: Config) -> Plain:
    return Plain(Format("e2m1", block_of(weights, "group"), "e8m0"), "weight_packed")


def mxfp8(weights: Config) -> Plain:
    return Plain(Format("e4m3", block_of(weights, "group"), "e8m0"))


# By `format`.
LAYOUTS: dict[str, Callable[[Config], Reader]] = {
    "float-quantized": unpacked,
    "int-quantized": unpacked,
    "mxfp4-pack-quantized": mxfp4,
    "mxfp8-quantized": mxfp8,
    "naive-quantized": unpacked,
    "nvfp4-pack-quantized": nvfp4,
    "pack-quantized": pack_quantized,
}


def block_of(config: Config, *strategies: str) -> tuple[int | None, int | None]:
    match config.choice("strategy", strategies):
        case "tensor":
            return None, None
        case "channel" | "token":
            return 1, None
        case "block":
            return config.block("block_structure")
        case _:
            return 1, config.integer("group_size")


# The activations.


def with_activations(read: Reader, group: Config) -> Scheme:
    if "input_activations" not in group:
        return Scheme(read)
    inputs = group.section("input_activations")
    elements = ELEMENTS[inputs.choice("type", ELEMENTS)]
    element = elements[inputs.choice("num_bits", elements)]
    if element == "int8" and not inputs.flag("symmetric", True):
        return Scheme(read, INT8_ROW)  # cumoe's activations have no zero point.
    block = block_of(inputs, "tensor", "token", "group", "tensor_group")
    if inputs.text("strategy") == "tensor_group":
        outer_scales = InputScale("input_global_scale", divides=True)
        return Scheme(read, Format(element, block, "e4m3"), outer_scales)
    is_e8m0 = inputs.text("scale_dtype", "") == "torch.uint8"
    format = Format(element, block, "e8m0" if is_e8m0 else "float32")
    static = block == (None, None) and not inputs.flag("dynamic", False)
    return Scheme(read, format, InputScale("input_scale") if static else None)
