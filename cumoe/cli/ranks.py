"""`cumoe run --expert-parallel` and `--tensor-parallel`, under `mpiexec`. Rank 0 reports."""

import socket
import time
from argparse import Namespace
from functools import partial

import numpy as np

from ..base.values import check_device, move
from ..interop.core.dlpack import import_cupy
from ..parallel import Engine, ParallelMoE, Share, connect
from ..parallel.engines import shares_a_gpu
from ..shares import part
from . import accuracy, machine
from .models import checkpoint_or_demo, random_ids
from .report import say
from .tokens import Tokens

ALL = object()
"""What `--tensor-parallel` stands for with no number."""


def run_on_ranks(args: Namespace, tokens: Tokens) -> None:
    """Run a layer on all ranks, and compare its output with that of one process."""
    replicated = not args.expert_parallel
    with connect("mpi", timeout=None) as world:  # One rank's download may take much longer.
        group, device = _group_size(args, world.size), _use_device(world, args.device)
        source = checkpoint_or_demo(args, device)
        read = partial(source.open, device=device, format=args.format, act_format=args.act_format)
        local = read(share=Share(world.rank, world.size, tensor_parallel=group))
        x = tokens.first(tokens.count or args.tokens, local, device)
        ids = random_ids(local, x)
        mine = slice(None) if replicated else part(len(x), world.size, world.rank)
        own = x[mine]

        name = "nccl" if all(world.gather(device != "cpu")) and not shares_a_gpu(world) else "mpi"
        with connect(name) as engine:
            layer = ParallelMoE(
                local, engine, tensor_parallel=group, replicated=replicated, dtype=x.dtype
            )
            outputs = engine.gather(move(layer(own, ids[mine]), "cpu"))
            start = time.perf_counter()
            move(layer(own, ids[mine]), "cpu")
            seconds = max(engine.gather(time.perf_counter() - start))

        count, inner, _ = local.experts.up.shape
        held = f"{local.expert_offset}-{local.expert_offset + count - 1}"
        ranks = world.gather(
            f"{world.rank}: experts {held}, {inner} columns of I, {len(own)} tokens"
        )
        devices = world.gather(machine.describe(device))
    if world.rank == 0:
        say("Engine", f"{name.upper()}, with {world.size} rank{'s' if world.size > 1 else ''}")
        say("Device", *dict.fromkeys(devices))
        say("Layer", source.name, repr(whole := read()))
        say("Ranks", *ranks)
        say("Time", f"{seconds * 1e3:.3f} ms (the second call, with its copy to the host)")
        y = outputs[0] if replicated else np.concatenate(outputs)
        bound = accuracy.bound(whole.experts.act_format)
        want = move(whole(x, ids), "cpu")
        accuracy.check("Error", y, want, bound, f"one process on {len(y)} tokens")


def _group_size(args: Namespace, ranks: int) -> int:
    """The ranks that slice each expert."""
    if not args.expert_parallel:
        if args.tensor_parallel not in (ALL, ranks):
            raise ValueError(
                f"run: --tensor-parallel is {args.tensor_parallel}, but there are {ranks} ranks; "
                "leave the number out, or add --expert-parallel"
            )
        return ranks
    if args.tensor_parallel is ALL:
        raise ValueError(
            "run: beside --expert-parallel, say how many ranks slice each expert, as in "
            "--tensor-parallel 2"
        )
    return 1 if args.tensor_parallel is None else int(args.tensor_parallel)


def _use_device(world: Engine, device: str | None) -> str:
    """Make this rank's GPU current. Unless one is named, a host's ranks take its GPUs in turn."""
    hosts = world.gather(socket.gethostname())
    device, _ = machine.choose(device)
    if (index := check_device(device)) is None:
        return device
    cuda = import_cupy().cuda
    if device == "cuda":
        index = hosts[: world.rank].count(hosts[world.rank]) % cuda.runtime.getDeviceCount()
    cuda.Device(index).use()
    return f"cuda:{index}"
