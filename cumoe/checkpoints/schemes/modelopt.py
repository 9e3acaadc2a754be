"""ModelOpt, which has one algorithm for the whole model or a table with one for each module."""

from collections.abc import Callable
from functools import cache

from ...formats import FP8_ROW, FP8_TENSOR, MXFP4, NVFP4
from ..config import Config
from .floats import DYNAMIC_MXFP8, STATIC_FP8, block_fp8, modelopt_nvfp4
from .integers import W4afp8
from .method import Method
from .readers import Plain, Ratio
from .scheme import Scheme


def square_blocks(config: Config) -> Scheme:
    side = config.integer("group_size", 128)
    return block_fp8((side, side))


# By `quant_algo`.
ALGORITHMS: dict[str, Callable[[Config], Scheme]] = {
    "FP8": lambda config: STATIC_FP8,
    "FP8_BLOCK_SCALES": lambda config: block_fp8((128, 128)),
    "FP8_PB_WO": square_blocks,
    "FP8_PER_CHANNEL_PER_TOKEN": lambda config: Scheme(Plain(FP8_ROW), FP8_ROW),
    "MXFP4": lambda config: Scheme(Plain(MXFP4), MXFP4),
    "MXFP8": lambda config: DYNAMIC_MXFP8,
    "NVFP4": modelopt_nvfp4,
    "W4A16_MXFP4": lambda config: Scheme(Plain(MXFP4)),
    "W4A16_NVFP4": lambda config: Scheme(modelopt_nvfp4(config).read),
    "W4A8_AWQ": lambda config: W4afp8.routed,
    "W8A16_FP8": lambda config: Scheme(Plain(FP8_TENSOR)),
}

# A table may name projections that engines fuse by the fused name.
FUSED = dict.fromkeys(["gate_proj", "up_proj", "w1", "w3"], "gate_up_proj")
FUSED |= dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj")


class ModelOpt(Method):
    """A key of `quantized_layers` names a module, or one that holds it, such as `experts`."""

    name = "modelopt"
    exclusion_keys = ("exclude_modules", "ignore")

    def __init__(self, config: Config, model: Config) -> None:
        super().__init__(config, model)
        self._is_mixed = algorithm(config, "MIXED_PRECISION") == "MIXED_PRECISION"
        self._table = config.section("quantized_layers", {})
        self._keys = {without_root(key): key for key in self._table.values}
        self._scheme = cache(self._read_scheme)

    def scheme(self, module: str, routed: bool) -> Scheme:
        if not self._is_mixed:
            return self._scheme(None)
        if "quantized_layers" not in self.config:  # TensorRT-LLM's converter to W4AFP8 has none.
            return W4afp8.routed if routed else W4afp8.other
        if (key := self._key(module)) is None:
            raise ValueError(f"{self._table.where} does not list {module}, which is quantized")
        return self._scheme(key)

    def excludes(self, module: str, routed: bool) -> bool:
        if self._is_mixed and "quantized_layers" in self.config:
            return self._key(module) is None
        return super().excludes(module, routed)

    def _key(self, module: str) -> str | None:
        *path, own = without_root(module).split(".")
        parents = (path[:depth] for depth in range(len(path), 0, -1))
        names = map(".".join, ([*path, own], [*path, FUSED.get(own, own)], *parents))
        return next((self._keys[name] for name in names if name in self._keys), None)

    def _read_scheme(self, key: str | None) -> Scheme:
        config = self.config if key is None else self._table.section(key)
        if "weight_scale_encoding" in config:
            raise ValueError(
                f"{config.where}: weight_scale_encoding compresses the scales, "
                "which cumoe does not undo"
            )
        return ALGORITHMS[algorithm(config)](config)


class Inkling2(Method):
    """Inkling-2 claims to be ModelOpt's, but its stacks are NVFP4 or MXFP8 in their own layout.

    Nothing else is quantized, unless ModelOpt has since exported the model under other names.
    """

    name = "modelopt"
    STACKS = Scheme(
        Plain(NVFP4, outer_scale=Ratio("weight_amax", by="weight_outer_scale_denominator")),
        NVFP4,
        otherwise=DYNAMIC_MXFP8,
    )

    def __init__(self, config: Config, model: Config) -> None:
        super().__init__(config, model)
        self._claimed = ModelOpt(config, model) if "quant_algo" in config else None

    def scheme(self, module: str, routed: bool) -> Scheme:
        if self._claimed is None or module.endswith(("w13_weight", "w2_weight")):
            return self.STACKS
        return self._claimed.scheme(module, routed)

    def excludes(self, module: str, routed: bool) -> bool:
        return self._claimed.excludes(module, routed) if self._claimed else not routed


def algorithm(config: Config, *others: str) -> str:
    """Some versions write it in lower case."""
    known = sorted([*ALGORITHMS, *others])
    if (name := str(config.values.get("quant_algo")).upper()) in known:
        return name
    return config.choice("quant_algo", known)


def without_root(module: str) -> str:
    """`model.language_model.` and `language_model.model.` both stand for `model.`."""
    return module.replace("language_model.", "")
