"""`combine.cu` compiles with no GPU, without spills, and reads nothing before its wait."""

import re

import pytest

pytest.importorskip("cupy")

from offline import compile_offline
from sampling import off_hopper

from cumoe.base.dtypes import BF16, FP16, FP32, INT32, INT64
from cumoe.gpu.combine import strip_shape
from cumoe.runtime.compile import cuda_kernel


def combine_kernel(y, out, addend=None, identity=None, aligned=True, size=1, k=8):
    """`identity` has the types of x and of the ids."""
    x, ids = identity or (y, INT32)
    vectors, in_flight = strip_shape(size, k, y.itemsize)
    return cuda_kernel(
        "permute/combine.cu",
        y=y,
        out=out,
        weight=FP32,
        addend=y if addend is None else addend,
        x=x,
        id=ids,
        has_addend=addend is not None,
        has_identity=identity is not None,
        vectors=vectors,
        in_flight=in_flight,
        aligned=aligned,
    )


KERNELS = [
    combine_kernel(BF16, BF16, k=40),
    combine_kernel(FP32, FP16, size=2**24),
    combine_kernel(BF16, BF16, addend=FP32, identity=(BF16, INT32)),
    combine_kernel(FP16, FP32, addend=FP16, identity=(FP16, INT64), aligned=False),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_combine_compiles(kernel, tmp_path):
    compiled = compile_offline(kernel)
    assert set(re.findall(r"(\d+) bytes (?:stack|spill)", compiled.log)) == {"0"}
    sass = compiled.sass(tmp_path)
    assert sass.index("ACQBULK") < sass.index("LDG")
    assert ".CONSTANT" not in sass


@off_hopper
def test_combine_compiles_off_hopper(architecture):
    compiled = compile_offline(KERNELS[2], architecture=architecture)
    assert compiled.cubin.startswith(b"\x7fELF")
