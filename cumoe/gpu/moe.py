"""`moe`: plan, the two GEMMs and combine, with passes between them where a format needs any."""

from bisect import bisect_left
from itertools import product, starmap

from ..base.dtypes import BF16, FP32, HALVES, DType
from ..experts import Experts
from ..formats import FP8_GROUP, shares_scales
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..interop.core.spans import address
from ..qarray import Operand, Packed, QArray, WrongLayout
from ..reference import moe as reference
from ..reference.combine import Addend
from ..runtime.builder import (
    BUFFER_ALIGNMENT,
    building,
    current_gpu,
    empty,
    launch_count,
    use_workspace,
)
from .combine import combine
from .feed_forward import FeedForward, layer_gemms, spare_rows
from .gemm import choice, config
from .gemm.choice import Problem
from .gemm.config import Tile
from .gemm.launch import gemm
from .gemm.operands import codes
from .gemm.product import Product
from .gemm.schedule import Dependency, Planless, Schedule
from .ids import FEW_SLOTS, Ids
from .matmul import clusters_at_once
from .plan import plan_layer
from .rowwise.copy import contiguous
from .rowwise.mask import mask_rows
from .rowwise.norm import normalize_outputs
from .shared_expert import SharedExpert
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
    shared: reference.SharedExpert | None = None,
) -> Array:
    """See `cumoe.reference.moe`."""
    if isinstance(x, Packed):
        raise WrongLayout("x", Packed.unpacked)
    if (x_type := BF16 if isinstance(x, QArray) else x.dtype) not in HALVES:
        raise TypeError(f"moe: on a GPU, x is {x_type}; convert it to bfloat16 or float16")
    assert isinstance(shared, SharedExpert | None)
    if not out.size:
        layer_gemms(experts)  # which checks the formats
        return out
    ids, weights = contiguous(ids), contiguous(weights)
    local = Ids(ids, ids.shape, len(experts), expert_offset, expert_map)
    layer = _Layer(experts, local, x_type, batch_invariant)
    y = layer.expert_outputs(x, weights if experts.weight_on_input else None, shared)
    if workspace is not None and not use_workspace(workspace):
        raise ValueError(
            f"moe: workspace has {workspace.size} bytes, but ids of {list(local.shape)} need "
            f"{workspace_size(experts, *local.shape, x_type)}; see cumoe.workspace_size"
        )
    on_output = None if experts.weight_on_input else weights
    identities = (x, ids, weights, identity) if identity else None
    return combine(y, layer.slot_rows, on_output, out, addend, identities, early=True)


def shared_expert(
    x: Array, expert: Experts, weights: Array | None, invariant: bool
) -> reference.SharedExpert:
    """See `cumoe.reference.moe.shared_expert`."""
    return SharedExpert(x, expert, weights, invariant)


def workspace_size(experts: Experts, tokens: int, k: int, x_dtype: DType) -> int:
    """See `cumoe.workspace_size`. The largest batch of some tile needs the most."""

    def size(dtype: DType, invariant: bool) -> int:
        def tile(count: int) -> Tile:
            return _problem_and_tile(FeedForward(experts, count * k, dtype), count, invariant)[1]

        def up_to(count: int) -> int:
            with building() as builder:
                layer = _Layer(experts, Ids(None, (count, k), len(experts)), dtype, invariant)
                layer.expert_outputs(empty((count, experts.up.shape[2]), dtype))
            fewer = bisect_left(range(1, count), True, key=lambda n: tile(n) == layer.schedule.tile)
            return max(builder.buffer_bytes, up_to(fewer) if fewer else 0)

        return up_to(max(tokens, 1)) + BUFFER_ALIGNMENT

    return max(starmap(size, product({x_dtype, BF16}, (False, True))))


def _problem_and_tile(layer: FeedForward, tokens: int, invariant: bool) -> tuple[Problem, Tile]:
    problem = Problem(len(layer.experts), layer.rows, tokens, layer.gemms, invariant)
    return problem, choice.choose_tile(problem, current_gpu(), clusters_at_once)


class _Layer(FeedForward):
    """The kernels from a layer's input to its experts' outputs. Any routing of the tokens fits.

    Attributes:
        planless: Whether the GEMMs read the ids themselves, and quantize their own tokens.
        slot_rows, slots: The `rows` and `slots` of the plan.
    """

    def __init__(self, experts: Experts, ids: Ids, dtype: DType, invariant: bool) -> None:
        count, (tokens, k) = len(experts), ids.shape
        super().__init__(experts, tokens * k, dtype)
        problem, tile = _problem_and_tile(self, tokens, invariant)
        self.use(tile, tile)
        is_unbroken = self.format is None or self.quantizes_hidden  # by a quantizer between GEMMs
        # Only a GEMM that gathers its tokens counts its tiles, and act-order gathers them for it.
        may_hand_off = self.firsts[0].order is None and is_unbroken
        self.first_tiles = choice.handoff_tiles(tile, problem, current_gpu()) if may_hand_off else 0
        self.schedule = Schedule(tile, self.rows).with_list(
            count, len(problem.gemms), self.first_tiles
        )
        self.ids, self.slot_rows, self.slots = ids, integers(tokens, k), integers(self.rows)
        self.planless = self.needs_no_pass and self.rows <= 2 * FEW_SLOTS
        if self.planless:
            self.schedule.planless = Planless(ids, self.slot_rows, integers(self.schedule.ctas))
        else:
            starts, counts = integers(count + 1), integers(count + 1)
            self.groups = Groups(starts[:count], counts[:count])
            self.live = Groups(starts[count:], counts[count:])

    def expert_outputs(
        self, x: Operand, input_weights: Array | None = None, shared: SharedExpert | None = None
    ) -> Array:
        """Each row's output, `[T * k, H]`. It runs any `shared` expert too."""
        y, input_weights = self.output_buffer(), contiguous(input_weights, FP32)
        quantized_to = self.format if self.planless and not isinstance(x, QArray) else None
        source = self.multipliable(x, y) if self.planless else self._plan(x, y)
        firsts = self.first_products(
            source,
            k=self.ids.shape[1],
            slots=self.slots,
            slot_weights=input_weights,
            quantized_to=quantized_to,
        )

        is_alike = shared is not None and x is shared.x and shared.format == self.format
        quantized = source if is_alike and self.fuses_input and not self.planless else None
        self._launch_gemms(firsts, y, shared, quantized)
        if self.experts.output_norm is not None:
            normalize_outputs(y, self.experts.output_norm, self.ids, self.slot_rows)
        return y

    def _launch_gemms(
        self,
        firsts: list[Product],
        y: Array,
        shared: SharedExpert | None,
        quantized: Operand | None,
    ) -> None:
        """Those of a shared expert run beside others, where these leave the GPU partly idle.

        Its first runs beside the router, or else beside the start of the routed experts' first. Its
        second runs on the SMs which that leaves first. But a planless layer's second GEMV is there
        already, and then it follows that.
        """
        has_waited = shared is not None and shared.launch_first(quantized)
        dependency = (
            Dependency.ON_NOTHING
            if has_waited and not self.schedule.tile.is_gemv
            else Dependency.ON_ALL
        )
        for first in firsts:
            gemm(self.schedule, first, dependency)
            dependency = Dependency.ON_TOKENS
        if shared is not None and not self.schedule.tile.is_gemv:
            shared.launch_second(waits=False)
        before = launch_count()
        second = self.second_product(firsts, y, self.planless)
        reads_y = address(codes(firsts[0].tokens.rows)) == address(y)
        if self.first_tiles and launch_count() == before and not reads_y:
            assert firsts[0].epilogue.gather, "the second GEMM would wait for ever"
            dependency = Dependency.ON_ROWS
        gemm(self.schedule, second, dependency)
        if shared is not None and self.schedule.tile.is_gemv:
            shared.launch_second(waits=False)

    def _plan(self, x: Operand, y: Array) -> Operand:
        """Sort the slots. Returns what the first GEMMs read."""
        quantizes = self.fuses_input and not isinstance(x, QArray)
        source = rows_buffer(x.shape, FP8_GROUP) if quantizes else self._quantized(x, y)
        is_short = self.schedule.tile.rows <= config.NARROW.rows
        assert self.groups is not None
        plan_layer(
            self.ids,
            self.slot_rows,
            self.slots,
            self.groups,
            self.schedule.tile_list,
            quantize=(x, source, self.powers) if quantizes else None,
            head_start=self.firsts[0].head_start() if is_short else None,
        )
        return source

    def _quantized(self, x: Operand, y: Array) -> Operand:
        if self.format is not None and not isinstance(x, QArray):
            static = self.experts.input_scale
            if shares_scales(self.format, static is not None) and len(x) > 1:
                x = mask_rows(x, self.ids, spare_rows(y, len(x), x.dtype))
            x = self.quantized(x, static)
        return self.multipliable(x, y)
