"""What the runners share. SGLang's records are read by their attributes, so any like them serve.

Records gain fields from one release to the next. So a runner names the fields that it knows, and
any other that is set is refused.
"""

import reprlib
from collections.abc import Collection
from dataclasses import MISSING, fields
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...layouts import checks
from ..core.dlpack import Array
from ..dropin.arguments import optional

RANKS = ["moe_tp_size", "moe_tp_rank", "moe_ep_size", "moe_ep_rank"]

# The fields that every runner knows, with their defaults. `MISSING` makes one required.
_TOKENS = {"hidden_states": MISSING, "topk_output": MISSING}
_ROUTING = {"topk_ids": MISSING, "topk_weights": MISSING, "router_logits": None}
_CONFIG = {"activation": MISSING, "is_gated": True, "routed_scaling_factor": None}

_IDLE = {
    # The same tokens and routing in another form.
    *("format", "hidden_states_pre_quant", "packed_topk_ids"),
    # What the tensors tell of the layer too, and where it came from.
    *("num_experts", "num_local_experts", "num_fused_shared_experts", "top_k", "params_dtype"),
    *("hidden_size", "intermediate_size_per_partition", "gate_up_interleaved"),
    *("layer", "layer_id", "routing_method_type", "runner_backend"),
    # A permission, a request that is always met, and a detail of `no_combine`, which is refused.
    *("inplace", "silu_mul_keep_fp32", "no_combine_keep_router_weight"),
}
"""The fields of `dispatch_output` and `runner_config` that no result depends on."""


class CombineInput(NamedTuple):
    """A runner's result."""

    hidden_states: Array


def read_tokens(dispatch_output: Any, *extras: str) -> tuple[Any, Any]:
    """`dispatch_output`, of which the runner also uses `extras`, and its routing."""
    tokens = _read("dispatch_output", dispatch_output, _TOKENS | dict.fromkeys(extras))
    routing = tokens.topk_output
    if hasattr(routing, "to_standard"):  # it has put off routing until now
        routing = routing.to_standard()
    return tokens, _read("topk_output", routing, _ROUTING)


def read_info(quant_info: Any, kind: type) -> Any:
    """`quant_info`, with the fields of the dataclass `kind`. Those with defaults may be absent."""
    return _read("quant_info", quant_info, {f.name: f.default for f in fields(kind)}, ())


def read_config(runner_config: Any, activations: Collection[Any], *extras: str) -> Any:
    """`runner_config`, whose activation and `is_gated` must be a pair in `activations`."""
    config = _read("runner_config", runner_config, _CONFIG | dict.fromkeys([*extras, *RANKS]))
    if (key := (config.activation, config.is_gated)) not in activations:
        raise ValueError(
            f"runner_config's activation and is_gated are {key}, "
            f"but must be {checks.one_of(activations)}"
        )
    return config


def _read(name: str, record: Any, known: dict[str, Any], idle: Any = _IDLE) -> Any:
    """The `known` fields, or their defaults, once no other is set that is not `idle`."""
    values = {field: getattr(record, field, default) for field, default in known.items()}
    if missing := [field for field, value in values.items() if value is MISSING]:
        raise TypeError(f"{name} is a {type(record).__name__}, which has no {missing[0]}")
    for field in sorted({*dir(record)}.difference(known, idle)):
        if not field.startswith("_") and _is_set(record, field):
            raise ValueError(
                f"{name}.{field} is {reprlib.repr(getattr(record, field))}, but must be "
                "None or its default of False, since this runner does not support it"
            )
    return SimpleNamespace(**values)


def _is_set(record: Any, field: str) -> bool:
    value = getattr(record, field, None)
    if value is False:  # which turns something off, if the class has it on
        return getattr(type(record), field, None) is True
    is_method = getattr(value, "__self__", None) is record
    return not is_method and optional(value) is not None
