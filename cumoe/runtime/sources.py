"""The CUDA sources, and their parameter structs as ctypes."""

import ctypes
import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Any

from ..base import dtypes
from ..base.dtypes import DType

FOLDER = Path(__file__).parent.parent / "kernels_cu"

_TYPES = {
    dtypes.BF16: "bf16",
    dtypes.FP16: "f16",
    dtypes.FP32: "float",
    dtypes.E4M3: "e4m3",
    dtypes.E5M2: "e5m2",
    dtypes.E8M0: "e8m0",
    dtypes.E2M1: "e2m1",
    dtypes.UINT4: "u4",
    dtypes.UINT8: "u8",
    dtypes.INT8: "i8",
    dtypes.INT32: "int",
    dtypes.INT64: "i64",
}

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


def program_text(file: str, constants: dict[str, DType | int]) -> str:
    """What is compiled: a kernel's file, with the types and constants that it expects."""
    lines = [_include("common/types.cuh")]
    for name, value in constants.items():
        keyword = "constexpr auto" if isinstance(value, int) else "using"
        lines.append(f"{keyword} {name} = {literal(value)};")
    return "\n".join((*lines, _include(file), ""))


def _include(file: str) -> str:
    return f'#include "{file}"  // {digest(file)}'


def literal(value: DType | int) -> str:
    return str(value).lower() if isinstance(value, int) else _TYPES[value]
