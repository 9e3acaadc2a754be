"""The router compiles to lean code with no GPU, and its cubin is cached safely."""

import re
import subprocess
import sys
from functools import cache
from importlib import metadata

import numpy as np
import pytest
from support import ROOT

pytest.importorskip("cupy")

from cumoe.base.dtypes import BF16, FP16, FP32, INT32, INT64
from cumoe.gpu import route
from cumoe.reference.route import Rule, RuleArrays
from cumoe.runtime import numba_kernel, toolchain
from cumoe.runtime.architecture import ARCHITECTURES
from cumoe.runtime.numba_kernel import NumbaKernel
from cumoe.runtime.toolchain import link


def route_kernel(experts, k, logits=FP32, bias=None, aligned_to=16, **rule):
    types = RuleArrays(bias, *(rule.pop(name, None) for name in RuleArrays._fields[1:]))
    return route.route_kernel(experts, Rule(k, **rule), logits, types, aligned_to)


GROUPED = {"n_groups": 8, "top_groups": 4}
USUAL = {
    "deepseek-v3": route_kernel(256, 8, score="sigmoid", bias=FP32, **GROUPED),
    "deepseek-v2": route_kernel(160, 6, group_score="max", normalize=False, **GROUPED),
    "qwen3": route_kernel(128, 8, logits=BF16),
    "qwen2-misaligned": route_kernel(60, 4, normalize=False, logits=FP16, aligned_to=2),
    "kimi": route_kernel(384, 8, score="sigmoid", logits=FP16, bias=BF16),
    "longcat": route_kernel(768, 12, bias=FP32, normalize=False),
    "one-expert": route_kernel(1, 1, score="sigmoid"),
    "deepseek-v4": route_kernel(256, 6, score="sqrtsoftplus", bias=FP32),
    "by-token-id": route_kernel(256, 6, score="sqrtsoftplus", ids=INT32, token_ids=INT64),
    "given-ids": route_kernel(60, 4, ids=INT64, expert_scale=FP16),
    "gemma": route_kernel(128, 8, logit_scale=0.02, expert_scale=BF16),
    "phi": route_kernel(16, 2, score="sparsemixer", jitter=0.01, normalize=False),
    "capped": route_kernel(160, 6, FP32, FP32, softcap=30.0, dropped_score=0.0, **GROUPED),
    "kolibri": route_kernel(384, 6, score="sigmoid", bias=FP32, choose_by="logits"),
}
LARGE = {
    "most-experts": route_kernel(4096, 128),
    "most-shared-memory": route_kernel(4080, 2048, n_groups=17, top_groups=9),
}
SMALL = USUAL["one-expert"]
SAMPLE = {"deepseek-v3", "qwen2-misaligned", "by-token-id", "most-shared-memory"}
"""Those that are compiled without --exhaustive."""

ptx_of = NumbaKernel.ptx  # which `compiled` replaces
compile_once = cache(numba_kernel._compile)


@pytest.fixture(autouse=True)
def shared_compiles(monkeypatch):
    """Numba takes a second for each kernel, and several architectures have the same PTX."""
    monkeypatch.setattr(numba_kernel, "_compile", compile_once)


def sampled(kernels):
    return [
        pytest.param(kernel, id=name, marks=() if name in SAMPLE else pytest.mark.exhaustive)
        for name, kernel in kernels.items()
    ]


@pytest.mark.parametrize("kernel", sampled(USUAL))
def test_usual_rules_stay_in_registers_and_in_float32(kernel):
    ptx = ptx_of(kernel, 90)
    assert ".entry route(" in ptx
    assert ".f64" not in ptx
    assert "ld.global.nc" not in ptx
    assert ptx.index("launch_dependents") < ptx.index("control.wait") < ptx.index("ld.global")
    assert set(re.findall(r"(\d+) bytes (?:stack|spill)", link(ptx)[1])) == {"0"}


@pytest.mark.parametrize("kernel", sampled(LARGE))
def test_the_largest_rules_compile(kernel):
    ptx = kernel.ptx()
    assert ".f64" not in ptx
    assert link(ptx)[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_compiles_for_every_architecture(architecture):
    ptx = ptx_of(USUAL["deepseek-v3"], architecture)
    assert ("griddepcontrol.wait" in ptx) == (architecture >= 90)
    cubin, log = link(ptx, architecture)
    assert cubin.startswith(b"\x7fELF")
    assert f"sm_{architecture}" in log


def test_a_linker_takes_the_ptx_of_a_later_nvvm():
    ptx = ptx_of(USUAL["deepseek-v3"], 90)
    later = re.sub(r"release \d+", "release 99", re.sub(r"\.version \d+", ".version 99", ptx))
    assert link(later, 90)[0].startswith(b"\x7fELF")


def test_a_compile_leaves_numpy_and_numba_as_they_were():
    from numba.cuda import api, dispatcher

    ptx_of(SMALL, 90)
    assert hasattr(np, "row_stack") == (np.lib.NumpyVersion(np.__version__) < "2.5.0")
    assert dispatcher.get_current_device is api.get_current_device


def test_rules_beyond_the_kernel_are_refused():
    with pytest.raises(ValueError, match="n_groups is 64"):
        route_kernel(128, 2, n_groups=64)
    with pytest.raises(ValueError, match="k is 4096"):
        route_kernel(4096, 4096)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """An empty cache, and the list of kernels compiled since."""
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    kernels = []
    monkeypatch.setattr(NumbaKernel, "ptx", lambda self, a: kernels.append(self) or ptx_of(self, a))
    return kernels


def test_a_cubin_is_compiled_once(compiled):
    assert SMALL.cubin() == SMALL.cubin()
    assert compiled == [SMALL]
    assert list(SMALL.cache_path().parent.iterdir()) == [SMALL.cache_path()]


def test_a_hit_in_a_new_process_does_not_import_numba(compiled):
    SMALL.cubin()
    script = (
        "import sys; from cumoe.base.dtypes import FP32; "
        "from cumoe.gpu.route import Rule, RuleArrays, route_kernel; "
        "route_kernel(1, Rule(1, 'sigmoid'), FP32, RuleArrays(), 16).cubin(); "
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("kept", [0, 10, 1000])
def test_a_truncated_entry_is_rebuilt(compiled, kept):
    SMALL.cubin()
    SMALL.cache_path().write_bytes(SMALL.cache_path().read_bytes()[:kept])
    assert SMALL.cubin() == SMALL.cubin()
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_still_gives_a_cubin(compiled, tmp_path):
    (tmp_path / "cache").touch()  # A file in the folder's place stops root too.
    assert SMALL.cubin().startswith(b"\x7fELF")


def test_the_key_covers_settings_architecture_source_and_versions(monkeypatch):
    paths = {SMALL.cache_path(), SMALL.cache_path(80), route_kernel(1, 1).cache_path()}
    for module, name, changed in [
        (numba_kernel, "_source", "another text"),
        (toolchain, "nvrtc_version", (99, 0)),
        (metadata, "distributions", []),
    ]:
        monkeypatch.setattr(module, name, lambda *_, changed=changed, **__: changed)
        paths.add(SMALL.cache_path())
    assert len(paths) == 6
