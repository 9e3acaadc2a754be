"""compressed-tensors, where each group of modules describes its own weights and activations."""

from collections.abc import Callable
from functools import cache

from ...formats import INT8_ROW, Format
from ...layouts.checks import WIDTHS
from ...qarray import QArray
from ..config import Config
from ..linear import Linear
from .patterns import Patterns
from .readers import InputScale, Narrowed, Number, PackQuantized, Plain
from .scheme import Method, Scheme

# By `type` and `num_bits`.
ELEMENTS = {"float": {8: "e4m3", 4: "e2m1"}, "int": {8: "int8", 4: "int4"}}


def compressed_tensors(config: Config) -> Method:
    """A module's group names it, or else matches it, or else targets every `Linear`.

    A group is read only when a module needs it, since others may hold what cumoe does not know.
    """
    refuse_rotations(config)
    groups = config.section("config_groups")
    targets = {
        target: name
        for name in groups.values
        if "weights" in (group := groups.section(name))
        for target in group.texts("targets", ["Linear"])
    }
    rules = {text[3:]: name for text, name in sorted(targets.items()) if text.startswith("re:")}
    patterns = Patterns(rules, groups.where)
    names = set(targets.values())
    fallback = names.pop() if len(names) == 1 else targets.get("Linear")

    @cache
    def scheme(name: str) -> Scheme:
        group = groups.section(name)
        layout = (group if "format" in group else config).choice("format", LAYOUTS)
        return with_activations(LAYOUTS[layout](group.section("weights")), group)

    def method(module: str) -> Scheme:
        if (name := targets.get(module) or patterns.first(module) or fallback) is None:
            raise ValueError(f"{groups.where}: no group targets {module}, which is quantized")
        return scheme(name)

    return method


def refuse_rotations(config: Config) -> None:
    """Transforms that are folded into the weights need nothing. Those of activations would."""
    transforms = config.section("transform_config", {}).section("config_groups", {})
    for name in transforms.values:
        for use in transforms.section(name).sections("apply"):
            if use.text("location") in ("input", "output"):
                raise ValueError(f"{use.where} transforms activations, which cumoe does not do")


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
    format = Format("e2m1", block_of(weights, "tensor_group"), "e4m3")
    return Plain(format, "weight_packed", outer_scale=Number("weight_global_scale", divides=True))


def mxfp4(weights: Config) -> Plain:
    return Plain(Format("e2m1", block_of(weights, "group"), "e8m0"), "weight_packed")


def mxfp8(weights: Config) -> Plain:
    return Plain(Format("e4m3", block_of(weights, "group"), "e8m0"))


# By `format`.
LAYOUTS: dict[str, Callable[[Config], Callable[[Linear], QArray]]] = {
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


def with_activations(read: Callable[[Linear], QArray], group: Config) -> Scheme:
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
