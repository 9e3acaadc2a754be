"""`cumoe run --expert-parallel` and `--tensor-parallel`, under `mpiexec`. Rank 0 reports."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .. import checks
from ..checkpoints import load, moe_layers
from ..formats import BF16, FP8_BLOCK, FP8_GROUP, FP16, FP32, Format
from ..interop.dlpack import import_cupy
from ..layer import MoE
from ..parallel import Engine, ParallelMoE, Share, connect, cut
from ..parallel.engines import shares_a_gpu
from ..qarray import storage
from ..shares import part
from ..values import check_device, move
from . import accuracy, demo, machine
from .report import say
from .run import run

ALL = object()
"""What `--tensor-parallel` stands for with no number."""


@dataclass(frozen=True)
class _Model:
    """The layer that the command line names."""

    checkpoint: str | None
    layer: int | None
    format: Format | None
    act_format: Format | Literal["checkpoint"] | None

    def open(self, device: str, share: Share | None) -> MoE:
        format, act_format = self.format, self.act_format
        if self.checkpoint is not None:
            first = min(moe_layers(self.checkpoint), default=0)
            layer = first if self.layer is None else self.layer
            options: dict[str, Any] = {"format": format, "act_format": act_format, "share": share}
            return load(self.checkpoint, layer, device=device, **options)
        if self.layer is not None:
            raise ValueError("run: --layer picks a layer of a checkpoint, so name one too")
        if isinstance(act_format, str):
            act_format = None if format else FP8_GROUP
        size = demo.CPU_SIZE if check_device(device) is None else demo.FULL_SIZE
        whole = demo.deepseek_layer(*size, device, format or FP8_BLOCK, act_format)
        return whole if share is None else cut(whole, share)


def run_on_ranks(
    expert_parallel: bool,
    tensor_parallel: object,
    tokens: int,
    device: str | None,
    **model: Any,
) -> None:
    """`run`, on all ranks if either kind of parallelism is asked for."""
    if not expert_parallel and tensor_parallel is None:
        return run(tokens=tokens, device=device, **model)
    checks.integer("run", "--tokens", tokens, 1)
    with connect("mpi") as world:
        group = _group_size(expert_parallel, tensor_parallel, world.size)
        device = _use_device(world, device)
        on_gpus = all(world.gather(device != "cpu"))
        name = "nccl" if on_gpus and not shares_a_gpu(world) else "mpi"
        with connect(name) as engine:
            report = say if engine.rank == 0 else lambda *_: None
            report("Engine", f"{name.upper()}, with {engine.size} ranks")
            report("Device", *dict.fromkeys(engine.gather(machine.describe(device))))
            _run(engine, _Model(**model), group, not expert_parallel, tokens, device, report)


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
    model: _Model,
    group: int,
    replicated: bool,
    tokens: int,
    device: str,
    report: Callable[..., None],
) -> None:
    local = model.open(device, Share(engine.rank, engine.size, tensor_parallel=group))
    dtype = FP16 if local.router.weight.dtype == FP16 else BF16
    layer = ParallelMoE(local, engine, tensor_parallel=group, replicated=replicated, dtype=dtype)
    experts = local.experts
    count, inner, hidden = experts.up.shape
    x = np.random.default_rng(0).standard_normal((tokens, hidden), FP32).astype(dtype)
    own = move(x if replicated else x[part(tokens, engine.size, engine.rank)], device)
    report(
        "Layer",
        model.checkpoint or "DeepSeek-shaped, with random weights",
        f"top {local.router.k} of {len(local.router)} experts; H = {hidden}",
        f"{storage(experts.up)} weights, {experts.act_format or 'unquantized'} activations",
    )
    ids = f"{local.expert_offset}-{local.expert_offset + count - 1}"
    line = f"{engine.rank}: experts {ids}, {inner} columns of I, {len(own)} tokens"
    report("Ranks", *engine.gather(line))

    with np.errstate(all="ignore"):  # the check reports a NaN
        y = move(layer(own), "cpu")
        outputs = engine.gather(y)
        start = time.perf_counter()
        move(layer(own), "cpu")
        seconds = max(engine.gather(time.perf_counter() - start))
        report("Time", f"{seconds * 1e3:.3f} ms (the second call, with its copy to the host)")
        if engine.rank == 0:
            whole = model.open(device, None)
            want = move(whole(move(x, device)), "cpu")
            accuracy.check_ranks(whole, y if replicated else np.concatenate(outputs), want)
