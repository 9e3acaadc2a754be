"""Puts a `MoE` together from the tensors of one block."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.dtypes import FP32, INT32
from ..base.values import move
from ..experts import Experts
from ..interop.core.dlpack import Array
from ..layer import MoE, check_share
from ..norm import RMSNorm
from ..projection import Projection
from ..router import Router
from ..shares import WHOLE, Share, columns_of, ids_of, placement_of
from ..verbs.quantize import dequantize
from .block import Block
from .experts import check_types, place, read_activations, read_biases, read_weights
from .linear import Linear, Shape
from .parts import needed_parts
from .request import Request
from .schemes import read_linear

# transformers 5's own names, which it may save in place of a family's published ones.
ROUTERS = ("gate", "router")
BIASES = [f"{owner}e_score_correction_bias" for owner in ("gate.", "", "gate.moe_statics.")]


@dataclass(frozen=True)
class Assembly:
    """A block, and how it is to be read."""

    block: Block
    request: Request

    def moe(self) -> MoE:
        block, settings, share = self.block, self.block.settings, self.request.share or WHOLE
        self.check(share)
        count, device = settings.num_experts, self.request.device
        firsts = [projection.linears[0] for projection in block.routed]
        with block.tensors.reading(
            needed_parts(block.tensors, firsts, count, ids_of(share, count))
        ):
            layer = MoE(
                self.router().to(device),
                self.routed(share),
                shared=self.shared() if block.shared else None,
                shared_gate=move(self.shared_gate(), device),
                identity_experts=settings.identity_experts,
                routed_shared=settings.routed_shared > 0,
                input_norm=move(self.norm("input", settings.latent), device),
                sum_norm=move(self.norm("sum", settings.latent), device),
                output_norm=move(self.norm("output", settings.hidden), device),
                **self.projections(),
                **placement_of(share, count, device),
            )
        check_share("load", layer, share.tensor_parallel)
        return layer

    def check(self, share: Share) -> None:
        """Raises what can be known before a weight is downloaded, such as an unknown scheme."""
        block, settings = self.block, self.block.settings
        projections = block.routed + block.shared
        if self.request.format is None:
            check_types(projections)
        columns_of(share, settings.width)
        self.request.check_importance(settings)

    def floats(self, name: str, shape: Shape) -> Array:
        """A small tensor in float32, by one of the family's names."""
        module, _, suffix = self.block.place.name(name).rpartition(".")
        return Linear(self.block.tensors, module, (0, 0)).read_floats(suffix, shape)

    def norm(self, place: str, width: int, ids: list[int] | None = None) -> RMSNorm | None:
        """That at one of the places of `Family.norms`. Of one for each expert, those of `ids`."""
        settings = self.block.settings
        if place not in settings.norms:
            return None
        norm, eps = settings.norms[place]
        if norm.per_expert:
            weight = self.floats(norm.name, (settings.num_experts, width))[ids]
        else:
            weight = self.floats(norm.name, (width,))
        return RMSNorm(weight, eps=eps, offset=norm.offset, weight_first=norm.weight_first)

    def projections(self) -> dict[str, Any]:
        """The keywords of `MoE` for those into and out of latent experts."""
        block, settings, request = self.block, self.block.settings, self.request
        if not settings.is_projected:
            return {}

        def projection(name: str, shape: tuple[int, int]) -> Projection:
            module = block.place.name(name)
            dense = read_linear(block.tensors, module, block.method, shape, request.for_gpu)
            if not request.keeps_activations:
                dense = dense._replace(act_format=None, input_scale=None)
            bias, scale = move((dense.bias, dense.input_scale), request.device)
            weight = place(dense.weight, request)
            return Projection(weight, bias=bias, act_format=dense.act_format, input_scale=scale)

        inward, outward = block.family.latent
        return {
            "input_proj": projection(inward, (settings.latent, settings.hidden)),
            "output_proj": projection(outward, (settings.hidden, settings.latent)),
        }

    # The router.

    def router(self) -> Router:
        block, family, settings = self.block, self.block.family, self.block.settings
        name = block.first_of(family.router, *ROUTERS)
        linear = block.linear(name, (settings.outputs, settings.hidden))
        weight = self.scores(linear)
        arrays: dict[str, Any] = {"norm": self.norm("router", settings.hidden)}
        if family.table and block.has(family.table):
            arrays["table"] = self.table(family.table)
        elif family.bias and settings.has_bias:
            arrays["bias"] = self.correction_bias(block.first_of(family.bias, *BIASES))
        # DeepSeek-V4 and Inkling keep their correction bias where others have the linear layer's.
        if family.biases or (linear.has("bias") and family.bias != f"{name}.bias"):
            bias = linear.read_floats("bias", (settings.outputs,))
            arrays["linear_bias"] = bias if family.biases or bias.any() else None
        if family.expert_scale:
            is_one = block.tensors[block.place.name(family.expert_scale)].shape in [(), (1,)]
            scale = self.floats(family.expert_scale, (1 if is_one else settings.outputs,))
            arrays["expert_scale"] = np.resize(scale, settings.outputs)
        return Router(weight, settings.k, **arrays, **settings.routing)

    def scores(self, linear: Linear) -> Array:
        """The weight of the router or of a shared gate. It is small, so it is decoded.

        Float32 stays float32 on a GPU, since rounding it would change some tokens' experts.
        """
        if (scheme := self.block.scheme(linear)) is None:
            return linear.read_unquantized()
        return dequantize(scheme.read(linear))

    def correction_bias(self, name: str) -> Array:
        block, settings = self.block, self.block.settings
        count = settings.outputs - settings.routed_shared
        if len(block.tensors[block.place.name(name)].shape) == 2:  # ERNIE has a row for each set.
            own = block.family.expert_set
            bias = self.floats(name, (1 if own is None else 2, count))[own or 0]
        else:
            bias = self.floats(name, (count,))
        return np.concatenate([bias, np.full(settings.routed_shared, np.inf, FP32)])

    def table(self, name: str) -> Array:
        """The experts of each token id."""
        block, settings = self.block, self.block.settings
        module, _, suffix = block.place.name(name).rpartition(".")
        owner = Linear(block.tensors, module, (0, 0))
        ids = owner.read(suffix, (owner.matrix_shape(suffix)[0], settings.k), ["I32", "I64"])
        owner.refuse(suffix, (ids < 0) | (ids >= settings.num_experts), "an id of no expert")
        return ids.astype(INT32)

    # The experts.

    def routed(self, share: Share) -> Experts:
        block, family, settings = self.block, self.block.family, self.block.settings
        request, ids = self.request, ids_of(share, settings.num_experts)
        *biases, down_bias = read_biases(block.routed, ids, family.biases)
        if family.output_bias:  # The weights sum to 1, so each expert can add all of it.
            bias = np.tile(self.floats(family.output_bias, (settings.hidden,)), (len(ids), 1))
            down_bias = bias if down_bias is None else down_bias + bias
        is_quantized, is_weighted = block.method is not None, family.weight_on_input
        return Experts(
            **read_weights(block.routed, [*biases, down_bias], share, request, request.importance),
            **read_activations(block.routed, request, is_quantized, is_weighted),
            activation=settings.activation,
            weight_on_input=is_weighted,
            output_norm=move(self.norm("experts", settings.latent, ids), request.device),
        )

    def shared(self) -> Experts:
        block, settings, request = self.block, self.block.settings, self.request
        biases = read_biases(block.shared, range(len(block.shared[0].linears)), block.family.biases)
        return Experts(
            **read_weights(block.shared, biases, WHOLE, request, request.shared_importance),
            **read_activations(block.shared, request, block.method is not None, False),
            activation=settings.shared_activation,
            output_norm=move(self.norm("shared", settings.hidden), request.device),
        )

    def shared_gate(self) -> Array | None:
        block, shape = self.block, (1, self.block.settings.hidden)
        if block.settings.is_averaged:
            return np.zeros(shape, FP32)  # The sigmoid of 0 is exactly a half.
        if block.shared and block.family.shared_gate:
            return self.scores(block.linear(block.family.shared_gate, shape))
        return None
