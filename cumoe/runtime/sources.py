"""The CUDA sources, and the structs in them that the host fills: parameters and settings."""

import ctypes
import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..base import dtypes
from ..base.dtypes import DType
from ..interop.core import dlpack
from ..interop.core.placeholder import Placeholder
from .unique import unique

FOLDER = Path(dlpack.__file__).parents[2] / "kernels_cu"
"""Beside `interop` in a wheel and in a checkout, whether or not that has its links."""

Setting = DType | int | str
"""The value of a field of a config struct. A string names a member of the field's enum."""

Settings = tuple[tuple[str, Setting], ...]
"""The fields of a second such struct, by name."""

_ELEMENTS = {value: name for name, value in vars(dtypes).items() if isinstance(value, np.dtype)}
"""kernels_cu/common/types.cuh has the same names."""

_SCALARS = {"int": ctypes.c_int32, "i64": ctypes.c_int64, "float": ctypes.c_float}


@cache
def _text() -> str:
    return "".join(path.read_text("utf-8") for path in sorted(FOLDER.rglob("*.cu*")))


@cache
def digest(file: str) -> str:
    """Changes with a file or any that it includes, which CuPy's cache does not look into."""
    text = (FOLDER / file).read_text("utf-8")
    included = re.findall(r'^#include "(.+)"', text, re.MULTILINE)
    return hashlib.sha256("".join((text, *map(digest, included))).encode()).hexdigest()


@cache
def _declaration(name: str) -> list[tuple[str, str, str]]:
    """The type, name and array length of each member with no initializer, after any base."""
    pattern = rf"^struct {name}(?: : (.*))? {{$((?s:.*?))^}};"
    ((base, body),) = re.findall(pattern, _text(), re.MULTILINE)
    body = re.sub(r"//.*|\bconst ", "", body)
    return [(base, "", "")] * bool(base) + [
        (kind, *member)
        for kind, members in re.findall(r"^  (\S+) ([][\w, ]+);", body, re.MULTILINE)
        for member in re.findall(r"(\w+)(?:\[(\d+)\])?", members)
    ]


class _Struct(ctypes.Structure):
    __slots__ = ()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value.address if isinstance(value, Placeholder) else value)


@unique
def struct(name: str) -> Any:
    """A struct of the sources as a ctypes type, so that its layout is written only once.

    Its members are pointers, `int`, `i64`, `float`, other such structs, or arrays of these.
    A pointer takes a placeholder, an address or None.
    """
    fields = []
    for base, member, length in _declaration(name):
        kind: Any = ctypes.c_void_p if base.endswith("*") else _SCALARS.get(base) or struct(base)
        fields.append((member, kind * int(length) if length else kind))
    return type(name, (_Struct,), {"_fields_": fields, "__slots__": ()})


def program_text(file: str, constants: dict[str, Setting | Settings]) -> str:
    """What is compiled: a kernel's file, after the SETTINGS that fill its config struct, if any.

    `constants` has a value for each field of that struct. Beside them it may have `Settings` for
    a second struct of the same type, which become GUEST_SETTINGS if their name is `guest`.
    """
    config = re.search(r"constexpr (\w+) \w+ = SETTINGS;", (FOLDER / file).read_text("utf-8"))
    macros = {
        f"{k.upper()}_SETTINGS": dict(v) for k, v in constants.items() if isinstance(v, tuple)
    }
    macros["SETTINGS"] = {k: v for k, v in constants.items() if not isinstance(v, tuple)}
    text = _include("prelude.cuh")
    for macro, unused in macros.items():
        text += f"#define {macro} {_initializer(config[1], '', unused) if config else ''}\n"
        if unused:
            raise TypeError(f"{file} has no setting called {' or '.join(unused)}")
    return text + _include(file)


def _initializer(kind: str, name: str, constants: dict[str, Setting]) -> str:
    """Of a field, or of all those in a config struct. It takes their values out of `constants`."""
    if not kind.endswith("Config"):
        value = constants.pop(name)
        return f"{kind}::{value}" if isinstance(value, str) else f"{kind}({literal(value)})"
    fields = (_initializer(kind, name, constants) for kind, name, _ in _declaration(kind))
    return f"{{{', '.join(fields)}}}"


def _include(file: str) -> str:
    return f'#include "{file}"  // {digest(file)}\n'


def literal(value: Setting | Settings) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(f'{name}: {literal(each)}' for name, each in value)})"
    return str(value).lower() if isinstance(value, int | str) else _ELEMENTS[value]
