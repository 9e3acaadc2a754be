"""`dispatch.cu` compiles with no GPU, without spills, and reads nothing before its wait."""

import re

import pytest

pytest.importorskip("cupy")

from offline import compile_offline

from cumoe.gpu.dispatching import dispatch_kernel
from cumoe.runtime.device import ARCHITECTURES


@pytest.mark.parametrize("word_bytes", [1, 2, 4, 8, 16])
def test_dispatch_compiles(word_bytes, tmp_path):
    compiled = compile_offline(dispatch_kernel(word_bytes))
    assert set(re.findall(r"(\d+) bytes (?:stack|spill)", compiled.log)) == {"0"}
    sass = compiled.sass(tmp_path)
    assert sass.index("ACQBULK") < sass.index("LDG")
    assert ".CONSTANT" not in sass


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_dispatch_compiles_for_every_architecture(architecture):
    compiled = compile_offline(dispatch_kernel(16), architecture=architecture)
    assert compiled.cubin.startswith(b"\x7fELF")
