"""A layer whose experts are spread over several ranks."""

from itertools import accumulate, pairwise

from numpy.typing import DTypeLike

from ..base import checks
from ..base.dtypes import BF16, FLOATS, HALVES, INT32, DType
from ..base.limits import MAX_ROWS
from ..base.values import common_array, device_name, first_array, move, on_gpu, view
from ..interop.core import dlpack
from ..interop.core.captures import is_capturing
from ..interop.core.dlpack import Array
from ..layer import MoE, check_share, experts_input
from ..router import check_token_ids, check_tokens
from ..runtime.trace import note
from ..shares import part
from ..verbs.boundary import verb
from ..verbs.moe import moe
from ..verbs.outputs import check_out
from .agreement import agree
from .engines import Engine, to_host
from .messages import Batch, as_sent, pack, plan_ranks, sum_ranks
from .stamps import checksums, layer_key, require_equal

_EXPERTS_MOVED = "ParallelMoE: expert_map names other experts than it did; build the layer again"
_STAMPS_DIFFER = (
    "ParallelMoE: the ranks passed different tokens with replicated=True, or replayed the graphs "
    "of different layers"
)


class ParallelMoE:
    """One rank's end of a layer: `layer(x)` maps its tokens, `[..., H]`, to `[..., H]`.

    All ranks build it together, and call it together. Each token goes once to each rank that holds
    one of its experts, or a slice of one. The sums that come back are added in rank order.

    Args:
        local: This rank's share of the layer, from `load(..., share=)` or `cut`. Every rank has
            all of it but the routed experts, and the same `batch_invariant`.
        engine: From `connect`.
        tensor_parallel: The number of ranks that hold a slice of each expert, as in `Share`.
        replicated: All ranks pass the same tokens, and get the same result. Only sums travel.
        capacity: The most tokens that a rank may pass. Messages then have a fixed size, so with
            NCCL nothing waits for the GPU, and a graph can capture the call.
        dtype: The type of `x`, of the sums that travel and of the result.
    """

    def __init__(
        self,
        local: MoE,
        engine: Engine,
        *,
        tensor_parallel: int = 1,
        replicated: bool = False,
        capacity: int | None = None,
        dtype: DTypeLike = BF16,
    ) -> None:
        call = "ParallelMoE"
        checks.instance(call, "local", local, MoE)
        if not isinstance(engine, Engine):
            raise TypeError(f"{call}: engine is {engine!r}, but must come from `with connect(...)`")
        device = device_name(gpu := dlpack.device_of(first_array(local)))
        if engine._gpu not in (None, gpu):
            raise ValueError(
                f"{call}: local is on {device}, but NCCL moves arrays only on the GPU that was "
                'current at `connect`; move it there, or use connect("mpi")'
            )
        if capacity is not None:
            most = MAX_ROWS // (engine.size * local.router.k)
            capacity = checks.integer(call, "capacity", capacity, 1, most)
        self._local, self._engine, self._capacity = local, engine, capacity
        self._replicated = checks.flag(call, "replicated", replicated)
        self._dtype = checks.dtype(call, dtype, FLOATS if device == "cpu" else HALVES)
        self._copies = checks.integer(call, "tensor_parallel", tensor_parallel, 1, engine.size)
        holds = agree(
            engine,
            local,
            self._copies,
            replicated=self._replicated,
            capacity=capacity,
            dtype=str(self._dtype),
        )
        check_share(call, local, self._copies)
        self._number = next(engine._layer_numbers)
        key = layer_key(self._number, local.router.weight.shape[1])
        self._holds, self._key = move((holds, key), device)

    def __repr__(self) -> str:
        return f"ParallelMoE(rank {self._engine.rank} of {self._engine.size}, {self._local})"

    @verb
    def __call__(
        self, x: Array, token_ids: Array | None = None, *, out: Array | None = None
    ) -> Array:
        """The output, `[..., H]`, for this rank's tokens, `[..., H]`. There may be none.

        `token_ids`, `[...]`, are for a router with a `table`.
        """
        local = self._local
        tokens = self._checked(x)
        check_token_ids("ParallelMoE", token_ids, x, local.router)
        check_out("ParallelMoE", out, x.shape, self._dtype)
        if local.expert_map is not None:
            held = self._holds[: len(local.expert_map), self._engine.rank]
            require_equal(view(local.expert_map) >= 0, held, _EXPERTS_MOVED)
        y = dlpack.namespace(x).empty(x.shape, x.dtype) if out is None else out
        token_ids = None if local.router.table is None else token_ids.reshape(-1)  # type: ignore[union-attr]
        is_bare = local.input_proj is None and local.input_norm is None
        inputs = tokens if is_bare else experts_input(tokens, local)
        batch = Batch(inputs, *local.route(tokens, token_ids))
        stamp = checksums(tokens, self._key, token_ids) if self._replicated else self._key[:1]
        run = self._run_replicated if self._replicated else self._run_own
        with self._engine._step(self._action(tokens)):
            stamps = run(tokens, batch, stamp, y.reshape(tokens.shape))
        require_equal(stamps, stamp, _STAMPS_DIFFER)
        return y

    def _checked(self, x: Array) -> Array:
        """`x` as `[T, H]`."""
        call, local = "ParallelMoE", self._local
        if checks.array(call, "x", x).dtype != self._dtype:
            raise TypeError(
                f"{call}: x is {x.dtype}, but the ranks agreed on {self._dtype}; convert it, or "
                "build the layer with dtype="
            )
        common_array(call, {"x": x, "the layer": self._holds, "local": local})
        check_tokens(call, x, local.router)
        x = x.reshape(-1, x.shape[-1])
        checks.integer(call, "the number of tokens", len(x), 0, MAX_ROWS // self._engine.size)
        if self._capacity is not None and len(x) > self._capacity:
            raise ValueError(
                f"{call}: x has {len(x)} tokens, over the capacity of {self._capacity}; split "
                "them, or build the layer with a larger capacity or none"
            )
        return x

    def _action(self, tokens: Array) -> str:
        """What all ranks must say of this call. All or none must capture it, or run it dry."""
        manner = _manner() if on_gpu(tokens) else "calls"
        has_known_size = self._capacity or self._replicated
        if manner == "captures" and not (has_known_size and self._engine._gpu is not None):
            raise ValueError(
                "ParallelMoE: this call waits for the GPU, so a graph cannot capture it; use "
                '"nccl" and give the layer a capacity'
            )
        if manner == "dry-runs" and not has_known_size:
            raise ValueError(
                "ParallelMoE: this call reads the sizes of its messages from the GPU, and a dry "
                "run finds none; give the layer a capacity"
            )
        action = f"{manner} layer {self._number}"
        return f"{action} on {len(tokens)} replicated tokens" if self._replicated else action

    def _run_own(self, x: Array, batch: Batch, stamp: Array, out: Array) -> Array:
        """Send this rank's tokens to their experts, and add up what comes back.

        Like `_run_replicated`, it returns every rank's stamp.
        """
        engine, local = self._engine, self._local
        order = plan_ranks(batch.ids, self._holds, self._copies, self._capacity)
        tokens = batch._replace(x=as_sent(batch.x, local.experts))
        if self._capacity is None:
            sent = to_host(order.groups.counts).tolist()
            received = engine._comm.alltoall(sent)
            rows = pack(tokens, order, sum(sent))
        else:
            sent = received = [self._capacity] * engine.size
            rows = pack(tokens, order)
        guests = rows.with_arrays(self._all_to_all(rows.arrays(), sent, received))
        partial = _partial_sums(local, guests, self._dtype)
        sums, stamps = self._all_to_all([partial], received, sent, stamp)
        sum_ranks(sums, order.rows, local, batch, x, out=out)
        return stamps

    def _run_replicated(self, x: Array, batch: Batch, stamp: Array, out: Array) -> Array:
        """Add up all ranks' sums for a run of the tokens, then hand the totals round."""
        engine, local = self._engine, self._local
        runs = [part(len(out), engine.size, rank) for rank in range(engine.size)]
        sizes, own = [run.stop - run.start for run in runs], runs[engine.rank]
        size, partial = sizes[engine.rank], _partial_sums(local, batch, self._dtype)
        sums, stamps = self._all_to_all([partial], sizes, [size] * engine.size, stamp)
        rows = dlpack.namespace(out).arange(len(sums), dtype=INT32).reshape(engine.size, size)
        own_batch = Batch(*(array[own] for array in batch))
        sum_ranks(sums, rows.T.copy(), local, own_batch, x[own], out=out[own])
        peers = [rank for rank in range(engine.size) if rank != engine.rank]
        engine._exchange([(r, out[own]) for r in peers], [(r, out[runs[r]]) for r in peers])
        return stamps

    def _all_to_all(
        self, arrays: list[Array], sent: list[int], received: list[int], stamp: Array | None = None
    ) -> list[Array]:
        """Send each rank its `sent` rows of each array, and any `stamp`.

        Returns the rows `received`, by rank, and then the stamps, `[ranks, n]`.
        """
        xp = dlpack.namespace(arrays[0])
        results = [xp.empty((sum(received), x.shape[1]), x.dtype) for x in arrays]
        sends, receives = _by_rank(arrays, sent), _by_rank(results, received)
        if stamp is not None:
            results.append(xp.empty((len(sent), len(stamp)), stamp.dtype))
            sends += [(rank, stamp) for rank in range(len(sent))]
            receives += enumerate(results[-1])
        self._engine._exchange(sends, receives)
        return results


def _manner() -> str:
    """What a call on a GPU does with its kernels."""
    if note([]):
        return "dry-runs"
    return "captures" if is_capturing() else "calls"


def _partial_sums(local: MoE, batch: Batch, dtype: DType) -> Array:
    """What this rank's experts add to each token."""
    return moe(
        batch.x,
        local.experts,
        batch.ids,
        batch.weights,
        expert_offset=int(local.expert_offset),
        expert_map=local.expert_map,
        dtype=dtype,
        batch_invariant=local.batch_invariant,
    )


def _by_rank(arrays: list[Array], counts: list[int]) -> list[tuple[int, Array]]:
    runs = list(pairwise([0, *accumulate(counts)]))
    return [(rank, x[start:stop]) for rank, (start, stop) in enumerate(runs) for x in arrays]
