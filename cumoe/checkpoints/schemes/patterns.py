"""The names and regular expressions by which configs pick modules, under limits on size and time.

Expressions are run by `regex`, since `re` cannot be stopped once it starts to backtrack.
"""

import math
import time
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import regex  # type: ignore[import-untyped]

MAX_LENGTH = 1 << 16
MAX_TOTAL = 1 << 22
MAX_SECONDS = 5.0  # Of the thread's own time, which a busy machine does not stretch.
SECONDS_A_MODULE = 0.002  # Each module wins back this much, since a model may have 100,000.

MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Names:
    """A config's list of modules. An entry covers all the modules inside the one that it names.

    It is a name or any run of its parts, a glob, or a regular expression after "re:".
    """

    def __init__(self, texts: Iterable[str], where: str) -> None:
        self._plain = set(texts)
        rules = {text[3:]: text for text in self._plain if text.startswith("re:")}
        self._patterns = Patterns(rules, where)
        self._globs = [text for text in self._plain - {*rules.values()} if "*" in text]

    def __contains__(self, module: str) -> bool:
        path = module.split(".")
        parents = [".".join(path[:stop]) for stop in range(1, len(path) + 1)]
        runs = (".".join(path[i:j]) for j in range(1, len(path) + 1) for i in range(j))
        return (
            not self._plain.isdisjoint(runs)
            or any(fnmatchcase(parent, glob) for glob in self._globs for parent in parents)
            or self._patterns.first(module) is not None
        )


class Patterns:
    """Regular expressions, each with the name of what it picks, to be tried in order."""

    def __init__(self, names: Mapping[str, str], where: str) -> None:
        self._names, self._where, self._seconds = names, where, MAX_SECONDS
        self._compiled, self._room = cache(self._compile), MAX_TOTAL

    def first(self, module: str) -> str | None:
        """The name of the first pattern that matches the start of `module`."""
        self._seconds = min(self._seconds + SECONDS_A_MODULE, MAX_SECONDS)
        deadline = time.thread_time() + self._seconds
        for text, name in self._names.items():
            try:
                match = self._compiled(text).match(module, timeout=self._seconds)
                self._seconds = deadline - time.thread_time()
            except (TimeoutError, MemoryError):
                self._seconds = 0
            except (regex.error, RecursionError) as error:
                raise ValueError(
                    f"{self._where}: {text!r} is not a regular expression: {error}"
                ) from error
            if self._seconds <= 0:
                raise ValueError(f"{self._where}: matching takes over {MAX_SECONDS} s, at {text!r}")
            if match:
                return name
        return None

    def _compile(self, text: str) -> Any:
        """Compiling writes out a repeat's least count, and once more, and repeats may be nested."""
        counts = regex.findall(r"\{0*(\d{1,9})", text[:MAX_LENGTH]) + [1] * text.count(")+")
        size = len(text) * math.prod(int(count) + 1 for count in counts[:MAX_LENGTH])
        self._room -= size
        if size > MAX_LENGTH:
            raise ValueError(f"{self._where}: {text!r} expands to over {MAX_LENGTH} characters")
        if self._room < 0:
            raise ValueError(f"{self._where}: its patterns expand to over {MAX_TOTAL} characters")
        if regex.search(r"\(\?\w*x", text):  # spaces and comments could hide a repeat
            raise ValueError(f"{self._where}: {text!r} is verbose; write it without the flag x")
        return regex.compile(text, cache_pattern=False)
