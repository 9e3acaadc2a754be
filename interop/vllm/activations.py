"""vLLM's names for activation functions."""

from dataclasses import replace
from typing import Any

from ...activations import GEGLU, GEGLU_TANH, RELU2, SWIGLU, Activation
from ...checkpoints.config import Config
from ...checkpoints.families.keys import Keys
from ...checkpoints.families.rules import gpt_oss_swiglu

INTERLEAVED = "swigluoai"
"""The one activation whose gate and up alternate by row, as GPT-OSS stores them."""

# With the parameters that vLLM assumes where a model gives none.
ACTIVATIONS = {
    "silu": SWIGLU,
    "gelu": GEGLU,
    "gelu_tanh": GEGLU_TANH,
    "relu2": RELU2,
    "situ": Activation("swiglu_softcap"),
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


def activation_of(config: Any, published: Config) -> Activation:
    """That of a `FusedMoEConfig`. A parameter that the function lacks is refused.

    vLLM's GPT-OSS does not pass its parameters on, so they come from the `published` config.
    """
    name = config.activation.value.removesuffix("_no_mul")  # the same function, with no gate
    if name == INTERLEAVED:
        function = gpt_oss_swiglu(Keys(published.values, published.where))
    elif name in ACTIVATIONS:
        function = ACTIVATIONS[name]
    else:
        raise ValueError(f"cumoe has no activation like vLLM's {config.activation.value!r}")
    values = [(own, getattr(config, field)) for field, own in PARAMETERS.items()]
    return replace(function, **{own: value for own, value in values if value is not None})
