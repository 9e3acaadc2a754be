"""Checked access to config.json: a key has a usable value, or the error names it."""

import difflib
import json
import reprlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar, cast

Item = TypeVar("Item")

LARGEST = 1 << 24  # Beyond any model's sizes and counts.
FEW = 6  # Of more names than this, an error gives only those nearest to a wrong one.
MAX_LISTED = 12  # With no name to go by, it lists up to so many.


@dataclass(frozen=True)
class Config:
    """A JSON object, and what messages call it. A null counts as absent."""

    values: dict[str, Any]
    where: str

    def __contains__(self, key: str) -> bool:
        return self.lookup(key)[1] is not None

    def lookup(self, key: str) -> tuple[str, Any]:
        """The key as the file spells it, and its unchecked value or None."""
        return key, self.values.get(key)

    def either(self, key: str, other: str) -> str:
        """Whichever of two spellings of a key is in use."""
        return other if key not in self and other in self else key

    def over(self, defaults: "Config") -> "Config":
        """These keys, and those of `defaults` where they have none."""
        return Config(defaults.values | self.values, self.where)

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = LARGEST
    ) -> int:
        rule = f"an integer from {least} to {most}"
        return self._get(key, default, rule, lambda value: is_integer(value, least, most))

    def integers(self, key: str, default: list[int] | None = None) -> list[int]:
        return self._get(key, default, "a list of integers", is_list_of(int))

    def block(self, key: str) -> tuple[int, int]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and [is_integer(n, 1) for n in value] == [True, True]

        sides: list[int] = self._get(key, None, "[rows, columns]", valid)
        return sides[0], sides[1]

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        """A positive number, or with `zero` also 0."""

        def valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value <= LARGEST and (zero or value > 0)

        return float(self._get(key, default, "0 or more" if zero else "a positive number", valid))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._get(key, default, "true or false", is_a(bool))

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "a string", is_a(str))

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        return self._get(key, default, "a list of strings", is_list_of(str))

    def choice(self, key: str, known: Collection[Item], default: Item | None = None) -> Item:
        exact = [(type(item), item) for item in known]  # 4.0 equals 4, but is no count of bits.
        _, value = self.lookup(key)
        is_known = (type(value), value) in exact
        rule = "" if is_known else f"one that cumoe knows{suggest(value, known)}"
        return self._get(key, default, rule, lambda _: is_known)

    def section(self, key: str, default: dict[str, Any] | None = None) -> "Config":
        values = self._get(key, default, "an object", is_a(dict))
        return Config(values, f"{self.where}: {key}")

    def sections(self, key: str) -> list["Config"]:
        items: list[dict[str, Any]] = self._get(key, [], "a list of objects", is_list_of(dict))
        return [Config(values, f"{self.where}: {key}[{i}]") for i, values in enumerate(items)]

    def _get(self, key: str, default: Item | None, rule: str, valid: Callable[[Any], bool]) -> Item:
        key, value = self.lookup(key)
        if value is None:
            if default is None:
                raise ValueError(f"{self.where}: {key} is missing; it must be {rule}")
            return default
        if not valid(value):
            shown = reprlib.repr(value) if isinstance(value, list | dict) else json.dumps(value)
            raise ValueError(f"{self.where}: {key} is {shown}, but must be {rule}")
        return cast(Item, value)


def suggest(value: object, known: Collection[object]) -> str:
    """All that is `known` if that is little, and otherwise the names nearest to `value`."""
    names = [item if isinstance(item, str) else json.dumps(item) for item in known]
    if isinstance(value, str) and len(names) > FEW:
        spelled = {name.lower(): name for name in names}
        nearest = difflib.get_close_matches(value[:100].lower(), spelled, n=3, cutoff=0)
        return f"; of those {len(names)}, the nearest are {', '.join(spelled[n] for n in nearest)}"
    return f": {', '.join(names)}" if len(names) <= MAX_LISTED else ""


def is_a(kind: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is kind


def is_list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_a(kind), value))


def is_integer(value: Any, least: int, most: int = LARGEST) -> bool:
    return type(value) is int and least <= value <= most
