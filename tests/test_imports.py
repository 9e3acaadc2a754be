"""Imports run one way, and `import cumoe` is light."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
from support import ROOT

# A folder may import itself and those of earlier rows. A loose module is among the VALUES, or among
# the CALLERS if it needs the verbs, directly or through another loose module.
VALUES, CALLERS = "loose values", "loose callers"
ORDER = [
    ["interop/core"],
    ["base"],
    ["packing"],
    ["runtime"],
    [VALUES],
    ["reference"],
    ["gpu"],
    ["verbs"],
    [CALLERS],
    ["layouts"],
    ["checkpoints"],
    ["parallel"],
    ["cli", "interop"],
]
ROW = {folder: row for row, folders in enumerate(ORDER) for folder in folders}
FRAMEWORKS = {
    "torch": {"torch"},
    "jax": {"jax"},
    "transformers": {"torch", "transformers"},
    "vllm": {"torch", "vllm"},
}
HEAVY = {"cupy", "cuda", "numba", "torch", "jax", "huggingface_hub", "tqdm", "mpi4py"}

MODULES = sorted(
    {path.relative_to(ROOT) for path in ROOT.glob("cumoe/**/*.py")}
    | {"cumoe" / path.relative_to(ROOT) for path in ROOT.glob("interop/**/*.py")}
)


def imported_names(module: Path):
    """Everything that a module imports, at its top or in a function, by dotted name."""
    for node in ast.walk(ast.parse((ROOT / module).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), ".".join(module.parts[:-1]))
            yield from (f"{base}.{alias.name}" for alias in node.names)


def top_of(name):
    """The folder or the loose module of cumoe that a dotted name is in, or else its package."""
    package, _, rest = name.partition(".")
    return rest.partition(".")[0] if package == "cumoe" else package


LOOSE = {
    path.stem: set(map(top_of, imported_names(path.relative_to(ROOT))))
    for path in ROOT.glob("cumoe/[!_]*.py")
}


def needs(loose):
    """All that a loose module imports, itself or through other loose modules."""
    found = {loose}
    while more := {name for each in found & LOOSE.keys() for name in LOOSE[each]} - found:
        found |= more
    return found


def folder_of(name):
    """That of a dotted name within cumoe, or None for what `cumoe/__init__.py` itself has."""
    if (top := top_of(name)) in LOOSE:
        return CALLERS if "verbs" in needs(top) else VALUES
    parts = name.split(".")[1:]
    return next(filter(ROW.__contains__, ("/".join(parts[:2]), top)), None)


def row_of_import(name):
    """`from cumoe import MoE` needs the whole of `cumoe/__init__.py`, which ends with `load`."""
    return ROW[folder_of(name) or "checkpoints"]


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_run_one_way(module):
    own = folder_of(".".join(module.with_suffix("").parts))
    is_entry = len(module.parts) == 2 and module.stem.startswith("__")
    assert own or is_entry, "its folder has no row"
    adapter = module.parts[2] if own == "interop" else None
    for name in imported_names(module):
        package = name.partition(".")[0]
        assert package not in FRAMEWORKS or package in FRAMEWORKS.get(adapter, ()), name
        if package == "cumoe" and not is_entry:
            assert row_of_import(name) <= ROW[own], name


def test_the_loose_modules_have_no_cycle_and_import_none_that_needs_an_extra():
    TopologicalSorter(LOOSE).prepare()
    for imported in LOOSE.values():
        assert not any("matplotlib" in needs(other) for other in imported & LOOSE.keys())


@pytest.mark.parametrize("name", ["cumoe.layer.MoE", "cumoe.router", "cumoe.MoE", "cumoe"])
def test_the_verbs_may_not_import_what_calls_them(name):
    assert row_of_import(name) > ROW["verbs"]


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


def test_import_takes_under_half_a_second(tmp_path, monkeypatch):
    """Counted in the thread's own time, and with bytecode, as an installed package has it."""
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    code = "from time import thread_time as now; t = now(); import cumoe; print(now() - t)"
    assert min(float(python(code)) for _ in range(3)) < 0.5
