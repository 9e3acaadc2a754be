"""Where cumoe enters vLLM. None of these names is public, which is why its version is pinned."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, partialmethod
from typing import Any
from unittest.mock import patch

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.layers.quantization.w4afp8 import W4AFP8Config
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from . import SWITCH
from .activations import activation_of
from .input_scales import keeping_mapper
from .method import CumoeMethod, logger
from .refusals import check_layer, check_settings, naming
from .schemes import config_of, scheme_of

_COMPRESSED = (
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe."
    "compressed_tensors_moe_"
)


@cache
def install() -> None:
    for owner, name, wrapper in (
        (RoutedExperts, "_get_quant_method", _quant_method),
        (BaseModelLoader, "create_model", _create_model),
        (W4AFP8Config, "get_checkpoint_weight_mapper", keeping_mapper),
    ):
        setattr(owner, name, partialmethod(wrapper, getattr(owner, name)))
    # vLLM's variables key its cache of compiled models. One compiled without cumoe may pad tokens.
    envs.environment_variables[SWITCH] = partial(os.getenv, SWITCH)
    # A direct reload writes into the parameters' memory, which is freed where cumoe repacks.
    os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")


def _quant_method(layer: Any, stock: Callable[..., Any], *arguments: Any) -> CumoeMethod:
    """The method that vLLM chooses for the checkpoint, with cumoe in place of its kernels."""
    config = get_current_vllm_config()
    check_settings(config)  # Some loaders build a model without `create_model`.
    check_layer(layer)
    with _no_kernel_has_to_fit():
        method = stock(layer, *arguments)
    with naming(layer):
        scheme = scheme_of(method, layer, config.model_config)
        activation = activation_of(method.moe, config_of(config.model_config))
        return CumoeMethod.take_over(method, scheme, activation)


@contextmanager
def _no_kernel_has_to_fit() -> Iterator[None]:
    """vLLM has a switch for this, which two methods of compressed-tensors do not heed.

    One always looks for a kernel. The other takes scales by row only if it has found Marlin.
    """
    marlin = WNA16MoEBackend.MARLIN, None
    with (
        skip_checkpoint_backend_selection(),
        patch(f"{_COMPRESSED}w4a8_fp8.select_w4a8_moe_backend", return_value=(None, None)),
        patch(f"{_COMPRESSED}wna16.select_wna16_moe_backend", return_value=marlin),
        patch(f"{_COMPRESSED}wna16.check_moe_marlin_supports_config", return_value=True),
    ):
        yield


def _create_model(
    loader: Any, stock: Callable[..., Any], vllm_config: Any, model_config: Any, prefix: str = ""
) -> Any:
    """Some of vLLM's models bring their own kernels, and never reach the other hook."""
    check_settings(vllm_config)
    model = stock(loader, vllm_config, model_config, prefix)
    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    is_whole = vllm_config.parallel_config.pipeline_parallel_size == 1
    is_draft = model_config is not vllm_config.model_config
    lacks_experts = not layers and model_config.is_moe and is_whole and not is_draft
    if lacks_experts or not all(isinstance(layer.quant_method, CumoeMethod) for layer in layers):
        raise ValueError(
            f"cumoe cannot run {type(model).__name__}, for which vLLM has expert kernels of its "
            f"own; unset {SWITCH}"
        )
    if not layers:
        logger.warning("cumoe runs no part of %s: it has no routed experts", type(model).__name__)
    return model
