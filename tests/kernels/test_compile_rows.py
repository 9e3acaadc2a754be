"""The small kernels that move rows compile without spills, and read nothing before their wait."""

import re

import pytest

pytest.importorskip("cupy")

from offline import compile_offline
from sampling import off_hopper

from cumoe.base.dtypes import BF16, E8M0, FP16, FP32, INT32, INT64
from cumoe.gpu.dispatch import LANE_WORDS
from cumoe.gpu.ids import id_constants
from cumoe.runtime.compile import cuda_kernel

KERNELS = [
    cuda_kernel("permute/dispatch.cu", lane_words=LANE_WORDS),
    cuda_kernel("permute/destinations.cu"),
    cuda_kernel("rowwise/narrow_rows.cu", source=BF16),
    cuda_kernel("rowwise/mask_rows.cu", **id_constants(INT64, None), aligned=True),
    *(
        cuda_kernel(
            "rowwise/rms_norm.cu",
            **id_constants(INT64, INT32 if first else None),
            **dict(zip(("x", "out", "weight"), types, strict=True)),
            has_weight=True,
            weight_first=first,
        )
        for types, first in (((BF16, BF16, FP32), True), ((FP32, FP16, BF16), False))
    ),
    *(
        cuda_kernel("rowwise/copy.cu", source=source, target=target)
        for source, target in ((FP16, BF16), (E8M0, FP32), (INT64, INT32))
    ),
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
