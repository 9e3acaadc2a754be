"""A transformers module of routed experts as one call of `torch.ops.cumoe.moe`."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn import Module

from ..torch import operator
from ..torch.layers import Fused
from ..torch.settings import dumps, split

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


def is_experts(module: Module) -> bool:
    """Whether a module asks its config for an experts_implementation."""
    return hasattr(module, "is_concatenated")


def forward(module: Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Under expert parallelism an id past the module's experts marks a slot to skip, as here."""
    if hasattr(module, "quantized"):
        return module.quantized(x, ids, weights)
    parts = [getattr(module, name) for name in parameter_names(module)]
    return operator.moe([x, ids, weights], parts, _settings(constants(module), len(parts)))


def parameter_names(module: Module) -> list[str]:
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return names + [f"{name}_bias" for name in names if module.has_bias]


def constants(module: Module) -> tuple[Any, ...]:
    """The fields of a `Fused` before its tensors: plain values, which the compiler can trace."""
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"cumoe cannot run {type(module).__name__}: it norms each expert's output")
    return module.has_gate, module.is_transposed, module.is_concatenated, *_activation(module)


def _activation(module: Module) -> tuple[str, float, float, float | None]:
    """The kind, alpha, beta and limit of a module's `Activation`."""
    name, act_fn = type(module).__name__, getattr(module, "act_fn", torch.nn.functional.silu)
    function = type(act_fn).__name__ if isinstance(act_fn, Module) else act_fn.__name__
    if function not in _KINDS:
        raise ValueError(f"cumoe cannot run {name}: it has no activation like {function}")
    if "_apply_gate" in module.__dict__:
        raise ValueError(f"cumoe cannot run {name}: this module has an _apply_gate of its own")
    if type(module)._apply_gate.__name__ == "_default_apply_gate":
        return _KINDS[function], 1.0, 0.0, None
    # A parametrization, such as a LoRA, and FSDP each give a module a subclass of their own.
    name = name.removeprefix("Parametrized").removeprefix("FSDP")
    if name not in _OWN_GATES or _KINDS[function] != "swiglu":
        raise ValueError(f"cumoe cannot run {name}: it does not know this class's _apply_gate")
    kind, alpha, limit = _OWN_GATES[name]
    if alpha is None:
        return kind, 1.0, 0.0, _constant(getattr(module, limit))
    return kind, _constant(getattr(module, alpha)), 1.0, _constant(getattr(module, limit))


def _constant(number: float | None) -> Any:
    """Under `torch.compile` a module's number may be symbolic. None is the absence of a limit."""
    return None if number is None else float(guard_scalar(number))


@cache
def _cached_settings(constants: tuple[Any, ...], parameters: int) -> str:
    return dumps(split(Fused(*constants, *torch.empty(parameters, 0)))[0])


@torch.compiler.assume_constant_result
def _settings(constants: tuple[Any, ...], parameters: int) -> str:
    """The compiler would trace through a cache, so it is in a function of its own."""
    return _cached_settings(constants, parameters)
