"""`torch.ops.cumoe.moe`: a whole layer as one operator.

An operator takes only tensors and constants, so a layer travels as its tensors and its settings.
Putting it together takes longer than running it, and may pack its weights. So it is kept, and found
again by the memory of its tensors, which it borrows: it never keeps that memory alive.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, ref

import torch

# Or the first call would import it, and leave a cycle that holds that call's frames and layer.
import torch._dynamo
from torch import Tensor

from ...base import checks
from .settings import ARRAY, dumps, join, loads

_layers: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

_owned: dict[Hashable, Any] = {}
"""What keeps each of those alive: until its module, or the storage of any tensor, is freed."""


def refresh(module: torch.nn.Module, parts: list[Tensor], settings: str) -> None:
    """Build or refresh the layer that the operator will find for a module's buffers."""
    if (layer := _layers.get(_key(parts, settings))) is None:
        layer = _build(parts, settings)
    else:
        layer.refresh()
    _keep(id(module), layer, [module, *(x.untyped_storage() for x in parts)])


def call(
    operator: Callable[..., Tensor], inputs: list[Tensor], parts: list[Tensor], settings: str
) -> Tensor:
    """Run `moe` or `linear`, through torch's dispatcher only if anything there would act on it.

    Plain decoding is bound by the host, and dispatching takes as long as all of a layer's launches.
    """
    if (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.jit.is_tracing()
        or torch.autograd._profiler_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or any(type(x) is not Tensor or x.is_meta for x in inputs)
        or parts[0].is_meta
    ):
        return operator(inputs, parts, settings)
    return _find(parts, settings)(*inputs)


def _key(parts: list[Tensor], settings: str) -> Hashable:
    """A new view of the same memory has the same key. A new storage at an old address has not."""
    return settings, *[
        (ref(x.untyped_storage()), x.data_ptr(), x.dtype, x.shape, x.stride()) for x in parts
    ]


def _keep(owner: Hashable, layer: Any, needs: list[Any]) -> None:
    """In place of the owner's last layer, and for as long as all that it needs is alive."""
    _owned[owner] = layer, [ref(x, partial(_owned.pop, owner)) for x in needs]


def _build(parts: list[Tensor], settings: str) -> Any:
    tree, remaining = loads(settings), map(_borrowed, parts)
    if (count := dumps(tree).count(ARRAY)) != len(parts):
        raise ValueError(f"cumoe::moe: the settings name {count} tensors, but {len(parts)} came")
    layer = _layers[_key(parts, settings)] = join(tree, lambda _: next(remaining))
    return layer


def _borrowed(x: Tensor) -> Tensor:
    """An alias that shares the version counter of `x`, and its memory without owning it."""
    checks.view("cumoe::moe", "a weight", x)
    storage = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), x.device, storage.nbytes()
    )
    with torch.inference_mode(x.is_inference()):
        alias = x.detach()
        alias.data = alias.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())
    return alias


def _find(parts: list[Tensor], settings: str) -> Any:
    """The layer of these tensors, which is put together if this is its first call."""
    if (layer := _layers.get(_key(parts, settings))) is None:
        layer, storages = _build(parts, settings), [x.untyped_storage() for x in parts]
        # The owner has no address in it, so that the layer of a storage that moved is replaced.
        owner = settings, *map(id, storages), *(x.storage_offset() for x in parts)
        _keep(owner, layer, storages)
    return layer


@torch.library.custom_op("cumoe::moe", mutates_args=())
def moe(inputs: list[Tensor], parts: list[Tensor], skeleton: str) -> Tensor:
    """`skeleton` is the layer's settings. Exported programs store these arguments by name."""
    # A result made within a `Scope` is a view, and autograd lets no one change an operator's view.
    return _find(parts, skeleton)(*inputs).detach()


@moe.register_fake
def _result_like(inputs: list[Tensor], parts: list[Tensor], skeleton: str) -> Tensor:
    _check_devices(inputs + parts)
    return inputs[0].new_empty(inputs[0].shape)


@torch.library.custom_op("cumoe::logits", mutates_args=())
def logits(inputs: list[Tensor], parts: list[Tensor], skeleton: str) -> Tensor:
    """The router's logits, for the same `MoE` that `moe` would run."""
    return _find(parts, skeleton).logits(*inputs).detach()


@logits.register_fake
def _logits_like(inputs: list[Tensor], parts: list[Tensor], skeleton: str) -> Tensor:
    _check_devices(inputs + parts)
    (x,), router_weight = inputs, parts[0]
    return x.new_empty((*x.shape[:-1], router_weight.shape[0]), dtype=torch.float32)


@torch.library.custom_op("cumoe::linear", mutates_args=())
def linear(inputs: list[Tensor], parts: list[Tensor], skeleton: str) -> Tensor:
    """As `moe`, for a `Projection`."""
    return _find(parts, skeleton)(*inputs).detach()


@linear.register_fake
def _product_like(inputs: list[Tensor], parts: list[Tensor], skeleton: str) -> Tensor:
    """The weight or its codes come first. Only tiled codes lack a row for each feature."""
    _check_devices(inputs + parts)
    (x,), weight = inputs, loads(skeleton)["weight"]
    is_tiled = weight != ARRAY and "sides" in weight
    return x.new_empty((*x.shape[:-1], weight["sides"][0] if is_tiled else parts[0].shape[-2]))


@torch.library.custom_op("cumoe::linear_to_float32", mutates_args=())
def linear_to_float32(inputs: list[Tensor], parts: list[Tensor], skeleton: str) -> Tensor:
    """As `linear`, with the sums left unrounded."""
    (x,), projection = inputs, _find(parts, skeleton)
    out = x.new_empty((*x.shape[:-1], projection.weight.shape[-2]), dtype=torch.float32)
    projection(x, out=out)
    return out


@linear_to_float32.register_fake
def _sums_like(inputs: list[Tensor], parts: list[Tensor], skeleton: str) -> Tensor:
    return _product_like(inputs, parts, skeleton).float()


def _check_devices(tensors: list[Tensor]) -> None:
    """torch also calls a fake if any tensor is on the meta device, and would return its garbage."""
    if len(devices := {str(x.device) for x in tensors}) > 1:
        raise ValueError(f"cumoe::moe: tensors are on {sorted(devices)}; move them to one device")


@torch.library.custom_op("cumoe::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor) -> Tensor:
    """An operator, since the compiler traces the backward pass whether or not it will be run."""
    raise TypeError("cumoe is for inference and has no gradient; call it under torch.no_grad()")


def _note_shapes(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.shapes = [[x.shape if x.requires_grad else None for x in group] for group in inputs[:2]]


def _backward(ctx: Any, gradient: Tensor) -> Any:
    never = _no_gradient(gradient)
    return *([shape and never.expand(shape) for shape in group] for group in ctx.shapes), None


_no_gradient.register_fake(lambda gradient: gradient.new_empty(()))
for _operator in (moe, logits, linear, linear_to_float32):
    _operator.register_autograd(_backward, setup_context=_note_shapes)
