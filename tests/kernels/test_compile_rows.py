"""The small kernels that move rows compile without spills, and read nothing before their wait."""

import re

import pytest

pytest.importorskip("cupy")

from offline import compile_offline
from sampling import off_hopper

from cumoe.base.dtypes import BF16, E8M0, FP16, FP32, INT32, INT64
from cumoe.gpu.dispatch import dispatch_kernel
from cumoe.gpu.ranks import destinations_kernel
from cumoe.gpu.rowwise.copy import copy_kernel
from cumoe.gpu.rowwise.mask import mask_kernel
from cumoe.gpu.rowwise.narrow import narrow_kernel

KERNELS = [
    dispatch_kernel(),
    destinations_kernel(),
    narrow_kernel(BF16),
    mask_kernel(INT64, None, aligned=True),
    *(copy_kernel(*types) for types in ((FP16, BF16), (E8M0, FP32), (INT64, INT32))),
]
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=str)


@every_kernel
def test_compiles(kernel, tmp_path):
    compiled = compile_offline(kernel)
    assert set(re.findall(r"(\d+) bytes (?:stack|spill)", compiled.log)) == {"0"}
    sass = compiled.sass(tmp_path)
    assert sass.index("ACQBULK") < sass.index("LDG")
    assert ".CONSTANT" not in sass


@every_kernel
@off_hopper
def test_compiles_off_hopper(kernel, architecture):
    assert compile_offline(kernel, architecture=architecture).cubin.startswith(b"\x7fELF")
