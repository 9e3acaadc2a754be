"""Packing and unpacking for one expert-parallel rank of DeepSeek-V3. No second GPU is needed.

    python -m benchmarks.ranks

Shares of the card's bandwidth count each input and output once. The exit status is 1 if an output
is wrong.
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

import cumoe
from cumoe.base.dtypes import BF16, FP32
from cumoe.base.values import arrays, move
from cumoe.interop.core.dlpack import Array, namespace
from cumoe.interop.core.scopes import scope
from cumoe.parallel.messages import Batch, pack, plan_ranks, sum_ranks

TOKENS, HIDDEN, EXPERTS, K = 4096, 7168, 256, 8
RANKS = (8, 64)


class Exchange:
    """A rank's FP8 tokens, routed at random, and the BF16 sums that come back for them."""

    def __init__(self, ranks: int, device: str, tokens: int = TOKENS, hidden: int = HIDDEN) -> None:
        rng = np.random.default_rng(0)
        logits = rng.standard_normal((tokens, EXPERTS), FP32)
        ids, weights = cumoe.route(logits, K, score="sigmoid", n_groups=8, top_groups=4)
        holds = np.arange(EXPERTS)[:, None] // (EXPERTS // ranks) == np.arange(ranks)
        self.sources = np.nonzero(holds[ids].any(1).T)[1]  # each row's token
        self.x = rng.standard_normal((tokens, hidden), FP32).astype(BF16)

        x = cumoe.quantize(move(self.x, device), cumoe.FP8_GROUP)
        self.batch = Batch(x, *move((ids, weights), device))
        self.holds, self.sums = move((holds, self.x[self.sources]), device)
        self.rows = plan_ranks(self.batch.ids, self.holds, 1, None).rows

    def pack(self) -> Batch:
        """All of it but the host's wait for the number of rows."""
        return pack(self.batch, plan_ranks(self.batch.ids, self.holds, 1, None), len(self.sources))

    def unpack(self) -> Array:
        out = namespace(self.sums).empty(self.x.shape, BF16)
        return sum_ranks(self.sums, self.rows, out=out)

    def is_right(self) -> bool:
        """Each sum here is its token, so a total is a small multiple of it: exact in float32."""
        pairs = zip(self.pack().arrays(), self.batch.arrays(), strict=True)
        copies = np.bincount(self.sources).astype(FP32)[:, None]
        return all(
            np.array_equal(move(rows, "cpu"), move(source, "cpu")[self.sources])
            for rows, source in pairs
        ) and np.array_equal(move(self.unpack(), "cpu"), (copies * self.x).astype(BF16))


def main() -> int:
    import torch

    from benchmarks import ceilings
    from benchmarks.timing import Replay

    anchor = torch.empty(1, device="cuda")

    def on_torchs_stream(step: Callable[[], Array]) -> Array:
        with scope(anchor):
            return step()

    bandwidth = ceilings.measure("read", sustained=False)["read_gb_s"]
    print(f"{torch.cuda.get_device_name()}, reading {bandwidth:.0f} GB/s; {TOKENS} tokens\n")
    print("| Ranks | Rows a token | Step | MB | us | Share of the bandwidth |")
    print("|--:|--:|---|--:|--:|--:|")
    for ranks in RANKS:
        exchange = Exchange(ranks, "cuda")
        if not exchange.is_right():
            print(f"benchmarks: the output for {ranks} ranks is wrong", file=sys.stderr)
            return 1
        for step, source in ((exchange.pack, exchange.batch), (exchange.unpack, exchange.sums)):
            size = sum(x.nbytes for x in arrays((source, step())))
            us = Replay(partial(on_torchs_stream, step)).burst()
            print(
                f"| {ranks} | {len(exchange.sources) / TOKENS:.2f} | {step.__name__} | "
                f"{size / 1e6:.0f} | {us:.1f} | {size / us / 1e3 / bandwidth:.0%} |"
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
