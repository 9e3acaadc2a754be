"""A transformers module of routed experts as one call of `torch.ops.cumoe.moe`."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn import Module

import cumoe

from ..torch import operator
from ..torch.layers import Fused
from ..torch.settings import dumps, split

Constants = tuple[Any, ...]

_KINDS = {
    "silu": "swiglu",
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUActivation": "geglu",
    "GELUTanh": "geglu_tanh",
    "NewGELUActivation": "geglu_tanh",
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

_PLAIN_GATES = ("BeamExperts",)
"""Their own `_apply_gate` only computes in float32, as the kernels do."""

_SOFTCAPPED = ("Inkling2Experts", "Inkling2LoopExperts")
"""Their `act_fn` takes both gate and up."""

_NORMS = {"ErgoExpertNorm": (0.0, False), "MuseSparkTextInputScaledRMSNorm": (1.0, True)}
"""The offset and weight_first of each class of `post_expert_norm`."""


def is_experts(module: Module) -> bool:
    """Whether a module asks its config for an experts_implementation."""
    return hasattr(module, "is_concatenated")


def forward(module: Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Under expert parallelism an id past the module's experts marks a slot to skip, as here."""
    if hasattr(module, "quantized"):
        return module.quantized(x, ids, weights)
    parts = _tensors(module)
    settings = _settings(_constants(module), len(parts))
    return operator.call(operator.moe, [x, ids, weights], parts, settings)


def fused(module: Module) -> Fused:
    """A module's experts, on its own parameters."""
    return _fuse(_constants(module), [part.detach() for part in _tensors(module)])


def parameter_names(module: Module) -> list[str]:
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return names + [f"{name}_bias" for name in names if module.has_bias]


def _tensors(module: Module) -> list[Tensor]:
    norm = [module.post_expert_norm.weight] if _has_norm(module) else []
    return [getattr(module, name) for name in parameter_names(module)] + norm


def _has_norm(module: Module) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _constants(module: Module) -> Constants:
    """All else that a `Fused` needs, as plain values, which the compiler can trace."""
    layout = module.has_gate, module.is_transposed, module.is_concatenated
    return layout, _activation(module), _norm(module)


def _fuse(constants: Constants, tensors: Sequence[Tensor]) -> Fused:
    layout, (*activation, gate_limit), norm = constants
    output_norm = None
    if norm is not None:
        (*tensors, weight), (eps, offset, weight_first) = tensors, norm
        output_norm = cumoe.RMSNorm(weight, eps=eps, offset=offset, weight_first=weight_first)
    fields = (*layout, *activation, *tensors)
    return Fused(*fields, gate_limit=gate_limit, output_norm=output_norm)  # type: ignore[misc]


def _activation(module: Module) -> tuple[str, float, float, float | None, float | None]:
    """The kind, alpha, beta, limit and gate_limit of a module's `Activation`."""
    name, act_fn = _class_name(module), getattr(module, "act_fn", torch.nn.functional.silu)
    function = type(act_fn).__name__ if isinstance(act_fn, Module) else act_fn.__name__
    if "_apply_gate" in module.__dict__:
        raise ValueError(f"cumoe cannot run {name}: this module has an _apply_gate of its own")
    if name in _SOFTCAPPED and function.endswith("SoftcappedSwiGLU"):
        limits = _constant(act_fn.up_softcap.softcap), _constant(act_fn.gate_softcap.softcap)
        return "swiglu_softcap", 1.0, 0.0, *limits
    if function not in _KINDS:
        raise ValueError(f"cumoe cannot run {name}: it has no activation like {function}")
    if type(module)._apply_gate.__name__ == "_default_apply_gate" or name in _PLAIN_GATES:
        return _KINDS[function], 1.0, 0.0, None, None
    if name not in _OWN_GATES or _KINDS[function] != "swiglu":
        raise ValueError(f"cumoe cannot run {name}: it does not know this class's _apply_gate")
    kind, alpha, limit = _OWN_GATES[name]
    if alpha is None:
        return kind, 1.0, 0.0, _constant(getattr(module, limit)), None
    return kind, _constant(getattr(module, alpha)), 1.0, _constant(getattr(module, limit)), None


def _norm(module: Module) -> tuple[float, float, bool] | None:
    """The eps, offset and weight_first of the `RMSNorm` of each expert's output, if it has one."""
    if not _has_norm(module):
        return None
    norm = module.post_expert_norm
    if (name := _class_name(norm)) not in _NORMS:
        raise ValueError(f"cumoe cannot run {_class_name(module)}: it has no norm like {name}")
    return _constant(norm.eps), *_NORMS[name]


def _class_name(module: Module) -> str:
    """A parametrization, such as a LoRA, and FSDP each give a module a subclass of their own."""
    return type(module).__name__.removeprefix("Parametrized").removeprefix("FSDP")


def _constant(number: float | None) -> Any:
    """Under `torch.compile` a module's number may be symbolic. None is the absence of a limit."""
    return None if number is None else float(guard_scalar(number))


@cache
def _cached_settings(constants: Constants, parameters: int) -> str:
    return dumps(split(_fuse(constants, torch.empty(parameters, 0, device="cpu").unbind()))[0])


@torch.compiler.assume_constant_result
def _settings(constants: Constants, parameters: int) -> str:
    """The compiler would trace through a cache, so it is in a function of its own."""
    return _cached_settings(constants, parameters)
