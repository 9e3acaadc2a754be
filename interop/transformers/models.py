"""What a whole model needs when it takes "cumoe".

transformers has no hook for that, so importing this module wraps methods of `PreTrainedModel`.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from .experts import is_experts
from .modules import Block


def _wrap(method: str, hook: Callable[..., None], *, after: bool = False) -> None:
    """Have a method call `hook` with its own arguments, before it runs or after."""
    original = getattr(PreTrainedModel, method)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not after:
            hook(*args, **kwargs)
        result = original(*args, **kwargs)
        if after:
            hook(*args, **kwargs)
        return result

    setattr(PreTrainedModel, method, wrapper)


def _prepare(model: PreTrainedModel, experts_implementation: Any = None) -> None:
    """Check and lay out each part of a model that is on cumoe, or is being asked to be."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and _takes_cumoe(model, part, experts_implementation):
            refuse_own_experts(part)
            for module in part.modules():
                # FSDP holds the memory of its parameters itself.
                is_own = not hasattr(module, "_is_fsdp_managed_module")
                if is_experts(module) and module.is_transposed and is_own:
                    module._apply(_with_rows_along_k)


def _takes_cumoe(model: PreTrainedModel, part: PreTrainedModel, asked: Any) -> bool:
    """`asked` is a name, None for the config's, or a name for each of the model's sub-configs."""
    if isinstance(asked, dict):
        configs = {"": model.config, **vars(model.config)}
        asked = next((asked[key] for key in asked if configs.get(key) is part.config), None)
    return bool((asked or part.config._experts_implementation) == "cumoe")


def refuse_own_experts(model: PreTrainedModel) -> None:
    for name, module in model.named_modules():
        has_experts = name.endswith(".experts") or type(module).__name__ == "DogeCDMoE"
        if has_experts and not any(map(_runs_on_cumoe, module.modules())):
            raise ValueError(
                f"cumoe cannot run {type(model).__name__}: {name} is a {type(module).__name__}, "
                "which runs its own experts. If the checkpoint is quantized, load it dequantized; "
                "or else use cumoe.interop.transformers.from_pretrained"
            )


def _runs_on_cumoe(module: Module) -> bool:
    """The FP8 experts of transformers have a list of implementations of their own."""
    if isinstance(module, Block):
        return True
    return is_experts(module) and all(w.itemsize > 1 for w in module.parameters())


def _with_rows_along_k(w: Tensor) -> Tensor:
    """The same `[E, K, N]` weights, in the order in memory that the kernels read in place."""
    if w.ndim != 3 or w.is_meta or w.stride(1) == 1:
        return w
    with torch.inference_mode(w.is_inference()):
        return w.detach().mT.contiguous().mT


_wrap("post_init", _prepare, after=True)  # A constructor ends with it.
_wrap("eval", _prepare)  # `from_pretrained` calls it once the weights are in.
_wrap("set_experts_implementation", _prepare)
