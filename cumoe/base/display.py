"""What a user is shown: a value as a line or a notebook's table, and a package's names."""

from html import escape
from typing import Any

Facts = dict[str, object]


class Summarized:
    """Shows its `_facts`. They come from shapes and types, so showing never waits for a GPU."""

    def _facts(self) -> Facts:
        raise NotImplementedError

    def __repr__(self) -> str:
        facts = ", ".join(f"{name}={fact}" for name, fact in self._facts().items())
        return f"{type(self).__name__}({facts})"

    def _repr_html_(self) -> str:
        facts = self._facts()
        names = "".join(f"<th>{escape(name)}</th>" for name in facts)
        cells = "".join(f"<td>{escape(str(fact))}</td>" for fact in facts.values())
        return (
            f"<table><thead><tr><th></th>{names}</tr></thead>"
            f"<tbody><tr><th>{escape(type(self).__name__)}</th>{cells}</tr></tbody></table>"
        )


def in_bytes(count: int) -> str:
    """Such as "26.7 MB", in powers of 1,000."""
    rounded = float(f"{count:.3g}")
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if rounded >= size:
            return f"{rounded / size:g} {unit}"
    return f"{count} B"


def publish(package: dict[str, Any]) -> None:
    """List in `__all__` the functions and classes that a package has imported, for `help`.

    Each is named once, in the `__all__` of its own module, which is where type checkers find it.
    """
    del package["publish"]
    package["__all__"] = sorted(name for name, value in package.items() if callable(value))
