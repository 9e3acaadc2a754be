"""`moe`: plan, the two GEMMs and combine, with passes between them where a format needs any."""

from dataclasses import replace
from itertools import product
from typing import Any

from ..activations import IDENTITY
from ..base.dtypes import BF16, FP16, FP32, HALVES, DType
from ..experts import Experts, as_scalar
from ..formats import FP8_GROUP, Format, shares_scales
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..qarray import Operand, Packed, QArray, WrongLayout, storage
from ..reference.combine import Addend
from ..runtime.builder import BUFFER_ALIGNMENT, building, current_gpu, empty, use_workspace
from .activate import activate
from .combine import combine
from .gemm import config
from .gemm.launch import Planless, Schedule, gemm
from .gemm.operands import Tokens, Weights, check_pair, is_plain
from .ids import FEW_SLOTS, Ids
from .matmul import as_tokens, clusters_at_once
from .plan import plan_layer
from .quantize import dequantize, quantize
from .rowwise.copy import contiguous
from .rowwise.mask import mask_rows
from .rowwise.norm import normalize_outputs
from .rowwise.reorder import reorder
from .workspace import integers, rows_buffer


def moe(
    x: Operand,
    experts: Experts,
    ids: Array,
    weights: Array,
    out: Array,
    batch_invariant: bool,
    expert_offset: int = 0,
    expert_map: Array | None = None,
    workspace: Array | None = None,
    addend: Addend | None = None,
    identity: range = range(0),
) -> Array:
    """See `cumoe.reference.moe`."""
    if isinstance(x, Packed):
        raise WrongLayout("x", Packed.unpacked)
    if (x_type := BF16 if isinstance(x, QArray) else x.dtype) not in HALVES:
        raise TypeError(f"moe: on a GPU, x is {x_type}; convert it to bfloat16 or float16")
    gemms = layer_gemms(experts)
    if not out.size:
        return out
    ids, weights = contiguous(ids), contiguous(weights)
    local = Ids(ids, ids.shape, len(experts), expert_offset, expert_map)
    layer = _Layer(experts, gemms, local, x_type, batch_invariant)
    y = layer.expert_outputs(x, weights if experts.weight_on_input else None)
    if workspace is not None and not use_workspace(workspace):
        raise ValueError(
            f"moe: workspace has {workspace.size} bytes, but ids of {list(local.shape)} need "
            f"{workspace_size(experts, *local.shape, x_type)}; see cumoe.workspace_size"
        )
    on_output = None if experts.weight_on_input else weights
    identities = (x, ids, weights, identity) if identity else None
    return combine(y, layer.rows, on_output, out, addend, identities, early=True)


def shared_expert(x: Array, expert: Experts, weights: Array | None, invariant: bool) -> Array:
    """See `cumoe.reference.moe.shared_expert`. With one expert, token `t` has row `t`."""
    gemms, ids = layer_gemms(expert), Ids(None, (len(x), 1), 1)
    if not len(x):
        return x
    return _Layer(expert, gemms, ids, x.dtype, invariant).expert_outputs(x, weights)


def workspace_size(experts: Experts, tokens: int, k: int, x_dtype: DType) -> int:
    """See `cumoe.workspace_size`. A GEMV may need a buffer that larger batches do without."""
    gemms = layer_gemms(experts)

    def size(count: int, dtype: DType, invariant: bool) -> int:
        with building() as builder:
            ids = Ids(None, (count, k), len(experts))
            x = empty((count, experts.up.shape[2]), dtype)
            _Layer(experts, gemms, ids, dtype, invariant).expert_outputs(x, None)
        return builder.buffer_bytes + BUFFER_ALIGNMENT

    few = product(range(1, min(tokens, config.FEW_ROWS) + 1), (False, True))
    calls = product([(max(tokens, 1), False), *few], {x_dtype, BF16})
    return max(size(count, dtype, invariant) for (count, invariant), dtype in calls)


def layer_gemms(experts: Experts) -> tuple[Weights, ...]:
    """Gate and up, then down. The first two are one GEMM, unless they need different kernels."""
    gate = [] if experts.gate is None else [(experts.gate, experts.gate_bias)]
    firsts = (*gate, (experts.up, experts.up_bias))
    second = experts.down, experts.down_bias
    for w, _ in (*firsts, second):
        check_pair("moe", "the activations and weights", experts.act_format or BF16, storage(w))
    *apart, down = map(Weights, (*firsts, second))
    is_alike = all(w.types == apart[0].types and w.order is None for w in apart)
    return (Weights(*firsts), down) if is_alike else (*apart, down)


class _Layer:
    """The kernels from a layer's input to its experts' outputs. Any routing of the tokens fits.

    Attributes:
        half: The 16-bit type that quantized weights are decoded to, where they are.
        powers: Whether the scales of `act_format` are powers of two.
        is_fusable: Whether the plan and the first GEMM can quantize to it, as `FP8_GROUP`.
        takes_input, takes_hidden: Whether the GEMMs multiply those in `act_format`.
        planless: Whether they read the ids themselves, and quantize their own tokens.
        rows, slots: Those of the plan.
        groups, live: Its rows by expert, and all of them as one group.
    """

    def __init__(
        self, experts: Experts, gemms: tuple[Weights, ...], ids: Ids, dtype: DType, invariant: bool
    ) -> None:
        *self.firsts, self.second = gemms
        self.experts, self.ids, self.format = experts, ids, experts.act_format
        self.half = BF16 if self.format else dtype
        self.powers = self.format is not None and self.format.scale == "e8m0"
        self.is_fusable = self.format in (FP8_GROUP, replace(FP8_GROUP, scale="e8m0"))
        gpu, count, (tokens, k) = current_gpu(), len(experts), ids.shape

        # Gate and up read the same tokens, so if either cannot take them in `format`, neither does.
        is_shared = all(w.takes(self.format, gpu, widens=False) for w in self.firsts)
        formats = *[self.format if is_shared else None] * len(self.firsts), self.format
        described = tuple(
            w.gemm(format, w.half_type(self.half), gpu)
            for w, format in zip(gemms, formats, strict=True)
        )
        problem = config.Problem(count, tokens * k, tokens, described, invariant)
        tile = config.choose_tile(problem, gpu, clusters_at_once)
        self.schedule = Schedule(gpu, tile, tokens * k, count, len(gemms))
        takes = [w.takes(self.format, gpu, tile.widens) for w in gemms]
        self.takes_input, self.takes_hidden = all(takes[:-1]), takes[-1]

        is_dynamic = experts.input_scale is None and experts.hidden_scale is None
        rounds = self.format is None or (all(takes) and is_dynamic and self.format.block[0] == 1)
        is_simple = len(gemms) == 2 and all(w.order is None for w in gemms)
        self.planless = tile.is_gemv and tokens * k <= FEW_SLOTS and is_simple and rounds

        self.rows, self.slots = integers(tokens, k), integers(tokens * k)
        starts, counts = integers(count + 1), integers(count + 1)
        self.groups = Groups(starts[:count], counts[:count])
        self.live = Groups(starts[count:], counts[count:])

    def expert_outputs(self, x: Operand, input_weights: Array | None) -> Array:
        """Each row's output, `[T * k, H]`. FP16 is too short for one, so float32 stands in."""
        y = self._rows_for(self.second.shape[0], self.second.half_type(self.half))
        spare = replace(y[: len(x)], dtype=BF16, strides=(y.strides[0], BF16.itemsize))
        input_weights = contiguous(input_weights, FP32)
        hidden = self._first_gemms(*self._plan(x, spare), input_weights)
        self._second_gemm(hidden, y)
        if self.experts.output_norm is not None:
            normalize_outputs(y, self.experts.output_norm, self.ids, self.rows)
        return y

    def _rows_for(self, columns: int, storage: Format | DType) -> Any:
        return rows_buffer((self.slots.size, columns), FP32 if storage == FP16 else storage)

    def _plan(self, x: Operand, spare: Array) -> tuple[Operand, Format | None]:
        """Sort the slots. Returns what the first GEMM reads, and what it must quantize that to."""
        format = None if isinstance(x, QArray) else self.format
        if self.planless:
            self.schedule.planless = Planless(self.ids, self.rows, integers(self.schedule.ctas))
            return self._multipliable(x, spare), format
        in_plan = format is not None and self.is_fusable and self.takes_input
        in_plan = in_plan and self.experts.input_scale is None
        source = rows_buffer(x.shape, FP8_GROUP) if in_plan else self._quantized(x, format, spare)
        is_short = self.schedule.tile.rows <= config.NARROW.rows
        plan_layer(
            self.ids,
            self.rows,
            self.slots,
            self.groups,
            self.schedule.tile_list,
            quantize=(x, source, self.powers) if in_plan else None,
            head_start=self.firsts[0].head_start() if is_short else None,
        )
        return source, None

    def _quantized(self, x: Operand, format: Format | None, spare: Array) -> Operand:
        if format is not None and not isinstance(x, QArray):
            static = self.experts.input_scale
            if shares_scales(format, static is not None) and len(x) > 1:
                x = mask_rows(x, self.ids, replace(spare, dtype=x.dtype))
            x = quantize(x, rows_buffer(x.shape, format), as_scalar(static))
        return self._multipliable(x, spare)

    def _multipliable(self, x: Operand, spare: Array) -> Operand:
        """`x`, dequantized unless it is in a format that the first GEMMs take."""
        if isinstance(x, QArray) and not (
            x.format == self.format and self.takes_input and is_plain(x)
        ):
            return dequantize(x, spare)
        return x

    def _first_gemms(self, x: Operand, rounded: Format | None, weights: Array | None) -> Operand:
        """The hidden values: the activation of gate and up."""
        fused, experts, k = len(self.firsts) == 1, self.experts, self.ids.shape[1]
        quantizes = self.is_fusable and self.takes_hidden and experts.hidden_scale is None
        quantizes = quantizes and fused and not self.schedule.tile.is_gemv
        kind = FP8_GROUP if quantizes else self.second.half_type(self.half)
        outputs = [self._rows_for(w.shape[0], kind) for w in self.firsts]
        for index, (w, out) in enumerate(zip(self.firsts, outputs, strict=True)):
            half = w.half_type(self.half if isinstance(x, QArray) else x.dtype)
            if w.order is None:
                tokens = as_tokens(x, half)._replace(k=k)
            else:
                rows = rows_buffer((self.slots.size, w.shape[1]), half)
                tokens = Tokens(reorder(x, w.order, self.groups, slots=self.slots, k=k, out=rows))
            tokens = tokens._replace(slots=self.slots, slot_weights=weights, rounded=rounded)
            activation = experts.activation if fused else IDENTITY
            gemm(self.schedule, index, tokens, w, out, activation, self.powers)
        if not fused:
            gate, up = (None, *outputs)[-2:]
            activate(gate, up, experts.activation, up, groups=self.groups)
        return outputs[-1]

    def _second_gemm(self, hidden: Operand, y: Array) -> None:
        w, format = self.second, None if isinstance(hidden, QArray) else self.format
        if format is not None and not self.planless:
            static = as_scalar(self.experts.hidden_scale)
            q = quantize(hidden, rows_buffer(hidden.shape, format), static, self.live)
            hidden = q if self.takes_hidden else dequantize(q, hidden, self.live)
        tokens = as_tokens(hidden, w.half_type(self.half), None if self.planless else self.live)
        if w.order is not None:
            rows = rows_buffer(hidden.shape, storage(tokens.rows))
            tokens = tokens._replace(rows=reorder(tokens.rows, w.order, self.groups, out=rows))
        tokens = tokens._replace(rounded=format if self.planless else None)
        gemm(self.schedule, len(self.firsts), tokens, w, y, IDENTITY, self.powers)
