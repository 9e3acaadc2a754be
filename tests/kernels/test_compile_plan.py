"""The plan kernel compiles with no GPU, and its work is divided within the hardware's limits."""

import pytest

pytest.importorskip("cupy")

from offline import compile_offline
from sampling import off_hopper

from cumoe.base.dtypes import BF16, FP16, INT32, INT64
from cumoe.gpu.ids import id_constants
from cumoe.gpu.plan import MAX_COUNTERS, divide, plan_kernel
from cumoe.runtime.architecture import Gpu
from cumoe.runtime.compile import cuda_kernel

KERNELS = [
    cuda_kernel("permute/plan_few.cu", **id_constants(INT32, None)),
    cuda_kernel("permute/plan_few.cu", **id_constants(INT64, INT32)),
    plan_kernel(INT32, None),
    plan_kernel(INT64, INT64),
    plan_kernel(INT64, None, layer=True),
    plan_kernel(INT32, None, layer=True, quantized=BF16),
    plan_kernel(INT32, INT32, layer=True, quantized=FP16, aligned=False),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_compiles_without_spills(kernel):
    assert " 0 bytes stack frame, 0 bytes spill stores" in compile_offline(kernel).log


@off_hopper
def test_compiles_off_hopper(architecture):
    for kernel in KERNELS[0], KERNELS[-1]:
        assert compile_offline(kernel, architecture=architecture).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("experts", [1, 32, 1025, 4096])
@pytest.mark.parametrize("slots", [0, 1, 8, 1025, 113_000, 2**31 - 2**20])
@pytest.mark.parametrize("architecture", [86, 90])
def test_the_ranges_cover_every_slot(slots, experts, architecture):
    gpu = Gpu.of(architecture)
    threads, split = divide(slots, slots, experts, 1024, gpu)
    assert 4 * (experts + 1) * split.pitch < gpu.shared_bytes
    assert slots <= split.sorters * split.rankers * split.ranker_slots < 2**31
    assert 1 <= split.rankers <= threads // 32 <= 32
    assert split.ranker_slots % 32 == threads % 32 == 0
    assert split.rankers + 2 <= split.pitch <= MAX_COUNTERS // (experts + 1)
