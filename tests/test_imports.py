"""Imports run one way, and `import cumoe` is light."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest
from support import ROOT

# A folder may import itself and those of earlier rows. The loose modules are cumoe's public values,
# and have the row "", but for those that call the verbs.
ORDER = [
    ["interop/core"],
    ["base"],
    ["packing"],
    ["runtime"],
    [""],
    ["reference"],
    ["gpu"],
    ["verbs"],
    ["router", "projection"],
    ["layer"],
    ["serving", "calibration", "plot"],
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


def folder_of(name):
    """That of a dotted name within cumoe, or its own name or "" for a loose module."""
    parts = name.split(".")[1:]
    return next(("/".join(parts[:n]) for n in (2, 1) if "/".join(parts[:n]) in ROW), "")


def row_of_import(name):
    """`from cumoe import MoE` needs the whole of `cumoe/__init__.py`, which ends with `load`."""
    first = name.partition(".")[2].partition(".")[0]
    is_module = first and (first in ROW or (ROOT / f"cumoe/{first}.py").exists())
    return ROW[folder_of(name) if is_module else "checkpoints"]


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
    own = folder_of(".".join(module.with_suffix("").parts))
    is_entry = len(module.parts) == 2 and module.stem.startswith("__")
    adapter = module.parts[2] if own == "interop" else None
    for name in imported_names(module):
        package = name.partition(".")[0]
        assert package not in FRAMEWORKS or package in FRAMEWORKS.get(adapter, ()), name
        if package == "cumoe" and not is_entry:
            assert row_of_import(name) <= ROW[own], name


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
