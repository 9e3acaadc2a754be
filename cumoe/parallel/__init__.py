"""One layer across many processes, on NCCL or MPI. See docs/parallel.md.

parallel_moe  `ParallelMoE`: the order of the steps, and who sends what to whom
messages      tokens as rows sorted by rank, in the form in which they travel
agreement     the check that the ranks' parts make one layer
lockstep      the check, among the hosts, that the ranks make the same calls
stamps        the check, on the device, that they run the same layer on the same tokens
cutting       a rank's share of a layer that is in memory
engines       moving bytes between ranks
"""

from ..shares import Share
from .cutting import cut
from .engines import Engine, connect
from .parallel_moe import ParallelMoE

__all__ = ["Engine", "ParallelMoE", "Share", "connect", "cut"]
