"""A wheel has every file of the package, whether or not the checkout has its two links."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT

LINKED = "interop", "kernels_cu"
BUILD = "from setuptools import build_meta; build_meta.build_wheel('dist')"


@pytest.mark.parametrize("has_links", [True, False], ids=["clone", "zip"])
def test_a_wheel_is_whole_and_imports(has_links, tmp_path):
    tree, site, expected = tmp_path / "tree", tmp_path / "site", set()
    for folder in "cumoe", *LINKED:
        shutil.copytree(ROOT / folder, tree / folder, ignore=left_out)
        new = tree / folder / "new/newer"  # No list of subpackages can know this one.
        new.mkdir(parents=True)
        (new / ("kernel.cuh" if folder == "kernels_cu" else "__init__.py")).touch()
        place = "" if folder == "cumoe" else "cumoe/"
        files = (path for path in (tree / folder).rglob("*") if path.is_file())
        expected |= {f"{place}{path.relative_to(tree)}" for path in files}
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, tree)
    for name in LINKED:
        link = tree / "cumoe" / name
        (link.symlink_to if has_links else link.write_text)(f"../{name}")

    subprocess.run([sys.executable, "-c", BUILD], cwd=tree, check=True)
    with zipfile.ZipFile(*tree.glob("dist/*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)
    script = "import cumoe.interop.core as core; print(core.__file__)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=site).startswith(bytes(site))


def left_out(folder, names):
    return ["__pycache__", *(LINKED if folder == str(ROOT / "cumoe") else ())]
