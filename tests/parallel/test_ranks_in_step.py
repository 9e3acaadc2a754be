"""Whatever one rank does, a result is right or the job ends with a message."""

import os
import re
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
from jobs import launch, on_ranks
from support import assert_same_bits, put, strided

import cumoe
from cumoe.base.dtypes import BF16, FP32
from cumoe.parallel import ParallelMoE, Share, connect, cut
from cumoe.parallel.stamps import checksums, layer_key

MODES = {
    "exact": {},
    "capacity": {"capacity": 4},
    "replicated": {"replicated": True},
    "replicated, capacity": {"replicated": True, "capacity": 4},
}


def whole(seed, dtype=FP32):
    w = np.random.default_rng(seed).normal(0, 0.1, (3, 4, 64, 64)).astype(dtype)
    return cumoe.MoE(cumoe.Router(w[0, 0, :4], 2), cumoe.Experts(*w))


def tokens(dtype=FP32):
    return np.random.default_rng(0).standard_normal((4, 64)).astype(dtype)


class Rank:
    """A rank with two layers. Every result that it gets must be right."""

    def __init__(self, engine, options):
        self.engine, self.options = engine, options
        self.layers = [self.build(seed) for seed in range(2)]

    def build(self, seed, **changes):
        local = cut(whole(seed), Share(self.engine.rank, self.engine.size))
        return ParallelMoE(local, self.engine, dtype=FP32, **self.options | changes)

    def call(self, *indices, x=None):
        x = tokens() if x is None else x
        for index in indices:
            np.testing.assert_allclose(self.layers[index](x), whole(index)(x), atol=1e-5)

    def slip(self):
        with pytest.raises(TypeError):
            self.call(0, x=tokens(BF16))

    def slip_in_building(self):
        with pytest.raises(ValueError, match="capacity is 0"):
            self.build(2, capacity=0)

    def slip_in_gathering(self):
        with pytest.raises(TypeError, match="pickle"):
            self.engine.gather(sys)

    def carry_on(self, *indices):
        for index in indices:
            with suppress(ValueError):
                self.call(index)


def usual(rank):
    rank.call(0, 1)


# What the other ranks do, what rank 1 does, and what rank 0 is then told.
STORIES = {
    "a refusal is put right": (usual, lambda r: (r.slip(), r.call(0, 1)), None),
    "a refusal is ignored": (usual, lambda r: (r.slip(), r.call(1)), "rank 1 calls layer 1"),
    "the last call is skipped": (usual, lambda r: r.call(0), "calls layer 1.*rank 1 leaves"),
    "one of a layer's calls is skipped": (lambda r: r.call(0, 0), lambda r: r.call(0), "1 leaves"),
    "a call too many": (usual, lambda r: r.call(0, 1, 0), "0 leaves.*rank 1 calls layer 0"),
    "another order": (usual, lambda r: r.call(1, 0), "rank 1 calls layer 1"),
    "all carry on": (lambda r: r.carry_on(0, 1), lambda r: r.carry_on(1, 1), "1 calls layer 1"),
    "a gather": (usual, lambda r: r.engine.gather(0), "rank 1 calls `gather`"),
    "a gather is refused": (lambda r: r.engine.gather(0), Rank.slip_in_gathering, "rank 1 leaves"),
    "a layer is refused": (
        lambda r: (r.build(2), r.call(0)),
        lambda r: (r.slip_in_building(), r.call(0)),
        "rank 0 builds a layer, but rank 1 calls layer 0",
    ),
    "an exception is caught outside": (usual, lambda r: r.layers[2], "1 failed with IndexError"),
    "an exit with no error": (usual, lambda r: sys.exit(), "rank 1 leaves"),
    "all exit with no error": (lambda r: sys.exit(0), lambda r: sys.exit(), None),
}
REPLICATED_STORIES = {
    "fewer tokens": (usual, lambda r: r.call(0, x=tokens()[1:]), "4 replicated.*3 replicated"),
    "other tokens": (usual, lambda r: r.call(0, x=-tokens()), "different tokens"),
    "tokens in another order": (usual, lambda r: r.call(0, x=tokens()[::-1]), "different tokens"),
}
ALL_STORIES = STORIES | REPLICATED_STORIES
CASES = [(mode, story) for mode in MODES for story in STORIES]
CASES += [(mode, story) for mode in MODES if "replicated" in mode for story in REPLICATED_STORIES]


def tell_stories(_):
    """For each case: this rank's error, and whether its exit would have aborted the job."""
    from cumoe.parallel import lockstep

    outcomes = {}
    for mode, story in CASES:
        statuses, error = [], None
        lockstep._abort_at_exit = statuses.append
        try:
            with suppress(SystemExit), connect("mpi") as engine:
                ALL_STORIES[story][engine.rank == 1](Rank(engine, MODES[mode]))
        except (ValueError, IndexError) as caught:
            error = str(caught)
        outcomes[mode, story] = error, bool(statuses)
    return outcomes


def test_every_rank_learns_that_one_is_out_of_step():
    first, *others = on_ranks(3, tell_stories)
    for case, (error, _) in first.items():
        expected = ALL_STORIES[case[1]][2]
        assert expected is None or re.search(expected, error), (case, error)
        for error, aborts in (outcomes[case] for outcomes in (first, *others)):
            assert bool(error) == aborts == bool(expected), (case, error)


def outlive_and_change(engine):
    from mpi4py import MPI

    with connect("mpi", MPI.COMM_SELF) as alone:
        late = Rank(alone, {})
    with pytest.raises(ValueError, match="the `with` block has ended"):
        late.call(0)

    def share(seed, places):
        places = np.array(places[:: -1 if engine.rank else 1])
        return cut(whole(seed), Share(engine.rank, 2, expert_map=places))

    local = share(0, [0, 1, -1, -1])
    layer = ParallelMoE(local, engine, dtype=FP32)
    cumoe.reload(local, share(1, [1, 0, -1, -1]))
    np.testing.assert_allclose(layer(tokens()), whole(1)(tokens()), atol=1e-5)
    cumoe.reload(local, share(1, [0, -1, 1, -1]))
    with pytest.raises(ValueError, match="expert_map names other experts"):
        layer(tokens())

    first, second = (ParallelMoE(local, engine, dtype=FP32, capacity=4) for _ in range(2))
    second._number = first._number  # As in a graph's replay, the hosts can tell no difference.
    with pytest.raises(ValueError, match="different layers"):
        (second if engine.rank else first)(tokens())
    return "done"


def test_a_layer_follows_its_weights_and_refuses_what_it_cannot_follow():
    assert on_ranks(2, outlive_and_change) == ["done", "done"]


def run_dry(_):
    """The hosts take the arrays for a GPU's, where alone a dry run differs from a call."""
    from cumoe.parallel import lockstep, parallel_moe
    from cumoe.runtime.trace import collecting as trace

    lockstep._abort_at_exit = lambda status: None
    parallel_moe.on_gpu, parallel_moe.is_capturing = lambda x: True, lambda: False
    with pytest.raises(ValueError, match=r"out of step.*1 dry-runs"), connect("mpi") as engine:
        exact, padded = Rank(engine, {}), Rank(engine, MODES["capacity"])
        with trace(dry_run=True), pytest.raises(ValueError, match="give the layer a capacity"):
            exact.call(0)
        with trace(dry_run=engine.rank == 1):
            padded.call(0)
    return "done"


def test_a_dry_run_needs_all_ranks_and_messages_of_a_known_size():
    pytest.importorskip("cupy")
    assert on_ranks(2, run_dry) == ["done", "done"]


def overflow(_):
    with connect("mpi") as engine:
        Rank(engine, MODES["capacity"]).call(0, x=np.tile(tokens(), (1 + engine.rank, 1)))


def give_up(_):
    with connect("mpi") as engine:
        sys.exit("out of patience") if engine.rank else usual(Rank(engine, {}))


def die(engine):
    os.kill(os.getpid(), 9) if engine.rank else usual(Rank(engine, {}))


def survive_an_error_within_a_call(engine):
    from cumoe.parallel import parallel_moe

    if engine.rank:
        parallel_moe._partial_sums = lambda *_: np.empty(2**60, "uint8")
    rank = Rank(engine, MODES["capacity"])
    while True:  # as a server does
        with suppress(Exception):
            rank.call(0)


def wait_elsewhere(engine):
    from mpi4py import MPI

    with connect("mpi", timeout=0.5):
        if engine.rank:
            MPI.COMM_WORLD.Barrier()


def stall_in_a_replay(_):
    """The counts are those of a GPU that is idle, then always busy, and then stuck."""
    from cumoe.parallel.lockstep import Lockstep

    with Lockstep(None, 600) as lockstep:
        lockstep._timeout, counts = 0.3, np.zeros(2, "u4")
        lockstep.watch(counts)
        time.sleep(0.5)
        counts[0] = 1
        for _ in range(50):
            counts += 1
            time.sleep(0.01)
        print("all is well so far", file=sys.stderr, flush=True)
        time.sleep(60)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (overflow, "x has 8 tokens, over the capacity of 4"),
        (give_up, "out of patience"),
        (die, "(?i)signal 9"),
        (
            survive_an_error_within_a_call,
            "MemoryError.*\\ncumoe: rank 1 has left the others waiting",
        ),
        (wait_elsewhere, "not all the others have come after 0.5 s"),
        (stall_in_a_replay, r"(?s)all is well so far.*GPU has waited 0.3 s"),
    ],
    ids=["exception", "exit", "killed", "caught within a call", "timeout", "replay"],
)
def test_a_rank_that_fails_ends_the_job(program, message):
    job, results = launch(2, program)
    assert (job.returncode != 0, results) == (True, [])
    assert re.search(message, job.stdout + job.stderr)


def replicate_other_tokens(engine):
    local = cut(whole(0, BF16).to("cuda"), Share(engine.rank, engine.size))
    layer, x = ParallelMoE(local, engine, replicated=True, capacity=4), tokens(BF16)
    layer(put(x, "cuda")).get()
    print("the same tokens pass", flush=True)
    return layer(put(-x if engine.rank else x, "cuda")).get()


@pytest.mark.gpu
def test_a_gpu_refuses_replicated_tokens_that_differ():
    job, results = launch(2, replicate_other_tokens)
    assert (job.returncode != 0, results) == (True, [])
    assert "the same tokens pass" in job.stdout
    assert "different tokens with replicated=True" in job.stdout + job.stderr


@pytest.mark.parametrize("count", [0, 1, 4])
def test_checksums_are_those_of_the_bits_on_any_device(count, device):
    x, key = tokens(BF16)[:count], layer_key(3, 64)
    sums = (x.view("u2").astype(object) @ key.astype(object) + int(key[0])) % 2**32
    for given in (put(x, device), strided(x, device)):
        assert_same_bits(checksums(given, put(key, device)), sums.astype("u4"))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_checksums_tell_similar_tokens_and_layers_apart(dtype):
    x = np.stack([tokens(dtype)[0], np.zeros(64, dtype)])
    nudged = (x.view(f"u{x.itemsize}") + 1).view(dtype)
    similar = np.concatenate([x, -x, nudged, x[:1, ::-1], np.eye(64, dtype=dtype)])
    found = np.concatenate([checksums(similar, layer_key(number, 64)) for number in range(3)])
    assert len(set(found)) == len(found)
