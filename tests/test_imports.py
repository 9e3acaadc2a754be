"""Imports run one way, and `import cumoe` is light."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest
from support import ROOT

# A part of the package may import itself and those of later rows.
LAYERS = [
    ["__main__"],
    ["cli", "plot"],
    ["__init__"],
    ["parallel"],
    ["checkpoints", "reloading", "warming"],
    ["layer"],
    ["layouts", "router", "tracing"],
    ["verbs"],
    ["gpu", "reference"],
    ["runtime"],
    ["tiles"],
    ["experts"],
    ["activations", "groups", "qarray", "shares"],
    ["scaling"],
    ["checks", "packing", "tiling", "values"],
    ["formats", "interop"],
    ["display"],
]
# The modules of `interop` that are above all of those, and the frameworks that they may import.
ADAPTERS = {
    **dict.fromkeys(("torch", "torch_op"), ("torch",)),
    **dict.fromkeys(("jax", "pytrees", "xla"), ("jax",)),
    "transformers": ("torch", "transformers"),
}
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
HEAVY = {"cupy", "cuda", "numba", "torch", "jax", "huggingface_hub", "tqdm", "mpi4py"}

MODULES = sorted(
    {path.relative_to(ROOT) for path in ROOT.glob("cumoe/**/*.py")}
    # The packages within `interop` are above the verbs, and tests/dropin has their order.
    | {"cumoe" / path.relative_to(ROOT) for path in ROOT.glob("interop/*.py")}
)


def imported_names(module: Path):
    """Everything that a module imports, at its top or in a function, by dotted name."""
    for node in ast.walk(ast.parse((ROOT / module).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), ".".join(module.parts[:-1]))
            yield from (f"{base}.{alias.name}" for alias in node.names)


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_run_one_way(module):
    own = module.parts[1].removesuffix(".py")
    frameworks = ADAPTERS.get(module.stem, ()) if own == "interop" else ()
    for name in imported_names(module):
        package, part, inner, *_ = [*name.split("."), "", ""]
        assert package in frameworks or package not in ("torch", "jax", "transformers"), name
        assert frameworks or part != "interop" or inner not in ADAPTERS, name
        if package == "cumoe" and part != own and not frameworks:
            assert DEPTH.get(part, DEPTH["__init__"]) > DEPTH[own], f"{own} imports {name}"


def test_numpy_work_imports_nothing_heavy():
    loaded = python(
        "import sys; at_start = set(sys.modules)\n"  # cuda-bindings 12 imports `cuda` on start-up.
        "import numpy, cumoe\n"
        "experts = cumoe.Experts(*numpy.ones((3, 2, 2, 2)))\n"
        "cumoe.MoE(cumoe.Router(numpy.eye(2), 1), experts)(numpy.ones(2))\n"
        "print(*set(sys.modules) - at_start)"
    )
    assert "cumoe.reference" in loaded.split()
    assert not HEAVY & set(loaded.split())


def test_import_takes_under_half_a_second():
    """Counted in the thread's own time, which a busy machine does not stretch."""
    code = "from time import thread_time as now; t = now(); import cumoe; print(now() - t)"
    assert min(float(python(code)) for _ in range(3)) < 0.5
