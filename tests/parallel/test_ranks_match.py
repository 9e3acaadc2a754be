"""Several ranks give what one process gives."""

from dataclasses import dataclass, replace
from functools import cache

import cases
import composed
import layers
import numpy as np
import pytest
from jobs import on_ranks
from support import ROUNDOFF, assert_rows_close, assert_same_bits, dirty, get, put, relative_error

from cumoe.base.dtypes import BF16, FP16, FP32, DType
from cumoe.parallel import ParallelMoE, Share, connect, cut

BATCHES = (21, 0, 40, 9)
"""The tokens of each rank."""

whole = cache(layers.whole)


@dataclass(frozen=True)
class Case:
    """A layer, and how it is spread. `placed` deals the experts out by maps, in reverse."""

    name: str
    tensor_parallel: int = 1
    replicated: bool = False
    capacity: int | None = None
    dtype: DType = FP32
    batches: tuple = BATCHES
    favourite: int | None = None
    placed: bool = False
    invariant: bool = False

    def layer(self):
        layer = replace(whole(self.name), batch_invariant=self.invariant)
        return layer if self.favourite is None else layers.favouring(layer, self.favourite)

    def tokens(self, rank):
        rank = 0 if self.replicated else rank
        return layers.tokens(self.batches[rank], self.dtype, seed=rank)

    def build(self, engine, device):
        places, size = None, self.tensor_parallel
        if self.placed:
            ids = np.arange(layers.EXPERTS)[engine.rank // size :: engine.size // size][::-1]
            places = np.full(layers.EXPERTS, -1)
            places[ids] = range(len(ids))
        share = Share(engine.rank, engine.size, tensor_parallel=size, expert_map=places)
        options = {name: getattr(self, name) for name in ("replicated", "capacity", "dtype")}
        local = cut(self.layer().to(device), share)
        return ParallelMoE(local, engine, tensor_parallel=size, **options)


def run_cases(engine, chosen, device):
    """Each case's output twice: as it is returned, and from a dirty `out` with leading axes."""
    outputs = []
    for case in chosen:
        layer, x = case.build(engine, device), put(case.tokens(engine.rank), device)
        out = dirty((1, *x.shape), x.dtype, device)
        assert layer(x[None], out=out) is out
        outputs.append((get(layer(x)), get(out)[0]))
    return outputs


def assert_matches_one_process(got, layer, x, device):
    """NumPy rounds each rank's sum and the total. A GPU rounds twice more, inside `moe`."""
    want = layer(x.astype(FP32))
    assert (got.shape, got.dtype) == (x.shape, x.dtype)
    if layer.experts.act_format is not None:
        cases.assert_layer_close(got, want, layer.experts, device)
    else:
        assert_rows_close(got, want, (2 if device == "cpu" else 4) * ROUNDOFF[x.dtype] + 1e-5)


def check(ranks, chosen, device="cpu"):
    results = on_ranks(ranks, run_cases, chosen, device)
    for case, outputs in zip(chosen, zip(*results, strict=True), strict=True):
        print(case)  # pytest shows the last, if it fails
        for rank, (y, again) in enumerate(outputs):
            assert_matches_one_process(y, case.layer(), case.tokens(rank), device)
            assert_same_bits(again, y)
            if case.replicated:
                assert_same_bits(y, outputs[0][0])


def spreads(name, ranks, **options):
    """Experts and tensors in parallel, and with four ranks both, in every mode."""
    groups = [size for size in range(1, ranks + 1) if ranks % size == 0]
    modes = {}, {"capacity": max(BATCHES)}, {"replicated": True}
    return [Case(name, size, **mode, **options) for size in groups for mode in modes]


def in_rotation(rows, exhaustive):
    """From rows of `spreads`: each way to spread a layer in one of its three modes, in turn."""
    return [
        case
        for row, cases_of_row in enumerate(rows)
        for index, case in enumerate(cases_of_row)
        if exhaustive or index % 3 == (row + index // 3) % 3
    ]


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.exhaustive), 3, 4])
def test_every_format_uneven_work_and_16_bits(ranks, pytestconfig):
    """Four ranks spread a layer in three ways, so there each row meets every mode."""
    variants = (
        {"dtype": BF16},
        {"dtype": FP16},
        {"placed": True},
        {"favourite": layers.EXPERTS - 1, "batches": (max(BATCHES),) * 4},
        {"favourite": layers.EXPERTS},  # an identity expert, so that nothing travels
        {"batches": (0, 0, 0, 0)},
        {"batches": (1, 0, 0, 0)},
    )
    rows = [spreads(name, ranks) for name in layers.NAMES if name != "fp8 by tensor"]
    rows += [spreads("bf16", ranks, **variant) for variant in variants]
    rows += [spreads("fp8", ranks, dtype=BF16, placed=True)]
    check(ranks, in_rotation(rows, pytestconfig.getoption("--exhaustive")))


def test_scales_that_span_tokens_are_found_by_each_rank():
    """So the rounding differs from one process's, but is as fine. Padding must not move them."""
    case = Case("fp8 by tensor", batches=(40, 33))
    results = on_ranks(2, run_cases, [case, replace(case, capacity=64)], "cpu")
    unrounded = replace(case.layer(), experts=replace(case.layer().experts, act_format=None))
    for rank, ((exact, _), (padded, _)) in enumerate(results):
        x = case.tokens(rank)
        alone = relative_error(case.layer()(x), want := unrounded(x))
        assert 0.8 * alone < relative_error(exact, want) < 1.2 * alone
        assert_same_bits(padded, exact)


def run_batches(engine, chosen, device):
    """Each case's output for all of a rank's tokens, and for the first 1 and 3 by themselves."""
    outputs = []
    for case in chosen:
        layer, x = case.build(engine, device), put(case.tokens(engine.rank), device)
        outputs.append([get(layer(x[:count])) for count in (len(x), 1, 3)])
    return outputs


def test_a_batch_invariant_layer_stays_so(device):
    case = Case("bf16", dtype=FP32 if device == "cpu" else BF16, batches=(40, 21), invariant=True)
    chosen = case, replace(case, capacity=40), replace(case, tensor_parallel=2, replicated=True)
    for rank, outputs in enumerate(on_ranks(2, run_batches, chosen, device)):
        for case, (y, *few) in zip(chosen, outputs, strict=True):
            assert_matches_one_process(y, case.layer(), case.tokens(rank), device)
            for part in few:
                assert_same_bits(part, y[: len(part)])


def run_composed(engine, dtype, device):
    """Each layer's outputs in each mode. Some token ids are outside the table."""
    outputs = {}
    for name in composed.NAMES:
        local = cut(composed.layer(name).to(device), Share(engine.rank, engine.size))
        for mode in {}, {"capacity": 20}, {"replicated": True}:
            seed = 0 if "replicated" in mode else engine.rank
            x, token_ids = composed.inputs(20, dtype, seed)
            token_ids[3] = -1
            layer = ParallelMoE(local, engine, dtype=dtype, **mode)
            y = layer(*put((x[None], token_ids[None]), device))
            outputs[name, *mode] = x, token_ids, get(y)[0]
    return outputs


def test_projections_norms_and_tables(device):
    """On a GPU both sides round up to eight times, at different places."""
    dtype, limit = (FP32, 1e-5) if device == "cpu" else (BF16, 4 * ROUNDOFF[BF16])
    for outputs in on_ranks(2, run_composed, dtype, device):
        for (name, *_), (x, token_ids, y) in outputs.items():
            want = composed.layer(name).to(device)(*put((x, token_ids), device))
            assert_rows_close(y, want, limit)


def run_torch(engine):
    import torch

    y = Case("bf16").build(engine, "cpu")(torch.from_numpy(Case("bf16").tokens(engine.rank)))
    return type(y).__name__, y.numpy()


def test_torch_tensors_come_back_as_such():
    pytest.importorskip("torch")
    ((kind, y),) = on_ranks(1, run_torch)
    assert kind == "Tensor"
    assert_matches_one_process(y, whole("bf16"), Case("bf16").tokens(0), "cpu")


# Each format and each tile compiles kernels, so the GPU gets few of them.


@pytest.mark.gpu
def test_two_ranks_on_one_gpu():
    fp8 = Case("fp8", dtype=BF16)
    chosen = fp8, replace(fp8, capacity=21), Case("act-order", 2, replicated=True, dtype=BF16)
    check(2, chosen, "cuda")


@pytest.mark.gpu
def test_four_ranks_on_one_gpu():
    bf16 = Case("bf16", 2, dtype=BF16, batches=(10, 0, 12, 9))
    chosen = bf16, replace(bf16, capacity=12, placed=True), replace(bf16, replicated=True)
    check(4, [*chosen, Case("mxfp4", 2, replicated=True, dtype=BF16)], "cuda")


def run_graphs(engine, chosen):
    """For each case: an eager call, then a graph's replay and an eager call on other tokens."""
    import cupy

    with connect("nccl") as again:
        assert again._nccl is engine._nccl
    outputs = []
    for case in chosen:
        layer, x = case.build(engine, "cuda"), put(case.tokens(0), "cuda")
        with cupy.cuda.Stream(non_blocking=True) as stream:
            first = layer(x).get()
            stream.begin_capture()
            try:
                y = layer(x)
            except ValueError as error:
                stream.end_capture()
                outputs.append((first, str(error)))
                continue
            graph = stream.end_capture()
            x.set(layers.tokens(len(x), BF16, seed=9))
            before = engine._progress.counts.copy()
            graph.launch(stream)
            outputs.append((first, (y.get(), layer(x).get())))
            stream.synchronize()
            assert (engine._progress.counts - before).tolist() == [2, 2]  # out, and back
    return outputs


@pytest.mark.gpu
def test_nccl_with_one_rank_and_in_a_graph():
    exact = Case("fp8", dtype=BF16)
    chosen = exact, replace(exact, capacity=24, placed=True), replace(exact, replicated=True)
    (outputs,) = on_ranks(1, run_graphs, chosen, engine="nccl")
    firsts, (refusal, *replays) = zip(*outputs, strict=True)
    for y in firsts:
        assert_matches_one_process(y, exact.layer(), exact.tokens(0), "cuda")
    assert "a graph cannot capture it" in refusal
    for replayed, eager in replays:
        assert_same_bits(replayed, eager)
        other = layers.tokens(len(eager), BF16, seed=9)
        assert_matches_one_process(replayed, exact.layer(), other, "cuda")
