"""The parameters of a vLLM layer as `Experts`, held once. This needs torch, but not vLLM.

The parameters are the checkpoint's tensors, stacked over this rank's experts and cut to its share
of their width. Those of gate and up are joined, and named `w13_*`; those of down are `w2_*`.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ...activations import Activation
from ...base.values import arrays
from ...checkpoints.linear import ALL_ROWS
from ...checkpoints.schemes import Scheme, settle_inputs
from ...checkpoints.schemes.scheme import Parts
from ...experts import Experts
from ...qarray import Operand

_PREFIXES = "w13_", "w2_"
_MARK = b"unloaded"


def experts_of(
    parameters: Mapping[str, Tensor],
    scheme: Scheme | None,
    *,
    activation: Activation,
    width: int,
    gated: bool = True,
    interleaved: bool = False,
    has_bias: bool = False,
    weight_on_input: bool = False,
) -> Experts:
    """Views of the parameters where the kernels can read them, and packed copies of the rest."""
    first, second = (
        {name.removeprefix(prefix): x for name, x in parameters.items() if name.startswith(prefix)}
        for prefix in _PREFIXES
    )
    halves = np.s_[0::2, 1::2] if interleaved else np.s_[:width, width:]
    rows, no_gate = (halves, []) if gated else (ALL_ROWS, [None])
    gate, up = no_gate + _matrices(first, scheme, rows)
    [down] = _matrices(second, scheme, ALL_ROWS)
    gate_bias, up_bias = no_gate + _biases(first, has_bias, rows)
    [down_bias] = _biases(second, has_bias, ALL_ROWS)
    return Experts(
        gate,
        up,
        down,
        activation=activation,
        gate_bias=gate_bias,
        up_bias=up_bias,
        down_bias=down_bias,
        weight_on_input=weight_on_input,
        **(_inputs(first, second, scheme, weight_on_input) if scheme else {}),
    )


def _matrices(parts: Parts, scheme: Scheme | None, rows: tuple[slice, ...]) -> list[Operand]:
    if scheme is None:
        return [parts["weight"][:, own] for own in rows]
    return [matrix.packed() for matrix in scheme.read.assemble(parts, rows=rows)]


def _biases(parts: Parts, is_required: bool, rows: tuple[slice, ...]) -> list[Any]:
    """vLLM gives GPTQ a bias of zeros in place of none, which is dropped."""
    bias = parts.get("bias")
    if bias is None and is_required:
        raise ValueError("its experts have biases, which vLLM does not load in this scheme")
    if bias is None or not (is_required or bias.any()):
        return [None] * len(rows)
    return [bias[:, own] for own in rows]


def _inputs(first: Parts, second: Parts, scheme: Scheme, is_weighted: bool) -> dict[str, Any]:
    """The keywords of `Experts` for the format of both GEMMs' inputs, and any static scales."""
    static, stored = scheme.input_scale, [None, None]
    # Llama 4's were calibrated on weighted tokens, and we quantize before the weighting.
    if static is not None and not is_weighted:
        loaded = [parts[static.suffix].float().cpu().numpy() for parts in (first, second)]
        if any(np.isnan(scales).any() for scales in loaded):
            raise ValueError(f"vLLM's loader found no {static.suffix} for some of its experts")
        stored = [static.convert(scales) for scales in loaded]
    act_format, scales = settle_inputs(scheme.act_format, *stored)
    if scales is None:
        return {"act_format": act_format}
    device = next(iter(first.values())).device
    input_scale, hidden_scale = (torch.tensor(scale, device=device) for scale in scales)
    return {"act_format": act_format, "input_scale": input_scale, "hidden_scale": hidden_scale}


def mark_unloaded(layer: torch.nn.Module) -> None:
    """vLLM skips quantized tensors whose names it does not know, and leaves their memory as it was.

    So each expert's codes start as a mark, which `check_loaded` must not find.
    """
    for start in _starts(layer):
        start.copy_(start.new_tensor(list(_MARK)))


def check_loaded(layer: torch.nn.Module) -> None:
    if any((start == start.new_tensor(list(_MARK))).all(1).any() for start in _starts(layer)):
        raise ValueError("vLLM's loader found no weights for some of its experts in the checkpoint")


def _starts(layer: torch.nn.Module) -> Iterator[Tensor]:
    """The first bytes of each expert, in the largest parameter of each GEMM."""
    for prefix in _PREFIXES:
        own = (x.data for name, x in layer.named_parameters() if name.startswith(prefix))
        codes = max(own, key=lambda x: x.nbytes)
        yield codes.view(len(codes), -1).view(torch.uint8)[:, : len(_MARK)]


def free_repacked(layer: torch.nn.Module, experts: Experts) -> None:
    """Empty each parameter whose memory `experts` does not read.

    The others stay as they are, so whatever is loaded into them takes effect at once.
    """
    read = {x.untyped_storage().data_ptr() for x in arrays(experts)}
    for name, parameter in layer.named_parameters(recurse=False):
        if name.startswith(_PREFIXES) and parameter.untyped_storage().data_ptr() not in read:
            parameter.data = parameter.data.new_empty(0)
            parameter.weight_loader = _refuse_weights


def _refuse_weights(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "cumoe has repacked these experts, so `load_weights` cannot write to them; use vLLM's "
        "`reload_weights` or a weight transfer engine, with VLLM_RELOAD_MODE=layerwise"
    )
