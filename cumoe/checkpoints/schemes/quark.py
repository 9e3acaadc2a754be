"""AMD's Quark, which describes the weights and the inputs of all layers, and then of exceptions."""

from fnmatch import fnmatchcase
from functools import cache

from ...formats import Format
from ..config import Config
from .method import Method
from .readers import InputScale, Plain
from .scheme import Scheme

# By `dtype`.
ELEMENTS = {"fp4": "e2m1", "fp8_e4m3": "e4m3"}


class Quark(Method):
    """The first glob of `layer_quant_config` that matches a module wins."""

    name = "quark"
    exclusion_keys = ("exclude",)

    def __init__(self, config: Config, model: Config) -> None:
        super().__init__(config, model)
        config.section("export", {}).choice("weight_format", ["real_quantized"], "real_quantized")
        self._refuse_rotations("online_r1_rotation", "r4")
        self._layers = config.section("layer_quant_config", {})
        self._globs = [key for key in self._layers.values if "*" in key]
        self._scheme = cache(self._read_scheme)

    def check_whole_model(self) -> None:
        self._refuse_rotations("r3")

    def scheme(self, module: str, routed: bool) -> Scheme:
        return self._scheme(self._key(module))

    def excludes(self, module: str, routed: bool) -> bool:
        return super().excludes(module, routed) or "weight" not in self._settings(self._key(module))

    def _key(self, module: str) -> str | None:
        if module in self._layers:
            return module
        return next((glob for glob in self._globs if fnmatchcase(module, glob)), None)

    def _settings(self, key: str | None) -> Config:
        if key is not None:
            return self._layers.section(key)
        by_type = self.config.section("layer_type_quant_config", {})
        if "Linear" in by_type:
            return by_type.section("Linear")
        return self.config.section("global_quant_config")

    def _read_scheme(self, key: str | None) -> Scheme:
        settings = self._settings(key)
        weights = Plain(format_of(settings.section("weight"), row_axis=0))
        if "input_tensors" not in settings:
            return Scheme(weights)
        inputs = settings.section("input_tensors")
        format = format_of(inputs, row_axis=None)
        static = format.block == (None, None) and not inputs.flag("is_dynamic", False)
        return Scheme(weights, format, InputScale("input_scale") if static else None)

    def _refuse_rotations(self, *keys: str) -> None:
        """Other algorithms, and the other rotations, are folded into the weights."""
        if isinstance(self.config.values.get("algo_config"), dict):  # Early versions have one.
            algorithms = [self.config.section("algo_config")]
        else:
            algorithms = self.config.sections("algo_config")
        for algorithm in algorithms:
            for key in keys:
                if algorithm.flag(key, False):
                    raise ValueError(
                        f"{algorithm.where}: {key} transforms activations, which cumoe does not do"
                    )


def format_of(tensor: Config, row_axis: int | None) -> Format:
    """That of weights, whose channels must be along `row_axis`, or of inputs."""
    element = ELEMENTS[tensor.choice("dtype", ELEMENTS)]
    is_e8m0 = tensor.choice("scale_format", ["e8m0", "float32"], "float32") == "e8m0"
    block: tuple[int | None, int | None]
    match tensor.choice("qscheme", ["per_tensor", "per_channel", "per_group", "per_block"]):
        case "per_tensor":
            block = None, None
        case "per_channel":
            if row_axis is not None:
                tensor.choice("ch_axis", [row_axis], row_axis)
            block = 1, None
        case "per_group":
            tensor.choice("ch_axis", [-1, 1], -1)
            block = 1, tensor.integer("group_size")
        case _:
            block = tensor.block("block_size")
    return Format(element, block, "e8m0" if is_e8m0 else "float32")
