"""A rank's share of a layer that is in memory."""

from dataclasses import replace

from ..base import checks
from ..base.values import device_name, first_array, map_arrays
from ..checkpoints.slicing import slice_experts
from ..experts import Experts
from ..interop.core import dlpack
from ..layer import MoE, check_share, routed_experts
from ..shares import Share, ids_of, placement_of

_WEIGHTS = ("gate", "up", "down")
_BIASES = ("gate_bias", "up_bias", "down_bias")


def cut(layer: MoE, share: Share) -> MoE:
    """What `load(..., share=share)` gives, from a whole layer. The share's weights are copied."""
    checks.instance("cut", "layer", layer, MoE)
    checks.instance("cut", "share", share, Share)
    check_share("cut", layer, share.tensor_parallel)
    count = routed_experts(layer)
    if len(layer.experts) != count or layer.expert_map is not None:
        raise ValueError(f"cut: layer is a share already, but must hold all {count} experts by id")
    device = device_name(dlpack.device_of(first_array(layer)))
    experts = _cut_experts(layer.experts.to("cpu"), share).to(device)
    return replace(layer, experts=experts, **placement_of(share, count, device))


def _cut_experts(whole: Experts, share: Share) -> Experts:
    ids = ids_of(share, len(whole))
    stacks = whole.down, whole.gate, whole.up
    *biases, activation = (
        map_arrays(lambda x: x[ids], getattr(whole, name)) for name in (*_BIASES, "activation")
    )
    experts = (iter([None if w is None else w[e] for w in stacks]) for e in ids)
    weights, biases = slice_experts(len(ids), experts, biases, share)
    parts = dict(zip(_WEIGHTS + _BIASES, weights + biases, strict=True))
    norm = map_arrays(lambda x: x[ids] if x.ndim == 2 else x, whole.output_norm)
    return replace(whole, activation=activation, output_norm=norm, **parts)  # type: ignore[arg-type]
