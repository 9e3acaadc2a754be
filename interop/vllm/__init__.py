"""A vLLM plug-in: with `CUMOE_VLLM=1`, the routed experts run on cumoe. See docs/vllm.md.

hooks         where cumoe enters vLLM
refusals      the settings and models that stop the server
method        what vLLM calls to prepare and to run a layer's experts
schemes       the `Scheme` of a layer's parameters
input_scales  static scales of activations that vLLM would drop
activations   vLLM's names for activation functions
weights       a layer's parameters as `Experts`, held once
"""

import os
from importlib.metadata import version

__all__ = ["register"]

SWITCH = "CUMOE_VLLM"
VLLM_VERSION = "0.36.0"


def register() -> None:
    """The entry point, which vLLM calls in each of its processes whenever cumoe is installed."""
    switch = os.environ.get(SWITCH) or "0"
    if switch == "0":
        return
    if switch != "1":
        raise ValueError(f"{SWITCH} is {switch!r}, but must be 1 or 0")
    if (installed := version("vllm")).partition("+")[0] != VLLM_VERSION:
        raise ValueError(
            f"cumoe hooks into the internals of vLLM {VLLM_VERSION}, and this is {installed}; "
            f"install vllm=={VLLM_VERSION}, or unset {SWITCH}"
        )
    from .hooks import install

    install()
