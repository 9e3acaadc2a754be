"""cumoe's layers as torch modules. Each call is one operator, `torch.ops.cumoe.moe`.

The modules work under `torch.compile(fullgraph=True)` and `torch.cuda.graph`. They run on torch's
current stream, and take results and scratch from its allocator.
"""

import re
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import cumoe

from ...base import checks
from ..core import dlpack
from ..core.dlpack import Array
from . import operator
from .layers import Placed as _Placed  # Pickles from cumoe 0.1 look for it here.
from .settings import SEPARATOR, dumps, join, loads, split
from .states import check_writable, fit

__all__ = ["Experts", "Linear", "MoE"]

_MATRICES = re.compile(rf".*{SEPARATOR}(gate|up|down)|(.*_proj{SEPARATOR})?weight")
"""The names of the buffers that a cast changes: unquantized weights, but for the router's."""


class _Layer(torch.nn.Module):
    """A layer whose arrays are this module's buffers, in the memory that they already have."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        tree, arrays = split(layer)
        self._settings = dumps(tree)
        for name, array in arrays.items():
            self.register_buffer(name, _as_tensor(array))
        self.refresh()

    @property
    def value(self) -> Any:
        """What the module wraps, made anew of its buffers."""
        return join(loads(self._settings), self._buffers.__getitem__)

    def refresh(self) -> None:
        """Take up buffers that were changed in place. Captured graphs stay valid."""
        parts = list(self._buffers.values())
        if not any(part.is_meta for part in parts):
            operator.refresh(self, parts, self._settings)

    def extra_repr(self) -> str:
        return self._settings

    def get_extra_state(self) -> Tensor:
        """The formats and settings that give the buffers their meaning, as text in a tensor."""
        return torch.tensor(list(self._settings.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """The settings stay this module's own: a state is made to fit them."""

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Bring all of a state into this module's layout, or refuse it, before any is copied."""
        new = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
        text = bytes(new.get("_extra_state", self.get_extra_state()).tolist()).decode()
        fit(loads(text), new, loads(self._settings), self._buffers)
        if not metadata.get("assign_to_params_buffers"):
            check_writable(new, self._buffers)
        new = {prefix + name: x for name, x in new.items()}
        super()._load_from_state_dict(new, prefix, metadata, *rest)
        self.refresh()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_skeleton", None):  # from cumoe 0.1
            state["_settings"] = state.pop("_name")
        super().__setstate__(state | {"_settings": dumps(loads(state["_settings"]))})
        self.refresh()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda` and `half`. A cast must not round scales or a router."""
        for name, part in self._buffers.items():
            changed = fn(part)
            if changed.dtype != part.dtype and not _MATRICES.fullmatch(name):
                changed = part.to(changed.device)
            self._buffers[name] = changed
        self.refresh()
        return self

    def _run(self, which: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return operator.call(which, list(inputs), list(self._buffers.values()), self._settings)


class MoE(_Layer):
    """A `cumoe.MoE`, such as `cumoe.load` gives, as a module."""

    def __init__(self, layer: cumoe.MoE) -> None:
        checks.instance("MoE", "layer", layer, cumoe.MoE)
        super().__init__(layer)

    def forward(self, x: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """The layer's output, `[..., H]`, in the type of `x`.

        `token_ids`, `[...]`, are for a router with a table; others ignore them.
        """
        inputs = (x,) if token_ids is None else (x, token_ids)
        return self._run(operator.moe, *inputs)

    def logits(self, x: Tensor) -> Tensor:
        """The router's logits, `float32 [..., E]`, by the operator `torch.ops.cumoe.logits`."""
        return operator.logits([x], list(self._buffers.values()), self._settings)


class Experts(_Layer):
    """A `cumoe.Experts` as a module, for a model with a router of its own.

    The keywords are those of `cumoe.moe`, whose `expert_map` is `[all experts]`.
    """

    def __init__(
        self,
        experts: cumoe.Experts,
        *,
        expert_offset: int = 0,
        expert_map: Array | None = None,
        batch_invariant: bool = False,
    ) -> None:
        checks.instance("Experts", "experts", experts, cumoe.Experts)
        super().__init__(_Placed(experts, expert_offset, expert_map, batch_invariant))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts: `[T, H]`, from `[T, H]` and `[T, k]` twice."""
        return self._run(operator.moe, x, ids, weights)


class Linear(_Layer):
    """A `cumoe.Projection`, such as a quantized linear layer, as a module."""

    def __init__(self, projection: cumoe.Projection) -> None:
        checks.instance("Linear", "projection", projection, cumoe.Projection)
        super().__init__(projection)

    def forward(self, x: Tensor) -> Tensor:
        """`[..., N]` from `[..., K]`, by the operator `torch.ops.cumoe.linear`."""
        return self._run(operator.linear, x)


def _as_tensor(array: Array) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    array = dlpack.view(array)
    read_only = isinstance(array, np.ndarray) and not array.flags.writeable
    if read_only or any(stride < 0 for stride in array.strides):  # torch has neither
        array = array.copy()
    return dlpack.export(array, like=torch.empty(0))
