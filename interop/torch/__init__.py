"""cumoe's layers as torch modules. Each call is one operator, `torch.ops.cumoe.moe`.

The modules work under `torch.compile(fullgraph=True)` and `torch.cuda.graph`. They run on torch's
current stream, and take results and scratch from its allocator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import cumoe

from ...base import checks
from ..core import dlpack
from ..core.dlpack import Array
from ..skeletons import SEPARATOR, split
from . import operator

__all__ = ["Experts", "MoE"]

_WEIGHTS = ("gate", "up", "down")


class _Layer(torch.nn.Module):
    """A layer whose arrays are this module's buffers, in the memory that they already have."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._skeleton, arrays = split(layer)
        self._name = operator.register(self._skeleton)
        for name, array in arrays.items():
            self.register_buffer(name, _as_tensor(array))
        self.refresh()

    def refresh(self) -> None:
        """Take up buffers that were changed in place. Captured graphs stay valid."""
        parts = list(self._buffers.values())
        if not any(part.is_meta for part in parts):
            operator.layer_of(parts, self._name, refresh=True)

    def extra_repr(self) -> str:
        return self._name

    def get_extra_state(self) -> Tensor:
        """The formats and settings that give the buffers their meaning, as text in a tensor."""
        return torch.tensor(list(self._name.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """`load_state_dict` calls this once it has loaded the buffers."""
        self.refresh()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Refuse another layer's state before any of it is copied."""
        text = state.get(prefix + "_extra_state")
        if text is not None and (saved := bytes(text.tolist()).decode()) != self._name:
            raise ValueError(f"load_state_dict: the state is of {saved}, but this is {self._name}")
        super()._load_from_state_dict(state, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        operator.register(self._skeleton)
        self.refresh()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda` and `half`. A cast must not round scales or a router."""
        for name, part in self._buffers.items():
            changed = fn(part)
            if changed.dtype != part.dtype and name.rpartition(SEPARATOR)[2] not in _WEIGHTS:
                changed = part.to(changed.device)
            self._buffers[name] = changed
        self.refresh()
        return self

    def _run(self, *inputs: Tensor) -> Tensor:
        return operator.moe(list(inputs), list(self._buffers.values()), self._name)


class MoE(_Layer):
    """A `cumoe.MoE`, such as `cumoe.load` gives, as a module."""

    def __init__(self, layer: cumoe.MoE) -> None:
        checks.instance("MoE", "layer", layer, cumoe.MoE)
        super().__init__(layer)

    def forward(self, x: Tensor) -> Tensor:
        """The layer's output, `[..., H]`, in the type of `x`."""
        return self._run(x)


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
        return self._run(x, ids, weights)


@dataclass(frozen=True, eq=False)
class _Placed:
    """The arguments of `cumoe.moe` that stay the same from call to call."""

    experts: cumoe.Experts
    expert_offset: int = 0
    expert_map: Array | None = None
    batch_invariant: bool = False

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        weights = weights.float()  # our own cast is not replayed
        return cumoe.moe(x, ids=ids, weights=weights, **vars(self))

    def refresh(self) -> None:
        self.experts.refresh()


def _as_tensor(array: Array) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    array = dlpack.view(array)
    read_only = isinstance(array, np.ndarray) and not array.flags.writeable
    if read_only or any(stride < 0 for stride in array.strides):  # torch has neither
        array = array.copy()
    return dlpack.export(array, like=torch.empty(0))
