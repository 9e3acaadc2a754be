"""`output_router_logits`, for blocks that have no router module for transformers to watch."""

from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.utils.output_capturing import OutputRecorder, _active_collector

import cumoe

_RECORD_PROBABILITIES = ("DiffusionGemmaTextExperts", "Gemma4TextExperts")
"""The blocks in whose models the "logits" have been through the softmax."""


class RouterLogits(Module):
    """From a block's bare logits to what its own router would have given, which is recorded."""

    def __init__(self, layer: cumoe.MoE, replaces: Module) -> None:
        super().__init__()
        router = layer.router
        self._scale, self._softcap = router.logit_scale, router.softcap
        self._as_probabilities = type(replaces).__name__ in _RECORD_PROBABILITIES
        # transformers records none of shared experts, nor of a layer that routes by token id.
        self._columns = len(layer.experts if layer.routed_shared else router)
        self._is_recorded = router.table is None

    def are_wanted(self) -> bool:
        """transformers installs its hooks when any output is first asked for, and leaves them."""
        is_watched = self._is_recorded and len(self._forward_hooks) > 0
        return is_watched and "router_logits" in (_active_collector.get() or ())

    def forward(self, logits: Tensor) -> Tensor:
        logits = logits.flatten(0, -2)[:, : self._columns] * self._scale
        if self._softcap is not None:
            logits = (logits / self._softcap).tanh() * self._softcap
        return logits.softmax(-1) if self._as_probabilities else logits


def record_router_logits(model: PreTrainedModel) -> None:
    """Tell transformers where to find them. This holds for its classes, so it is done once."""
    ours = OutputRecorder(RouterLogits)
    for part in model.modules():
        outputs = getattr(part, "_can_record_outputs", None) or {}
        theirs = outputs.get("router_logits")
        recorders = theirs if isinstance(theirs, list) else [theirs]
        if theirs is not None and ours not in recorders:
            outputs["router_logits"] = [*recorders, ours]
