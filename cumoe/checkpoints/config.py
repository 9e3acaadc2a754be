"""Checked access to config.json: a key has a usable value, or the error names it."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

LARGEST = 1 << 24  # Beyond any model's sizes and counts.


@dataclass(frozen=True)
class Config:
    """A JSON object, and what messages call it. A null counts as absent."""

    values: dict[str, Any]
    where: str

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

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
        return int(self._get(key, default, rule, lambda value: is_integer(value, least, most)))

    def one_of(self, key: str, known: Collection[int], default: int | None = None) -> int:
        rule = f"one that cumoe knows: {', '.join(map(str, known))}"
        return int(self._get(key, default, rule, lambda n: type(n) is int and n in known))

    def integers(self, key: str, default: list[int] | None = None) -> list[int]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and all(is_integer(item, 0) for item in value)

        return list(self._get(key, default, "a list of integers", valid))

    def block(self, key: str) -> tuple[int, int]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and [is_integer(n, 1) for n in value] == [True, True]

        rows, columns = self._get(key, None, "[rows, columns]", valid)
        return rows, columns

    def number(self, key: str, default: float | None = None) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 < value <= LARGEST

        return float(self._get(key, default, "a positive number", valid))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._get(key, default, "true or false", lambda value: type(value) is bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, "a string", lambda value: isinstance(value, str)))

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        return list(self._get(key, default, "a list of strings", is_list_of(str)))

    def choice(self, key: str, known: Collection[str], default: str | None = None) -> str:
        rule = f"one that cumoe knows: {', '.join(known)}"
        return str(self._get(key, default, rule, lambda value: str(value) in known))

    def section(self, key: str, default: dict[str, Any] | None = None) -> "Config":
        values = self._get(key, default, "an object", lambda value: isinstance(value, dict))
        return Config(values, f"{self.where}: {key}")

    def sections(self, key: str) -> list["Config"]:
        items = self._get(key, [], "a list of objects", is_list_of(dict))
        return [Config(values, f"{self.where}: {key}[{i}]") for i, values in enumerate(items)]

    def pattern(self, text: str) -> re.Pattern[str]:
        """A regular expression that was found in this object."""
        try:
            return re.compile(text)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(
                f"{self.where}: {json.dumps(text)} is not a regular expression: {error}"
            ) from error

    def _get(self, key: str, default: Any, rule: str, valid: Callable[[Any], bool]) -> Any:
        if key not in self:
            if default is None:
                raise ValueError(f"{self.where}: {key} is missing; it must be {rule}")
            return default
        value = self.values[key]
        if not valid(value):
            raise ValueError(f"{self.where}: {key} is {json.dumps(value)}, but must be {rule}")
        return value


def is_list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(isinstance(item, kind) for item in value)


def is_integer(value: Any, least: int, most: int = LARGEST) -> bool:
    return type(value) is int and least <= value <= most
