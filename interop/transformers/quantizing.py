"""`quantize`: the experts of a model that is loaded already."""

import copy

from torch.nn import Module, Parameter
from transformers import PreTrainedModel

import cumoe

from ...base import checks
from ...calibration import search_weights
from ..torch import Experts
from .experts import fused, is_experts, parameter_names
from .models import refuse_own_experts


def quantize(
    model: PreTrainedModel, format: cumoe.Format, *, act_format: cumoe.Format | None = None
) -> None:
    """Quantize a model's routed experts in place, and run them on cumoe from now on.

    If it raises, the model is unchanged. It needs memory for one quantized layer beyond the model.
    Do this on the device that the model will run on: on a GPU it keeps only the layout that the
    kernels read.

    Args:
        format: What the weights are rounded to. Scales are searched for, with no calibration.
        act_format: What the experts' inputs are quantized to on each call, or None to leave them.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"quantize: model is a {type(model).__name__}, but must be a transformers model"
        )
    checks.instance("quantize", "format", format, cumoe.Format)
    refuse_own_experts(model)
    modules = {name: module for name, module in model.named_modules() if is_experts(module)}
    if not modules:
        raise ValueError(
            f"quantize: {type(model).__name__} has no experts that take an experts_implementation"
        )
    # Every layer is tried before any is changed. Keeping the results would take more memory.
    for name, module in modules.items():
        _check_replaceable(name, module)
        _quantized(module, format, act_format)
    for module in modules.values():
        module.quantized = _quantized(module, format, act_format)
        module.config = copy.copy(module.config)  # No other implementation can run it any more.
        module.config._experts_implementation_internal = "cumoe"
        for name in parameter_names(module):
            delattr(module, name)
    model.set_experts_implementation("cumoe")


def _check_replaceable(name: str, module: Module) -> None:
    if hasattr(module, "quantized"):
        raise ValueError("quantize: these experts are quantized already; load the model again")
    if name.endswith(".base_layer") or hasattr(module, "parametrizations"):
        raise ValueError(f"quantize: {name} has a LoRA or other parametrization; merge it first")
    if any(w.is_meta or type(w) is not Parameter for w in module.parameters()):
        raise ValueError(
            f"quantize: {name} is offloaded, sharded or on the meta device; load the model with "
            "each layer whole, on a CPU or a GPU"
        )
    if not all(end.isfinite() for w in module.parameters() for end in w.detach().aminmax()):
        raise ValueError(f"quantize: {name} holds a NaN or an infinity")


def _quantized(module: Module, format: cumoe.Format, act_format: cumoe.Format | None) -> Experts:
    arguments = fused(module).arguments()
    token = arguments["up"].new_zeros(1, arguments["up"].shape[2])
    weights = arguments["gate"], arguments["up"], arguments["down"]
    arguments |= zip(("gate", "up", "down"), search_weights(*weights, format), strict=True)
    for name in ("gate", "up", "down"):
        if arguments[name] is not None:
            arguments[name] = arguments[name].packed()
    experts = Experts(cumoe.Experts(**arguments, act_format=act_format))
    experts(token, token[:, :1].int(), token[:, :1])  # A GPU refuses some pairs of formats here.
    return experts
