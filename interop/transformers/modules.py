"""The modules that `from_pretrained` puts in place of transformers' own."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import multi_head_attention_forward
from torch.utils._pytree import tree_map_only

import cumoe

from .. import torch as on_torch
from ..torch import operator
from .logits import RouterLogits

_RETURN_A_PAIR = ("GptOssMLP", "Llama4TextMoe", "OpenAIPrivacyFilterMLP")
"""The blocks whose decoder layer expects the router's scores too, though it drops them."""

_ATTENTION_ARGUMENTS = tuple(inspect.signature(multi_head_attention_forward).parameters)


class Stored:
    """A module that was read from a checkpoint.

    Attributes:
        source, stored_as: The folder that it was read from, and the names of its tensors there.
    """

    source: str | None = None
    stored_as: Sequence[str] = ()


class Block(Stored, on_torch.MoE):
    """A decoder layer's router, experts and shared expert, as one operator.

    Attributes:
        index: The number of that layer in the checkpoint.
        is_companion: Whether it is of the model's second MoE, such as Qwen3-Omni's talker.
    """

    is_companion = False

    def __init__(self, layer: cumoe.MoE, replaces: Module, index: int) -> None:
        super().__init__(layer)
        self.index = index
        self.router_logits = RouterLogits(layer, replaces)
        self._returns_a_pair = type(replaces).__name__ in _RETURN_A_PAIR
        self._routes_by_token = layer.router.table is not None
        self._summary = repr(layer)

    def forward(self, x: Tensor, *routing: None, input_ids: Tensor | None = None) -> Any:
        """`routing` is what a `NoRouter` gave, in a layer that calls its router itself."""
        if self.router_logits.are_wanted():
            self.router_logits(self.logits(x))
        y = super().forward(x, input_ids if self._routes_by_token else None)
        return (y, None) if self._returns_a_pair else y

    def extra_repr(self) -> str:
        return self._summary


class NoRouter(Module):
    """In place of a router beside the block, which now routes for itself."""

    def forward(self, x: Tensor) -> tuple[None, None, None]:
        return None, None, None


class NoSharedExpert(Module):
    """In place of a shared expert beside the block, whose output now includes it."""

    def forward(self, x: Tensor) -> int:
        return 0


BESIDE: dict[str, type[Module]] = {
    "router": NoRouter,
    "pre_feedforward_layernorm_2": torch.nn.Identity,
    "shared_mlp": NoSharedExpert,
}
"""What becomes of the other children of a decoder layer whose work a `Block` has taken over."""


class Linear(Stored, on_torch.Linear):
    """A quantized linear layer, with the attributes that models read of a `torch.nn.Linear`.

    Within a `Joined`, it may be unquantized.

    Attributes:
        rows: Those that it has of the checkpoint's matrix, or None if it is that matrix.
    """

    rows: NDArray[Any] | None = None
    in_features: int
    out_features: int

    def __init__(self, projection: cumoe.Projection, dtype: torch.dtype) -> None:
        super().__init__(projection)
        *features, self.in_features = projection.weight.shape
        self.out_features = math.prod(features)
        self.dtype = dtype
        is_quantized = isinstance(projection.weight, cumoe.QArray)
        self._summary = repr(projection.weight if is_quantized else projection)
        if projection.bias is None:
            self.bias = None

    @property
    def weight(self) -> "Weight | Tensor":
        return self._weight_in(self.dtype)

    def _weight_in(self, dtype: torch.dtype) -> "Weight | Tensor":
        return self._buffers["weight"] if "weight" in self._buffers else Weight(self, dtype)

    def extra_repr(self) -> str:
        return self._summary

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)


class Float32Linear(Linear):
    """One that the model runs in float32, as some do their `lm_head`.

    Its input was only widened from the model's type, in which a GPU needs it.
    """

    @property
    def weight(self) -> "Weight | Tensor":
        return self._weight_in(torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self._buffers.values())
        return operator.linear_to_float32([x.to(self.dtype)], parts, self._settings)


class Joined(torch.nn.ModuleList):
    """A linear layer that the checkpoint has as several, such as gate and up.

    They stay apart, since each may have its own scale, order of columns, and even format or none.
    """

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([linear(x) for linear in self], -1)


class Weight:
    """The weight of a `Linear`. Its type and shape cost nothing, and any other use decodes it.

    Several models ask for that type on each call. A change in place would reach only a decoded
    copy, so it raises.
    """

    def __init__(self, linear: Linear, dtype: torch.dtype) -> None:
        self._linear, self.dtype = linear, dtype
        self.shape = torch.Size((linear.out_features, linear.in_features))
        self.device = linear.weight__data.device

    def decoded(self) -> Tensor:
        values = cumoe.dequantize(self._linear.value.weight.unpacked())
        return values.reshape(self.shape).to(self.dtype)

    @property
    def data(self) -> Self:
        return self

    def detach(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        _refuse_in_place(name)
        return getattr(self.decoded(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.decoded()[index]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.decoded() @ other

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is multi_head_attention_forward:
            return _attend(dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs)
        if isinstance(args[0] if args else kwargs.get("tensor"), cls):  # as `nn.init` names it
            _refuse_in_place(function.__name__)
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs))
        return function(*args, **kwargs)


def _attend(arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """torch's `MultiheadAttention` takes the weight of its `out_proj`, and never calls that layer.

    So it is given the identity in its place, and the layer is called afterwards.
    """
    weight, query = arguments["out_proj_weight"], arguments["query"]
    identity = torch.eye(weight.shape[1], dtype=query.dtype, device=query.device)
    unprojected = arguments | {"out_proj_weight": identity, "out_proj_bias": None}
    heads, scores = multi_head_attention_forward(**unprojected)
    return weight._linear(heads), scores


def _refuse_in_place(name: str) -> None:
    """torch ends the name of such an operation with one underscore."""
    if name.endswith("_") and not name.endswith("__"):
        raise TypeError(f"{name} cannot change the weight of a quantized linear layer in place")
