"""ModelOpt, which has one algorithm for the whole model or a table with one for each module."""

from collections.abc import Callable
from dataclasses import replace

from ...formats import NVFP4
from ..config import Config
from .floats import STATIC_FP8, block_fp8
from .integers import W4AFP8, w4afp8
from .readers import InputScale, Number, Plain
from .scheme import Method, Scheme


def nvfp4(config: Config) -> Scheme:
    format = replace(NVFP4, block=(1, config.integer("group_size", 16)))
    weights = Plain(format, outer_scale=Number("weight_scale_2"))
    return Scheme(weights, format, InputScale("input_scale"))


# By `quant_algo`.
ALGORITHMS: dict[str, Callable[[Config], Scheme]] = {
    "FP8": lambda config: STATIC_FP8,
    "FP8_BLOCK_SCALES": lambda config: block_fp8((128, 128)),
    "NVFP4": nvfp4,
    "W4A8_AWQ": lambda config: W4AFP8,
}


def modelopt(config: Config) -> Method:
    algorithm = config.choice("quant_algo", [*ALGORITHMS, "MIXED_PRECISION"])
    if algorithm in ALGORITHMS:
        return lambda module: ALGORITHMS[algorithm](config)
    if "quantized_layers" in config:
        return by_table(config.section("quantized_layers"))
    return w4afp8(config)  # TensorRT-LLM's converter to W4AFP8 puts no table here.


def by_table(table: Config) -> Method:
    """A key names a module, gate and up as one, or a module that holds it, such as `experts`."""
    keys = {key.replace("language_model.", ""): key for key in table.values}

    def method(module: str) -> Scheme:
        *path, own = module.replace("language_model.", "").split(".")
        fused = "gate_up_proj" if own in ("gate_proj", "up_proj") else own
        parents = (path[:depth] for depth in range(len(path), 0, -1))
        for name in map(".".join, ([*path, own], [*path, fused], *parents)):
            if name in keys:
                entry = table.section(keys[name])
                return ALGORITHMS[entry.choice("quant_algo", ALGORITHMS)](entry)
        raise ValueError(f"{table.where} does not list {module}, which is quantized")

    return method
