"""What the runners share. SGLang's records are read by their attributes, so any like them serve."""

from typing import Any, NamedTuple

from ...base import checks
from ...base.dtypes import FP32
from ...verbs.boundary import verb
from ..core.dlpack import Array

_NEUTRAL = {
    "apply_router_weight_on_input": False,
    "no_combine": False,
    "gemm1_alpha": None,
    "gemm1_beta": None,
    "gemm1_clamp_limit": None,
    "swiglu_limit": None,
}
"""Settings of `runner_config` that would change a result, with the values that do not."""

_RANKS = ("moe_tp_size", "moe_tp_rank", "moe_ep_size", "moe_ep_rank")


class CombineInput(NamedTuple):
    """A runner's result."""

    hidden_states: Array


def check_config(call: str, runner_config: Any, settled: tuple[str, ...] = ()) -> None:
    """Refuse what a runner would otherwise ignore. Its quant info has `settled` some of that."""
    for name, neutral in _NEUTRAL.items():
        if name not in settled and (value := getattr(runner_config, name, neutral)) != neutral:
            raise ValueError(f"{call}: runner_config.{name} is {value!r}, but must be {neutral}")


def ranks_of(call: str, quant_info: Any, runner_config: Any) -> dict[str, Any]:
    """The keywords of `cutlass_fused_moe` that place this rank."""
    for name in _RANKS:
        own = getattr(quant_info, name)
        if (other := getattr(runner_config, name, own)) != own:
            raise ValueError(f"{call}: {name} is {own} in quant_info, but {other} in runner_config")
    return {name.removeprefix("moe_"): getattr(quant_info, name) for name in _RANKS}


def activation_key(call: str, runner_config: Any, known: Any) -> tuple[str, bool]:
    """The activation's name and whether it is gated, once they are among those `known`."""
    key = runner_config.activation, getattr(runner_config, "is_gated", True)
    if key not in known:
        raise ValueError(
            f"{call}: runner_config's activation and is_gated are {key}, "
            f"but must be {checks.one_of(known)}"
        )
    return key


def routing_of(dispatch_output: Any) -> Any:
    """The record with `topk_ids` and `topk_weights`. One that has put off routing does it now."""
    routing = dispatch_output.topk_output
    return routing if hasattr(routing, "topk_ids") else routing.to_standard()


def check_record(call: str, quant_info: Any, kind: type) -> None:
    if missing := [name for name in kind.__annotations__ if not hasattr(quant_info, name)]:
        raise TypeError(
            f"{call}: quant_info is a {type(quant_info).__name__} with no {missing[0]}, "
            f"but must be a {kind.__name__}"
        )


def times_factor(call: str, topk_weights: Array, factor: float | None) -> Array:
    """The router's weights with `routed_scaling_factor` in them."""
    if factor is None or checks.number(call, "routed_scaling_factor", factor) == 1:
        return topk_weights
    return _times(call, topk_weights, float(factor))


@verb
def _times(call: str, topk_weights: Array, factor: float) -> Array:
    return checks.array(call, "topk_weights", topk_weights).astype(FP32, copy=False) * factor
