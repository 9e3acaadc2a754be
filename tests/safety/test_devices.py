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
from cumoe.values import arrays


def test_calls_go_to_the_gpu_of_their_arrays_and_restore_the_current_one(imaginary_gpu, rng):
    gpu, row = imaginary_gpu, LOOPS["promoted"]
    with gpu.device(1):
        (x, experts, ids, weights), layer = gpu.put((problem(rng, row), layer_of(rng, row)))
    for _ in range(3):  # in full, recorded and replayed
        plan = cumoe.plan(ids, 4)
        rows = cumoe.dispatch(cumoe.quantize(x, cumoe.FP8_GROUP), plan)
        y = cumoe.matmul(rows, experts.up, plan.groups)
        made = plan, rows, y, cumoe.activate(y, y, cumoe.SWIGLU), cumoe.combine(y, plan, weights)
        made += cumoe.route(x, 2), cumoe.moe(x, experts, ids, weights), layer(x)
        assert {part.data.device_id for part in arrays(made)} == gpu.launched_on == {1}
        assert gpu.current == 0
    assert gpu.replays >= 3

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
        ("fp8block_x_fp8group", 80, "e4m3"),
        ("mxfp4_x_bf16", 80, "e2m1"),
        ("mxfp4_x_bf16", 90, "e2m1"),
    ],
)
def test_a_gpu_without_the_type_reads_packed_weights_and_says_so(name, architecture, weight, rng):
    arguments = problem(rng, FORMAT_ROWS[name])
    there = put(arguments, "cuda")
    with cumoe.limited_to(architecture), cumoe.trace() as lines:
        y = cumoe.moe(*there)
    assert_layer(y, formulas.moe(*arguments), arguments[1].act_format)
    gemms = [set(line.split()) for line in lines if line.startswith("gemm ")]
    said = {"Token=bf16", f"Weight={weight}"} | ({"HOPPER=false"} if architecture == 80 else set())
    assert [said <= words for words in gemms] == [True, True]


ROUTE_AND_PLAN = """
import cumoe, cupy, numpy
ids, _ = cumoe.route(cupy.asarray(numpy.float32([[0, 3, 1, 2], [3, 2, 1, 0]])), 2)
print(cumoe.plan(ids, 4).groups.counts.tolist())
"""
"""A kernel from Numba, and one from CUDA."""


@pytest.mark.gpu
def test_processes_share_a_cache_that_is_cold_damaged_or_read_only(tmp_path):
    def run(folder, **variables):
        variables = {"CUPY_CACHE_DIR": str(folder), "CUPY_CACHE_IN_MEMORY": "0"} | variables
        command = [sys.executable, "-c", ROUTE_AND_PLAN]
        done = subprocess.run(command, capture_output=True, cwd=ROOT, env=os.environ | variables)
        assert done.stdout == b"[1, 2, 0, 1]\n", done.stderr.decode()

    def entries():
        return {path: (path.stat().st_size, path.stat().st_ino) for path in cache.iterdir()}

    cache, empty = tmp_path / "cache", tmp_path / "empty"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, [cache] * 8))
    cold = entries()
    assert len(cold) >= 2

    for path in cold:
        os.truncate(path, 100)
    run(cache)
    assert [size > 100 for size, _ in entries().values()] == [True] * len(cold)

    warm = entries()
    cache.chmod(0o555)
    run(cache)
    assert entries() == warm  # which also holds for root, whom the mode does not stop

    empty.mkdir(0o555)
    run(empty, CUPY_CACHE_IN_MEMORY="1")
