"""Two data-parallel ranks pool their tokens through vLLM's all-gather and reduce-scatter.

These are one block each, since a whole engine's rendezvous would listen on every interface.
"""

import torch
from blocks import Block, engine_config, synthetic
from support import relative_error
from synthetic import LAYER
from torch import distributed
from vllm.distributed import init_distributed_environment
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.forward_context import set_forward_context

import cumoe

TOKENS = [5, 9]


def all_gatherv(communicator, tensors, dim, sizes):
    """vLLM has this and the next only for GPUs."""
    gathered = [None] * len(TOKENS)
    distributed.all_gather_object(gathered, tensors)
    return [torch.cat(parts) for parts in zip(*gathered, strict=True)]


def reduce_scatterv(communicator, x, dim, sizes):
    distributed.all_reduce(x)
    return x.split(sizes)[distributed.get_rank()]


def run_rank(rank, folder):
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
    init_distributed_environment(2, rank, f"file://{folder}/ranks", rank, "gloo")
    x = torch.randn(TOKENS[rank], 256, generator=torch.Generator().manual_seed(rank))
    counts = {"num_tokens": len(x), "num_tokens_across_dp": torch.tensor(TOKENS)}
    for by_expert in False, True:
        config = engine_config(folder, dtype="float32", enable_expert_parallel=by_expert)
        parallel = config.parallel_config
        parallel.data_parallel_size, parallel.data_parallel_rank = 2, rank
        block = Block(config)
        assert block.experts.up.shape[:2] == ((4, 256) if by_expert else (8, 128))
        with set_forward_context(None, config, **counts), torch.inference_mode():
            y = block.model.model.layers[LAYER].mlp(x)
        assert relative_error(y.numpy(), cumoe.load(folder, LAYER)(x.numpy())) < 1e-5


def test_each_rank_gets_its_own_tokens_back(tmp_path):
    torch.multiprocessing.spawn(run_rank, (synthetic(tmp_path),), nprocs=2)
