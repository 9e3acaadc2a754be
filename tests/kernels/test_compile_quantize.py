"""The kernels of `quantize`, `dequantize` and `activate` compile with no GPU."""

import pytest

pytest.importorskip("cupy")

from offline import compile_offline

from cumoe.formats import BF16, FP16, FP32
from cumoe.gpu.passes import Step, fill_scales_kernel, pass_kernel
from cumoe.gpu.quantization import dequantize_kernel

KERNELS = [
    pass_kernel(BF16, "identity", False, Step.QUANTIZE_GROUPS, 128, True),
    pass_kernel(BF16, "identity", False, Step.MEASURE, 128, True),
    pass_kernel(FP16, "identity", False, Step.ENCODE, 8, True),
    pass_kernel(FP32, "relu2", False, Step.MEASURE, 1, False),
    pass_kernel(FP32, "swiglu_step", True, Step.ENCODE, 1, False),
    pass_kernel(BF16, "swiglu", True, Step.QUANTIZE_GROUPS, 128, True),
    pass_kernel(FP16, "geglu", True, Step.STORE, 128, False),
    fill_scales_kernel(BF16),
    dequantize_kernel(FP32, BF16, 128, True),
    dequantize_kernel(FP16, FP32, 1, False),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_compiles_without_spills(kernel):
    assert " 0 bytes stack frame, 0 bytes spill stores" in compile_offline(kernel).log
