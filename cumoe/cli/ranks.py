"""`cumoe run --expert-parallel` and `--tensor-parallel`, under `mpiexec`. Rank 0 reports."""

import socket
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from ..base import checks
from ..base.values import check_device, move
from ..formats import Format
from ..interop.core.dlpack import import_cupy
from ..layer import MoE
from ..parallel import Engine, ParallelMoE, Share, connect
from ..parallel.engines import shares_a_gpu
from ..qarray import storage
from ..shares import part
from . import accuracy, machine
from .models import random_tokens
from .report import say
from .run import run
from .sources import ActFormat, checkpoint_or_demo

ALL = object()
"""What `--tensor-parallel` stands for with no number."""


def run_on_ranks(
    expert_parallel: bool,
    tensor_parallel: object,
    checkpoint: str | None,
    layer: int | None,
    tokens: int,
    device: str | None,
    format: Format | None,
    act_format: ActFormat,
) -> None:
    """`run`, on all ranks if either kind of parallelism is asked for."""
    if not expert_parallel and tensor_parallel is None:
        return run(checkpoint, layer, tokens, device, format, act_format)
    checks.integer("run", "--tokens", tokens, 1)
    with connect("mpi") as world:
        group = _group_size(expert_parallel, tensor_parallel, world.size)
        device = _use_device(world, device)
        source = checkpoint_or_demo(checkpoint, layer, device)
        read = partial(source.open, device=device, format=format, act_format=act_format)
        on_gpus = all(world.gather(device != "cpu"))
        name = "nccl" if on_gpus and not shares_a_gpu(world) else "mpi"
        with connect(name) as engine:
            ranks = "1 rank" if engine.size == 1 else f"{engine.size} ranks"
            _report(engine, "Engine", f"{name.upper()}, with {ranks}")
            _report(engine, "Device", *dict.fromkeys(engine.gather(machine.describe(device))))
            _run(engine, source.name, read, group, not expert_parallel, tokens, device)


def _report(engine: Engine, label: str, *lines: str) -> None:
    if engine.rank == 0:
        say(label, *lines)


def _group_size(expert_parallel: bool, tensor_parallel: object, ranks: int) -> int:
    """The ranks that slice each expert."""
    if tensor_parallel is None:
        return 1
    if tensor_parallel is ALL:
        if expert_parallel:
            raise ValueError(
                "run: beside --expert-parallel, say how many ranks slice each expert, as in "
                "--tensor-parallel 2"
            )
        return ranks
    if not expert_parallel and tensor_parallel != ranks:
        raise ValueError(
            f"run: --tensor-parallel is {tensor_parallel}, but there are {ranks} ranks; leave the "
            "number out, or add --expert-parallel"
        )
    return checks.integer("run", "--tensor-parallel", tensor_parallel, 1)


def _use_device(world: Engine, device: str | None) -> str:
    """Make this rank's GPU current. Unless one is named, a host's ranks take its GPUs in turn."""
    hosts = world.gather(socket.gethostname())
    device = device or ("cpu" if machine.gpu_problems() else "cuda")
    if (index := check_device(device)) is None:
        return device
    cuda = import_cupy().cuda
    if device == "cuda":
        index = hosts[: world.rank].count(hosts[world.rank]) % cuda.runtime.getDeviceCount()
    cuda.Device(index).use()
    return f"cuda:{index}"


def _run(
    engine: Engine,
    name: str,
    read: Callable[..., MoE],
    group: int,
    replicated: bool,
    tokens: int,
    device: str,
) -> None:
    local = read(share=Share(engine.rank, engine.size, tensor_parallel=group))
    x = random_tokens(local, tokens, "cpu")
    layer = ParallelMoE(local, engine, tensor_parallel=group, replicated=replicated, dtype=x.dtype)
    experts = local.experts
    count, inner, hidden = experts.up.shape
    own = move(x if replicated else x[part(tokens, engine.size, engine.rank)], device)
    _report(
        engine,
        "Layer",
        name,
        f"top {local.router.k} of {len(local.router)} experts; H = {hidden}",
        f"{storage(experts.up)} weights, {experts.act_format or 'unquantized'} activations",
    )
    ids = f"{local.expert_offset}-{local.expert_offset + count - 1}"
    line = f"{engine.rank}: experts {ids}, {inner} columns of I, {len(own)} tokens"
    _report(engine, "Ranks", *engine.gather(line))

    with np.errstate(all="ignore"):  # the check reports a NaN
        y = move(layer(own), "cpu")
        outputs = engine.gather(y)
        start = time.perf_counter()
        move(layer(own), "cpu")
        seconds = max(engine.gather(time.perf_counter() - start))
        method = "the second call, with its copy to the host"
        _report(engine, "Time", f"{seconds * 1e3:.3f} ms ({method})")
        if engine.rank == 0:
            whole = read()
            want = move(whole(move(x, device)), "cpu")
            accuracy.check_ranks(whole, y if replicated else np.concatenate(outputs), want)
