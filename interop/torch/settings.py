"""A layer without its arrays, as JSON: what gives a module's buffers their meaning.

    {"version": 2, "layer": {"class": "MoE", "router": {"class": "Router", "weight": "<array>", ...

Each dataclass is an object with its class and the fields that differ from their defaults. The text
is stored in state dicts, pickles and exported programs, so a change to it needs a migration.
Version 1, of cumoe 0.1, reads `MoE(router=Router(weight, k=2), ...)`.
"""

import ast
import json
import math
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, TypeAlias

import numpy as np

from ... import Activation, Experts, Format, MoE, Projection, QArray, RMSNorm, Router
from ...qarray import Packed
from ..core.dlpack import Array, is_array
from .layers import Fused, Placed

Tree: TypeAlias = Any
"""The "layer" of the JSON, or any part of it."""

ARRAY = "<array>"

SEPARATOR = "__"
"""Joins the fields on the way to an array: torch allows no dot in a buffer's name."""

_VERSION = 2
_VALUES = Activation, Experts, Format, MoE, Packed, Projection, QArray, RMSNorm, Router
_CLASSES = {kind.__name__: kind for kind in (*_VALUES, Fused, Placed)}
_RENAMED = {"_Placed": "Placed", "_Stored": "Fused"}


def field_path(path: str, name: str) -> str:
    return path + SEPARATOR + name if path else name


def split(x: Any, path: str = "") -> tuple[Tree, dict[str, Array]]:
    """The tree of a layer, and its arrays by path, in the order in which `join` asks for them."""
    if is_array(x):
        return ARRAY, {path: x}
    if not is_dataclass(x):
        return x, {}
    tree = {"class": type(x).__name__}
    arrays: dict[str, Array] = {}
    for field in fields(x):
        part, inner = split(getattr(x, field.name), field_path(path, field.name))
        if part != field.default:
            tree[field.name] = part
        arrays |= inner
    return tree, arrays


def join(tree: Tree, array_at: Callable[[str], Array], path: str = "") -> Any:
    """The layer again, built and so checked by its own constructors."""
    if not isinstance(tree, dict):
        return array_at(path) if tree == ARRAY else tuple(tree) if isinstance(tree, list) else tree
    parts = {name: join(part, array_at, field_path(path, name)) for name, part in tree.items()}
    if (kind := parts.pop("class", None)) not in _CLASSES:
        raise ValueError(f"a module's settings name the class {kind!r}, which cumoe does not have")
    return _CLASSES[kind](**parts)


def dumps(tree: Tree) -> str:
    return json.dumps({"version": _VERSION, "layer": tree}, default=np.generic.item)


def loads(text: str) -> Tree:
    """The tree in settings of any version so far."""
    try:
        if not text.startswith("{"):
            # A field with no value is an array. With one, the text has Python's syntax.
            calls = re.sub(r"(?<=[( ])[a-z_]+(?=[,)])", rf"\g<0>='{ARRAY}'", text)
            text = dumps(_from_version_1(ast.parse(calls, mode="eval").body))
        match json.loads(text):
            case {"version": version, "layer": dict(tree)} if version == _VERSION:
                return tree
        raise ValueError(f"it is not of version 1 or {_VERSION}; did a newer cumoe write it?")
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read a module's settings from {text[:60]!r}: {error}") from None


def _from_version_1(node: ast.expr) -> Tree:
    match node:
        case ast.Call(ast.Name(name), [], keywords):
            parts = {keyword.arg: _from_version_1(keyword.value) for keyword in keywords}
            if "tiled" in parts:
                name, parts["sides"] = "Packed", parts.pop("tiled")
            return {"class": _RENAMED.get(name, name), **parts}
        case ast.Call(ast.Attribute(ast.Name("np"), dtype), [number]):
            return np.dtype(dtype).type(ast.literal_eval(number))
        case ast.Attribute(ast.Name("np"), "True_" | "False_" as flag):
            return flag == "True_"
        case ast.Name("inf"):
            return math.inf
    return ast.literal_eval(node)
