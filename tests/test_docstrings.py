"""Every public name has a docstring, with the shapes of any arrays that it takes or gives."""

import inspect
import re
from importlib import import_module

import pytest
from support import ROOT

SHAPE = re.compile(r"(?<![\w\]])\[[^\[\]]+\]")
"""Such as `[T, H]`, but not the index in `rows[e]`."""

HAS_ARRAYS = re.compile(r"\b(Any|Tensor|QArray)\b")
"""In a signature. `Array` is an alias of `Any`."""

TAKE_ANY_SHAPE = {"build", "refresh"}
TAKE_A_COMMUNICATOR = {"Engine", "connect"}
CALLED_BY_TORCH = {"extra_repr", "get_extra_state", "set_extra_state"}
INTERNAL = {"gpu", "reference", "schemes"}

# A module's public names are its `__all__`.
MODULES = sorted(
    ".".join(("cumoe", *path.relative_to(ROOT).with_suffix("").parts))
    .replace("cumoe.cumoe", "cumoe")
    .removesuffix(".__init__")
    for folder in ("cumoe", "interop")
    for path in ROOT.glob(f"{folder}/**/*.py")
    if "\n__all__" in path.read_text("utf-8") and path.parent.name not in INTERNAL
)


def public(module):
    """Its functions and classes, and the methods and properties that cumoe gives those classes."""
    for name in module.__all__:
        if callable(value := getattr(module, name)):
            yield name, value
        for base in value.__mro__ if inspect.isclass(value) else ():
            for key, member in vars(base).items() if base.__module__.startswith("cumoe") else ():
                member = member.fget if isinstance(member, property) else member
                is_public = key == "__call__" or not (key.startswith("_") or key in CALLED_BY_TORCH)
                if is_public and inspect.isfunction(member):
                    yield f"{name}.{key}", member


@pytest.mark.parametrize("name", MODULES)
def test_public_names_say_what_they_do_and_give_their_shapes(name):
    for package in {"torch", "jax", "transformers"} & set(name.split(".")):
        pytest.importorskip(package)
    module, bare, shapeless = import_module(name), [], []
    for key, value in public(module):
        if not value.__doc__ or value.__doc__.startswith(f"{key}("):  # as a dataclass makes up
            bare.append(key)
        elif HAS_ARRAYS.search(str(inspect.signature(value))) and not SHAPE.search(value.__doc__):
            shapeless.append(key)
    assert module.__doc__
    assert (bare, set(shapeless) - TAKE_ANY_SHAPE - TAKE_A_COMMUNICATOR) == ([], set())
