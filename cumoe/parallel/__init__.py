"""One layer across many processes, on NCCL or MPI. See docs/parallel.md.

layer       `ParallelMoE`: the order of the steps, and who sends what to whom
messages    tokens as rows sorted by rank, in the form in which they travel
agreement   the check that the ranks' parts make one layer
cutting     a rank's share of a layer that is in memory
engines     moving bytes between ranks
"""

from ..shares import Share
from .cutting import cut
from .engines import Engine, connect
from .layer import ParallelMoE

__all__ = ["Engine", "ParallelMoE", "Share", "connect", "cut"]
