"""Every Python example in the README and the docs runs, on its own."""

import json
import re

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples():
    """Each example as written, and on the CPU too if that takes only another device and module."""
    for page in PAGES:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        for number, code in enumerate(blocks, 1):
            name = f"{page.name} {number}"
            on_cpu = code.replace('"cuda"', '"cpu"').replace("cupy", "numpy")
            slow = [pytest.mark.exhaustive] if "AutoTokenizer" in code else []  # a whole model
            if on_cpu != code:
                yield pytest.param(code, "cuda", id=f"{name} cuda", marks=[*slow, pytest.mark.gpu])
            if "cupy.cuda" not in code:
                yield pytest.param(on_cpu, "cpu", id=f"{name} cpu", marks=slow)


@pytest.mark.parametrize(("code", "device"), list(examples()))
def test_example_runs_and_its_assertions_hold(code, device, request):
    if "import torch" in code:
        request.getfixturevalue("torch")
    for package in re.findall(r"^import (jax|transformers)$", code, re.M):
        pytest.importorskip(package)
    try:
        exec(code, {})
    except ConnectionError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_saved_as_it_ran_and_says_on_what(path):
    cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if "outputs" in cell]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert re.search(r"CPU, with NumPy|cuda:\d", str(outputs[0]))
    assert [output for output in outputs if output["output_type"] == "error"] == []
