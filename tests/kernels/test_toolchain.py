"""Old, missing and ignorant compilers, and a kernel cache that cannot be written."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import ROOT

pytest.importorskip("cupy")

import cupy
from offline import final_options, raw_module_compiler, run_nvrtc

from cumoe.cli import machine
from cumoe.interop.core.scopes import scope
from cumoe.parallel.progress import COUNT
from cumoe.runtime import device, toolchain
from cumoe.runtime.architecture import ARCHITECTURES
from cumoe.runtime.compile import CudaKernel, options

NEEDS_SM_90A = """
extern "C" __global__ void fence() {
  if constexpr (__CUDA_ARCH__ == 900) asm volatile("wgmma.fence.sync.aligned;");
}
"""


class Fence(CudaKernel):
    source = NEEDS_SM_90A


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nvrtc_12_8_gets_one_arch_and_the_code_of_the_right_one(architecture, monkeypatch):
    monkeypatch.setattr(toolchain, "nvrtc_version", lambda: (12, 8))
    flags = final_options(options(architecture), architecture)
    assert [flag for flag in flags if flag.startswith("-arch")] == [f"-arch=sm_{architecture}"]
    log, _ = run_nvrtc(NEEDS_SM_90A, [*flags, "--ptxas-options=-v"])
    assert f"'fence' for 'sm_{'90a' if architecture == 90 else architecture}'" in log


MATMUL_AS_WITH_NVRTC_12_8 = """
import cumoe, cupy, ml_dtypes, numpy
from cumoe.runtime import toolchain
toolchain.nvrtc_version = lambda: (12, 8)
a, w = numpy.random.default_rng(0).integers(-1, 2, (2, 256, 256)).astype(ml_dtypes.bfloat16)
assert (cumoe.matmul(cupy.asarray(a), cupy.asarray(w)).get() == cumoe.matmul(a, w)).all()
"""


@pytest.mark.gpu
def test_a_gemm_runs_with_the_options_of_nvrtc_12_8():
    subprocess.run([sys.executable, "-c", MATMUL_AS_WITH_NVRTC_12_8], cwd=ROOT, check=True)


def complaint(monkeypatch, architecture):
    """Why no kernel starts on such a GPU, which `cumoe info` must say too."""
    gpu = SimpleNamespace(compute_capability=str(architecture))
    monkeypatch.setattr(cupy.cuda, "Device", lambda _: gpu)
    monkeypatch.setattr(device, "current", lambda: 99)
    monkeypatch.setattr(machine, "driver_version", lambda: "13.0")
    monkeypatch.setattr(machine, "missing_packages", list)
    with pytest.raises(OSError) as error:
        device.architecture(99)
    assert str(error.value) in machine.gpu_problems()[0]
    return str(error.value)


def test_a_gpu_that_the_compilers_do_not_know_is_named(monkeypatch):
    unknown = 110 if toolchain.nvrtc_version() < (13, 0) else 990
    assert f"does not know this GPU, sm_{unknown}" in complaint(monkeypatch, unknown)
    with pytest.raises(OSError, match=f"nvJitLink cannot build for sm_{unknown}"):
        toolchain.link("// Cuda compilation tools, release 12.0", unknown)


def test_a_gpu_before_ampere_is_named(monkeypatch):
    assert "sm_75, but cumoe's kernels need an Ampere GPU" in complaint(monkeypatch, 75)


def test_an_nvrtc_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", lambda: (12, 1))
    assert "NVRTC 12.1 is too old" in complaint(monkeypatch, 90)


def test_a_missing_compiler_is_named(monkeypatch):
    from cuda.pathfinder import DynamicLibNotFoundError

    def missing():
        raise DynamicLibNotFoundError

    monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", missing)
    monkeypatch.setattr(toolchain.nvjitlink, "version", missing)
    assert "NVRTC was not found: install" in complaint(monkeypatch, 90)
    with pytest.raises(OSError, match="nvJitLink was not found: install"):
        toolchain.linker_version()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives a kernel's cubin, through CuPy's cache in `tmp_path / "cache"`."""
    compiler = cupy.cuda.compiler
    backend = type(compiler._kernel_cache_backend)(str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_kernel_cache_backend", backend)
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    with raw_module_compiler(90) as compile:

        def raw_module(code, options):
            return SimpleNamespace(get_function=lambda _: compile(code, options).cubin)

        monkeypatch.setattr(cupy, "RawModule", raw_module)
        yield lambda: Fence("fence.cu").load(90)


def test_a_cache_that_cannot_be_written_gives_the_same_kernel_and_stays_on(load, tmp_path):
    cache = tmp_path / "cache"
    cache.rmdir()  # A mode would not stop root.
    unsaved = load()
    assert os.environ["CUPY_CACHE_IN_MEMORY"] == "0"

    cache.mkdir()
    assert load() == unsaved
    assert unsaved.startswith(b"\x7fELF")
    assert len(list(cache.iterdir())) == 1


def test_a_cache_that_cupy_cannot_write_its_own_kernels_to_is_named(
    load, imaginary_gpu, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(cache := tmp_path / "cache"))
    cache.rmdir()
    with (
        pytest.raises(OSError, match=r"cannot save a kernel in .* CUPY_CACHE_DIR"),
        scope(cupy.empty(1)),
    ):
        cupy.RawModule(COUNT, ()).get_function("count")
    with pytest.raises(FileNotFoundError), scope(cupy.empty(1)):
        (tmp_path / "other").read_bytes()


def test_a_gpu_that_cupys_own_kernels_cannot_be_built_for_is_named(imaginary_gpu, monkeypatch):
    unknown, x = 110 if toolchain.nvrtc_version() < (13, 0) else 990, cupy.empty(1)
    for architecture, code, error, said in (
        (unknown, COUNT, OSError, f"does not know this GPU, sm_{unknown}"),
        (90, "a slip", cupy.cuda.compiler.CompileException, "a slip"),
    ):
        gpu = SimpleNamespace(compute_capability=str(architecture))
        monkeypatch.setattr(cupy.cuda, "Device", lambda gpu=gpu: gpu)
        with (
            pytest.raises(error, match=said),
            scope(x),
            raw_module_compiler(architecture) as compile,
        ):
            compile(code, ())
