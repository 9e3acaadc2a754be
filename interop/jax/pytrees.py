"""cumoe's values as JAX pytrees: their arrays are the leaves, and all else is static."""

from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax

from ...base.resident import Resident
from ...base.values import Value, unchecked
from ...qarray import Packed
from ..core import dlpack
from ..core.dlpack import Array
from ..core.spans import span

V = TypeVar("V")

_CHILDREN = "_pytree_children"


@dataclass(frozen=True, eq=False)
class Strided:
    """An array with gaps or a turned layout, which JAX cannot hold, as the memory that it spans."""

    memory: Array
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, x: Array) -> "Strided":
        """From a NumPy or CuPy array with no negative stride."""
        memory = _as_strided(x, (len(span(x)) // x.itemsize,), (x.itemsize,))
        return cls(memory, x.shape, x.strides)

    def array(self) -> Array:
        """The array again, once `memory` is in NumPy or CuPy."""
        x = _as_strided(self.memory, self.shape, self.strides)
        if span(x) != span(self.memory):
            raise ValueError(
                "a leaf of a packed QArray was sliced or cast; do that first, and then pack it"
            )
        return x


def checked(x: Any) -> Any:
    """A pytree of NumPy or CuPy arrays, with each value in it built by its constructor."""
    if isinstance(x, Strided):
        return x.array()
    if isinstance(x, Value):
        return type(x)(**checked(x._fields))
    if isinstance(x, dict):
        return {name: checked(part) for name, part in x.items()}
    return tuple(map(checked, x)) if isinstance(x, tuple) else x


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array) or dlpack.is_array(x)


def _as_strided(x: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    bits = dlpack.bits(x)  # NumPy cannot restride the narrow floats
    return dlpack.namespace(x).lib.stride_tricks.as_strided(bits, shape, strides).view(x.dtype)


def _flatten(value: Value) -> tuple[list[tuple[Any, Any]], Any]:
    parts = dict(value._fields)
    names = vars(value).get(_CHILDREN) or tuple(
        name for name, part in parts.items() if is_array(part) or isinstance(part, Value | Strided)
    )
    children = [(jax.tree_util.GetAttrKey(name), parts.pop(name)) for name in names]
    return children, (names, tuple(parts.items()))


def _unflatten(kind: type[V], static: Any, children: Any) -> V:
    """JAX may put anything in place of an array, so the value remembers which fields those were."""
    names, constants = static
    parts = dict(constants) | dict(zip(names, children, strict=True))
    return unchecked(kind, parts | {_CHILDREN: names})


jax.tree_util.register_dataclass(Strided, data_fields=["memory"], meta_fields=["shape", "strides"])
for _kind in (*Value.__subclasses__(), *Resident.__subclasses__(), Packed):
    jax.tree_util.register_pytree_with_keys(_kind, _flatten, partial(_unflatten, _kind))
