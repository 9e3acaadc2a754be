"""vLLM's names for activation functions."""

from dataclasses import replace
from typing import Any

from ...activations import GEGLU, GEGLU_TANH, RELU2, SWIGLU, Activation

INTERLEAVED = "swigluoai"
"""The one activation whose gate and up alternate by row, as GPT-OSS stores them."""

# With the parameters that vLLM assumes where a model gives none.
ACTIVATIONS = {
    "silu": SWIGLU,
    "gelu": GEGLU,
    "gelu_tanh": GEGLU_TANH,
    "relu2": RELU2,
    "situ": Activation("swiglu_softcap"),
    INTERLEAVED: Activation("swiglu", alpha=1.702, beta=1, limit=7),
    "swigluoai_uninterleave": SWIGLU,
    "swiglustep": Activation("swiglu_step", limit=7),
}

# Each field of a `FusedMoEConfig` that sets a parameter.
PARAMETERS = {
    "swiglu_alpha": "alpha",
    "swiglu_beta": "beta",
    "swiglu_limit": "limit",
    "activation_situ_beta": "gate_limit",
    "activation_situ_linear_beta": "limit",
}


def activation_of(config: Any) -> Activation:
    """That of a `FusedMoEConfig`. A parameter that the function lacks is refused."""
    name = config.activation.value.removesuffix("_no_mul")  # the same function, with no gate
    if name not in ACTIVATIONS:
        raise ValueError(f"cumoe has no activation like vLLM's {config.activation.value!r}")
    values = [(own, getattr(config, field)) for field, own in PARAMETERS.items()]
    return replace(ACTIVATIONS[name], **{own: value for own, value in values if value is not None})
