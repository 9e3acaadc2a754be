"""Importing this module lets a transformers model take `experts_implementation="cumoe"`.

The model keeps its routers and shared experts. Each of its modules of routed experts becomes one
call of `torch.ops.cumoe.moe`, on the module's own parameters.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

import cumoe

from ...base import checks
from ..skeletons import split
from ..torch import Experts, operator

__all__ = ["quantize"]

_KINDS = {
    "silu": "swiglu",
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUActivation": "geglu",
    "ReLUSquaredActivation": "relu2",
}
"""The kind of `Activation` for each `act_fn`."""

_OWN_GATES = {
    "BailingHybridExperts": ("swiglu_step", None, "limit"),
    "DeepseekV4Experts": ("swiglu", None, "limit"),
    "Glm5NextTextExperts": ("swiglu", None, "swiglu_limit"),
    "GptOssExperts": ("swiglu", "alpha", "limit"),
    "HYV4Experts": ("swiglu", None, "swiglu_limit"),
    "HYV4VLExperts": ("swiglu", None, "swiglu_limit"),
    "MiniMaxM3VLExperts": ("swiglu", "swiglu_alpha", "swiglu_limit"),
    "OpenAIPrivacyFilterExperts": ("swiglu", "alpha", "limit"),
    "Step3p7Experts": ("swiglu_step", None, "limit"),
}
"""The classes with an `_apply_gate` of their own: its kind, and their names for alpha and limit.

Those with an alpha also add 1 to `up`.
"""


def quantize(
    model: PreTrainedModel, format: cumoe.Format, *, act_format: cumoe.Format | None = None
) -> None:
    """Quantize a model's routed experts in place, and run them on cumoe from now on.

    Each layer's parameters are freed as it is done. Do this on the device that the model will run
    on: on a GPU it keeps only the layout that the kernels read.

    Args:
        format: What the weights are rounded to, with no calibration.
        act_format: What the experts' inputs are quantized to on each call, or None to leave them.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"quantize: model is a {type(model).__name__}, but must be a transformers model"
        )
    checks.instance("quantize", "format", format, cumoe.Format)
    modules = [module for module in model.modules() if hasattr(module, "is_concatenated")]
    if not modules:
        raise ValueError(
            f"quantize: {type(model).__name__} has no experts that take an experts_implementation"
        )
    if any(hasattr(module, "quantized") for module in modules):
        raise ValueError("quantize: these experts are quantized already; load the model again")
    for module, layout in [(module, _layout(module)) for module in modules]:
        module.quantized = _quantized(module, layout, format, act_format)
        for name in _parameter_names(module):
            delattr(module, name)
    model.set_experts_implementation("cumoe")


_Layout = tuple[bool, bool, bool, str, float, float, float]
"""The constants of a `_Stored`, as plain values that `torch.compile` can trace."""


@dataclass(frozen=True, eq=False)
class _Stored:
    """Experts as transformers stores them. `first` is gate and up, or up alone."""

    gated: bool
    transposed: bool
    concatenated: bool
    kind: str
    alpha: float
    beta: float
    limit: float
    first: Tensor
    down: Tensor
    first_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return cumoe.moe(x, self._experts, ids, weights.float())  # our own cast is not replayed

    def refresh(self) -> None:
        self._experts.refresh()

    def arguments(self) -> dict[str, Any]:
        """Those of `cumoe.Experts`, as views of the parameters."""
        first, down = (w.mT if self.transposed else w for w in (self.first, self.down))
        (gate, up), (gate_bias, up_bias) = self._halves(first), self._halves(self.first_bias)
        activation = cumoe.Activation(self.kind, alpha=self.alpha, beta=self.beta, limit=self.limit)
        return {
            "gate": gate,
            "up": up,
            "down": down,
            "gate_bias": gate_bias,
            "up_bias": up_bias,
            "down_bias": self.down_bias,
            "activation": activation,
        }

    def _halves(self, both: Tensor | None) -> Any:
        if both is None or not self.gated:
            return None, both
        return both.chunk(2, dim=1) if self.concatenated else (both[:, 0::2], both[:, 1::2])

    @cached_property
    def _experts(self) -> cumoe.Experts:
        return cumoe.Experts(**self.arguments())


def _forward(module: Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Under expert parallelism an id past the module's experts marks a slot to skip, as here."""
    if hasattr(module, "quantized"):
        return module.quantized(x, ids, weights)
    parts = [getattr(module, name) for name in _parameter_names(module)]
    return operator.moe([x, ids, weights], parts, _skeleton(_layout(module), len(parts)))


def _parameter_names(module: Module) -> list[str]:
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return names + [f"{name}_bias" for name in names if module.has_bias]


def _layout(module: Module) -> _Layout:
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"cumoe cannot run {type(module).__name__}: it norms each expert's output")
    return module.has_gate, module.is_transposed, module.is_concatenated, *_activation(module)


def _activation(module: Module) -> tuple[str, float, float, float]:
    """The kind, alpha, beta and limit of a module's `Activation`."""
    name, act_fn = type(module).__name__, getattr(module, "act_fn", torch.nn.functional.silu)
    function = type(act_fn).__name__ if isinstance(act_fn, Module) else act_fn.__name__
    if function not in _KINDS:
        raise ValueError(f"cumoe cannot run {name}: it has no activation like {function}")
    if type(module)._apply_gate.__name__ == "_default_apply_gate":
        return _KINDS[function], 1.0, 0.0, math.inf
    if name not in _OWN_GATES or _KINDS[function] != "swiglu":
        raise ValueError(f"cumoe cannot run {name}: it does not know this class's _apply_gate")
    kind, alpha, limit = _OWN_GATES[name]
    if alpha is None:
        return kind, 1.0, 0.0, _constant(getattr(module, limit))
    return kind, _constant(getattr(module, alpha)), 1.0, _constant(getattr(module, limit))


def _constant(number: float | None) -> float:
    """Under `torch.compile` a module's number may be symbolic. None is the absence of a limit."""
    return math.inf if number is None else float(guard_scalar(number))


@cache
def _registered(layout: _Layout, parameters: int) -> str:
    return operator.register(split(_Stored(*layout, *torch.empty(parameters, 0)))[0])


@torch.compiler.assume_constant_result
def _skeleton(layout: _Layout, parameters: int) -> str:
    return _registered(layout, parameters)


def _quantized(
    module: Module, layout: _Layout, format: cumoe.Format, act_format: cumoe.Format | None
) -> Experts:
    parts = [getattr(module, name).detach() for name in _parameter_names(module)]
    arguments = _Stored(*layout, *parts).arguments()
    no_tokens = arguments["up"][0, :0]
    for name in ("gate", "up", "down"):
        if arguments[name] is not None:
            arguments[name] = cumoe.quantize(arguments[name], format).packed()
    experts = Experts(cumoe.Experts(**arguments, act_format=act_format))
    # A pair of formats that the GPU refuses must raise while the parameters still exist.
    experts(no_tokens, no_tokens[:, :1].int(), no_tokens[:, :1])
    return experts


ExpertsInterface.register("cumoe", _forward)
