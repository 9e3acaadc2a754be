"""`dispatch.cu` compiles with no GPU, without spills, and reads nothing before its wait."""

import re

import pytest

pytest.importorskip("cupy")

from offline import compile_offline

from cumoe.gpu.dispatching import dispatch_kernel
from cumoe.runtime.device import ARCHITECTURES


def test_dispatch_compiles(tmp_path):
    compiled = compile_offline(dispatch_kernel())
    assert set(re.findall(r"(\d+) bytes (?:stack|spill)", compiled.log)) == {"0"}
    sass = compiled.sass(tmp_path)
    assert sass.index("ACQBULK") < sass.index("LDG")
    assert ".CONSTANT" not in sass


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_dispatch_compiles_for_every_architecture(architecture):
    compiled = compile_offline(dispatch_kernel(), architecture=architecture)
    assert compiled.cubin.startswith(b"\x7fELF")
