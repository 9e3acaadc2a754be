"""The CUDA sources, and their parameter structs as ctypes."""

import ctypes
import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent.parent / "kernels_cu"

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
def struct(name: str) -> Any:
    """The ctypes twin of a struct in the sources, so that its layout is written only once.

    Its members are pointers, `int`, `i64`, `float`, other such structs, or arrays of these.
    """
    (body,) = re.findall(rf"^struct {name} {{(.*?)^}};", _text(), re.DOTALL | re.MULTILINE)
    fields = []
    for base, pointer, members in re.findall(r"(\w+)(\*?) ([][\w, ]+);", _uncommented(body)):
        kind: Any = ctypes.c_void_p if pointer else _SCALARS.get(base) or struct(base)
        for member, length in re.findall(r"(\w+)(?:\[(\d+)\])?", members):
            fields.append((member, kind * int(length) if length else kind))
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def _uncommented(body: str) -> str:
    return re.sub(r"//.*|\bconst ", "", body)
