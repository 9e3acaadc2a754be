"""Another GPU than the current one, an older one, and the cache of compiled kernels."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import formulas
import pytest
from cases import FORMAT_ROWS
from paths import LOOPS, assert_layer, layer_of, problem
from support import ROOT, put

import cumoe
from cumoe.base.values import arrays


def test_calls_go_to_the_gpu_of_their_arrays_and_restore_the_current_one(imaginary_gpu, rng):
    gpu, row = imaginary_gpu, LOOPS["promoted"]
    with gpu.device(1):
        (x, experts, ids, weights), layer = gpu.put((problem(rng, row), layer_of(rng, row)))
    for _ in range(2):  # the first prepares the programs
        plan = cumoe.plan(ids, 4)
        rows = cumoe.dispatch(cumoe.quantize(x, cumoe.FP8_GROUP), plan)
        y = cumoe.matmul(rows, experts.up, plan.groups)
        made = plan, rows, y, cumoe.activate(y, y, cumoe.SWIGLU), cumoe.combine(y, plan, weights)
        made += cumoe.route(x, 2), cumoe.moe(x, experts, ids, weights), layer(x)
        assert {part.data.device_id for part in arrays(made)} == gpu.launched_on == {1}
        assert gpu.current == 0

    with pytest.raises(ValueError, match="moe: x is on cuda:0, but experts is on cuda:1"):
        cumoe.moe(gpu.put(x), experts, ids, weights)
    with pytest.raises(ValueError, match="moe: k, the width of ids, is 0"):
        cumoe.moe(x, experts, ids[:, :0], weights)
    assert gpu.current == 0


@pytest.mark.gpu
def test_the_same_on_two_real_gpus(rng):
    from cupy.cuda import runtime

    if runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    arguments = problem(rng, LOOPS["shared"])
    x, *rest = put(arguments, "cuda:1")
    for _ in range(3):
        y = cumoe.moe(x, *rest)
        assert (y.device.id, runtime.getDevice()) == (1, 0)
        assert_layer(y, formulas.moe(*arguments), None)
    with pytest.raises(ValueError, match="x is on cuda:0, but experts is on cuda:1"):
        cumoe.moe(put(x, "cuda:0"), *rest)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "architecture", "weight"),
    [
        ("fp8block_x_fp8group", 80, "E4M3"),
        ("mxfp4_x_bf16", 80, "E2M1"),
        ("mxfp4_x_bf16", 90, "E2M1"),
    ],
)
def test_a_gpu_without_the_type_reads_packed_weights_and_says_so(name, architecture, weight, rng):
    arguments = problem(rng, FORMAT_ROWS[name])
    there = put(arguments, "cuda")
    with cumoe.limited_to(architecture), cumoe.trace() as lines:
        y = cumoe.moe(*there)
    assert_layer(y, formulas.moe(*arguments), arguments[1].act_format)
    gemms = [set(line.split()) for line in lines if line.startswith("gemm ")]
    said = {"token=BF16", f"weight={weight}"} | ({"hopper=false"} if architecture == 80 else set())
    assert [said <= words for words in gemms] == [True, True]


ROUTE_AND_PLAN = """
import cumoe, cupy, numpy
ids, _ = cumoe.route(cupy.asarray(numpy.float32([[0, 3, 1, 2], [3, 2, 1, 0]])), 2)
print(cumoe.plan(ids, 4).groups.counts.tolist())
"""
"""A kernel from Numba, and one from CUDA."""


UNWRITABLE = "/proc"
"""A folder that takes no new file even from root, whom a mode does not stop."""


def output_of(script, cache):
    variables = os.environ | {"CUPY_CACHE_DIR": str(cache), "CUPY_CACHE_IN_MEMORY": "0"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.gpu
def test_processes_share_a_cache_that_is_cold_or_damaged(tmp_path):
    def run(_=None):
        assert output_of(ROUTE_AND_PLAN, tmp_path) == "[1, 2, 0, 1]"

    def entries():
        return {path: (path.stat().st_size, path.stat().st_ino) for path in tmp_path.iterdir()}

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(8)))
    cold = entries()
    assert len(cold) >= 2

    for path in cold:
        os.truncate(path, 100)
    run()
    assert [size > 100 for size, _ in entries().values()] == [True] * len(cold)

    warm = entries()
    run()
    assert entries() == warm


@pytest.mark.gpu
def test_a_read_only_cache_that_lacks_the_kernels():
    assert output_of(ROUTE_AND_PLAN, UNWRITABLE) == "[1, 2, 0, 1]"


PACK = """
import cumoe, numpy
try:
    cumoe.quantize(numpy.ones((8, 128)), cumoe.INT4).to("cuda").packed()
except OSError as error:
    print(error)
"""


@pytest.mark.gpu
def test_a_read_only_cache_that_lacks_cupys_kernels_is_named():
    assert "set CUPY_CACHE_DIR" in output_of(PACK, UNWRITABLE)
