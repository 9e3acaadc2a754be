"""What vLLM calls to prepare and to run the routed experts of one layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

import cumoe

from ...base.limits import round_up
from ...checkpoints.schemes import Scheme
from ...qarray import storage
from . import input_scales
from .activations import INTERLEAVED
from .refusals import naming
from .weights import check_loaded, experts_of, free_repacked, mark_unloaded

logger = init_logger("vllm.cumoe")


class CumoeMethod(FusedMoEMethodBase):
    """Goes in front of a stock method, which still makes the parameters that vLLM loads and shards.

    Attributes:
        experts: What runs, once the weights are loaded.
    """

    is_monolithic = False  # vLLM routes
    topk_indices_dtype = torch.int32
    skip_forward_padding = has_unpadded_output = False
    supports_eplb = supports_pre_processed_weights = False

    experts: cumoe.Experts | None = None
    _scheme: Scheme | None
    _activation: cumoe.Activation

    @staticmethod
    def take_over(
        method: Any, scheme: Scheme | None, activation: cumoe.Activation
    ) -> "CumoeMethod":
        """Its class keeps its name, by which vLLM's loaders tell how a checkpoint is laid out."""
        stock = type(method)
        method.__class__ = type(stock.__name__, (CumoeMethod, stock), {})
        method._scheme, method._activation = scheme, activation
        assert isinstance(method, CumoeMethod)
        return method

    @property
    def _is_interleaved(self) -> bool:
        return bool(self.moe.activation.value == INTERLEAVED)

    def maybe_roundup_sizes(self, hidden: int, width: int, *_: Any) -> tuple[int, int]:
        """cumoe needs no padding, but GPT-OSS's loader gives each rank whole blocks of MXFP4."""
        is_mxfp4 = self._scheme is not None and self._scheme.format == cumoe.MXFP4
        return hidden, round_up(width, 32) if is_mxfp4 and self._is_interleaved else width

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        super().create_weights(layer, **sizes)
        if self._scheme is not None and self._scheme.input_scale is not None:
            input_scales.add_parameters(layer, self._scheme.input_scale.suffix)
        if get_current_vllm_config().load_config.load_format != "dummy":
            mark_unloaded(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's kernels read one."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this at start-up, and again after each reload of the weights."""
        with naming(layer):
            check_loaded(layer)
            experts = experts_of(
                {name: x.data for name, x in layer.named_parameters(recurse=False)},
                self._scheme,
                activation=self._activation,
                width=self.moe.intermediate_size_per_partition,
                gated=self.moe.is_act_and_mul,
                interleaved=self._is_interleaved,
                has_bias=self.moe.has_bias,
                weight_on_input=layer.apply_router_weight_on_input,
            )
        free_repacked(layer, experts)
        if self.experts is not None:
            cumoe.reload(self.experts, experts)  # in place, since CUDA graphs hold its addresses
            return
        self.experts, self._batch_invariant = experts, bool(envs.VLLM_BATCH_INVARIANT)
        if (device := next(layer.parameters()).device).type != "cpu":
            self._warm_up(layer, device)
        logger.info_once(
            "cumoe %s runs the routed experts: %s weights, %s activations",
            cumoe.__version__,
            str(storage(experts.up)),
            str(experts.act_format or "unquantized"),
        )

    def _warm_up(self, layer: Any, device: torch.device) -> None:
        """Compiles the kernels of every batch that the scheduler can make."""
        config, zeros = self.moe, partial(torch.zeros, device=device)
        # Those ranks pool their tokens. Sequence parallelism rounds up each one's number.
        tokens = round_up(config.max_num_tokens, config.sp_size) * config.dp_size * config.pcp_size
        k = config.experts_per_token + layer.expert_map_manager.num_fused_shared_experts
        x = zeros((tokens, config.hidden_dim), dtype=config.in_dtype)
        cumoe.warm_up(partial(self.apply, layer), x, zeros((tokens, k)), zeros((tokens, k)))

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Any:
        """The other keywords offer the shared experts, which vLLM runs itself if we do not."""
        assert self.experts is not None
        # Whichever router the model has, the types and strides are those that were warmed up.
        return cumoe.moe(
            x.contiguous(),
            self.experts,
            topk_ids.int().contiguous(),
            topk_weights.float().contiguous(),
            expert_map=layer.expert_map,
            batch_invariant=self._batch_invariant,
        )
