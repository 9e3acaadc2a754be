"""Nested dataclasses taken apart into their arrays and the rest, and put together again."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from .core.dlpack import Array, is_array

SEPARATOR = "__"
"""Joins the fields on the way to an array: torch allows no dot in a buffer's name."""


@dataclass(frozen=True)
class Skeleton:
    """A dataclass without its arrays. Equal text means an equal skeleton.

    Attributes:
        parts: The fields that differ from their defaults: `...` for an array, a `Skeleton` for a
            dataclass, and anything else as it is.
    """

    kind: type
    parts: dict[str, Any]

    def __repr__(self) -> str:
        parts = (name if part is ... else f"{name}={part!r}" for name, part in self.parts.items())
        return f"{self.kind.__name__}({', '.join(parts)})"


def split(record: Any, prefix: str = "") -> tuple[Skeleton, dict[str, Array]]:
    """The skeleton of a dataclass, and its arrays by name, in the order that `join` takes them."""
    parts: dict[str, Any] = {}
    arrays: dict[str, Array] = {}
    for field in fields(record):
        part = getattr(record, field.name)
        if is_array(part):
            parts[field.name], arrays[prefix + field.name] = ..., part
        elif is_dataclass(part):
            parts[field.name], inner = split(part, prefix + field.name + SEPARATOR)
            arrays |= inner
        elif part != field.default:
            parts[field.name] = part
    return Skeleton(type(record), parts), arrays


def join(skeleton: Skeleton, arrays: Iterator[Array]) -> Any:
    """The dataclass again, built and so checked by its own constructor."""

    def filled(part: Any) -> Any:
        if isinstance(part, Skeleton):
            return join(part, arrays)
        return next(arrays) if part is ... else part

    return skeleton.kind(**{name: filled(part) for name, part in skeleton.parts.items()})
