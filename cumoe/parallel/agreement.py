"""The check that the ranks' parts make one layer. All ranks see the same facts, so all raise."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.dtypes import FP32
from ..base.values import Value, move
from ..experts import Experts
from ..formats import Format
from ..interop.core.dlpack import Array, is_array
from ..layer import MoE, routed_experts
from ..qarray import Operand, storage
from .engines import Engine

_WHOLE_PARTS = (
    "shared_gate",
    "routed_shared",
    "input_proj",
    "input_norm",
    "sum_norm",
    "output_proj",
    "output_norm",
)


class _Part(NamedTuple):
    """What a rank tells the others: the `facts` that must be equal, and what it `holds`, by id."""

    facts: dict[str, Any]
    holds: Array
    width: int
    has_down_bias: bool


def agree(engine: Engine, local: MoE, tensor_parallel: int, **options: Any) -> Array:
    """Compare the ranks' parts and options. Returns `bool [ids, ranks]`: who holds each expert."""
    experts = local.experts
    facts = {"tensor_parallel": tensor_parallel, **options, **_facts(local, tensor_parallel > 1)}
    own = _Part(facts, _held(local), experts.up.shape[1], experts.down_bias is not None)
    parts = engine._gather("builds a layer", own)
    for rank, part in enumerate(parts):
        for name, first in parts[0].facts.items():
            if part.facts[name] != first:
                raise ValueError(
                    f"ParallelMoE: the ranks disagree on {name}: rank 0 has {first}, "
                    f"but rank {rank} has {part.facts[name]}"
                )
    holds = np.stack([part.holds for part in parts], 1)
    _check_cover(holds[: routed_experts(local)], parts, tensor_parallel)
    return holds


def _held(local: MoE) -> Array:
    """`bool [ids]`. No rank holds an identity expert, or a shared one."""
    places = np.arange(len(local.router)) - local.expert_offset
    if local.expert_map is not None:
        others = len(local.router) - routed_experts(local)
        places = np.append(move(local.expert_map, "cpu"), [-1] * others)
    return (places >= 0) & (places < len(local.experts))


def _facts(local: MoE, sliced: bool) -> dict[str, Any]:
    experts, router, shared = local.experts, local.router, local.shared
    shared_facts = {} if shared is None else _expert_facts(shared, sliced=False)
    return {
        "H": router.weight.shape[1],
        "the number of experts": len(router),
        "identity_experts": local.identity_experts,
        "batch_invariant": bool(local.batch_invariant),
        **_expert_facts(experts, sliced),
        **{f"the router's {name}": _summary(value) for name, value in router._fields.items()},
        "the shared expert's shape": None if shared is None else list(shared.up.shape),
        **{f"{name}, in the shared expert": fact for name, fact in shared_facts.items()},
        "the shared expert's output_norm": shared and _summary(shared.output_norm),
        **{name: _summary(getattr(local, name)) for name in _WHOLE_PARTS},
    }


def _expert_facts(experts: Experts, sliced: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for name in ("gate", "up", "down"):
        facts[f"the format of {name}"] = _format(getattr(experts, name), sliced)
    facts["the activation"] = experts.activation.kind
    for name in ("act_format", "input_scale", "hidden_scale", "weight_on_input"):
        facts[name] = _summary(getattr(experts, name))
    norm = experts.output_norm  # whose weights may be those of this rank's experts
    facts["the experts' output_norm"] = norm and (norm.eps, norm.offset, bool(norm.weight_first))
    return facts


def _format(w: Operand | None, sliced: bool) -> str:
    """Slices that cut through blocks have finer ones than the others, so theirs do not count."""
    found = None if w is None else storage(w)
    if sliced and isinstance(found, Format):
        return f"{found.element} with {found.scale} scales"
    return str(found)


def _summary(value: Any) -> Any:
    if isinstance(value, Value):
        parts = move(value, "cpu")._fields
        return {name: _summary(part) for name, part in parts.items() if part is not None}
    if not is_array(value):
        return value
    return f"an array with checksum {zlib.crc32(move(value, 'cpu').astype(FP32).tobytes()):08x}"


def _check_cover(holds: Array, parts: Sequence[_Part], tensor_parallel: int) -> None:
    """Each expert must be there once, as `tensor_parallel` slices."""
    first_width = sum(part.width for part in parts if part.holds[0])
    for expert, row in enumerate(holds):
        ranks = np.flatnonzero(row).tolist()
        if len(ranks) != tensor_parallel:
            raise ValueError(
                f"ParallelMoE: expert {expert} is on ranks {ranks}, but with tensor_parallel="
                f"{tensor_parallel} it must be on exactly {tensor_parallel}; give each rank its "
                "own Share"
            )
        if (width := sum(parts[rank].width for rank in ranks)) != first_width:
            raise ValueError(
                f"ParallelMoE: the ranks disagree on I: expert 0 has {first_width}, but expert "
                f"{expert} has {width}, on ranks {ranks}"
            )
        if len(biased := [rank for rank in ranks if parts[rank].has_down_bias]) > 1:
            raise ValueError(
                f"ParallelMoE: ranks {biased} would each add the down_bias of expert {expert}; "
                "give it to one of them"
            )
