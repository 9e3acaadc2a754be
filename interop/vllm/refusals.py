"""The settings that cumoe cannot honour. Each is refused before a weight is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import CompilationMode

from . import SWITCH

ALL_TO_ALL = "allgather_reducescatter"

PREPARED = (
    "ipc_cache",
    "model_share",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
)
"""The load formats that bring weights as another engine has laid them out for its kernels."""


def check_settings(config: Any) -> None:
    """Those of a `VllmConfig` that would replace, move or feed the experts behind cumoe's back."""
    parallel, kernels, offload = config.parallel_config, config.kernel_config, config.offload_config
    overrides, load_format = config.model_config.quantization_config, config.load_config.load_format
    is_compiled = config.compilation_config.mode != CompilationMode.NONE
    _refuse(
        {
            "load balancing of experts (--enable-eplb)": parallel.enable_eplb,
            f"--all2all-backend {parallel.all2all_backend} (use {ALL_TO_ALL})": (
                parallel.all2all_backend != ALL_TO_ALL
            ),
            f"--moe-backend {kernels.moe_backend}": kernels.moe_backend != "auto",
            "--monokernel": kernels.monokernel,
            f"--load-format {load_format}": load_format in PREPARED,
            "offloading of weights (--cpu-offload-gb, --offload-group-size)": (
                offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
            ),
            "quantizing experts at start-up (write a checkpoint with `cumoe quantize`)": (
                overrides is not None and overrides.moe is not None
            ),
            # On a GPU, vLLM hides the experts from the compiler inside an operator.
            "compilation on a CPU (pass --enforce-eager)": (
                is_compiled and config.device_config.device_type == "cpu"
            ),
        }
    )


def check_layer(layer: Any) -> None:
    """What the settings mean for one `RoutedExperts`."""
    name, config = layer.layer_name, layer.moe_config
    _refuse(
        {
            f"LoRA on {name} (leave the experts out of --lora-target-modules)": (
                config.is_lora_enabled
            ),
            f"the model's own choice of {config.moe_backend} for {name}": (
                config.moe_backend != "auto"
            ),
        }
    )


@contextmanager
def naming(layer: Any) -> Iterator[None]:
    """Errors within it say which layer cumoe cannot run."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"cumoe cannot run {layer.layer_name}: {error}") from error


def _refuse(features: dict[str, Any]) -> None:
    if asked := [feature for feature, is_asked in features.items() if is_asked]:
        raise ValueError(
            f"cumoe does not support {', nor '.join(asked)}; unset {SWITCH} for vLLM's own kernels"
        )
