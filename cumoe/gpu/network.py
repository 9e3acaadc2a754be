"""The GEMMs of a layer, and the buffers between them."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..base.dtypes import BF16, FP16, FP32, HALVES, INT32, DType
from ..experts import Experts
from ..formats import FP8_GROUP
from ..groups import Groups
from ..qarray import storage
from ..runtime.architecture import Gpu
from .gemm import config as tiles
from .gemm.launch import Work
from .gemm.operands import Weights, check_pair, order_of, weight_types
from .ids import FEW_SLOTS
from .scratch import Matrix, Scratch


class Network(NamedTuple):
    """`firsts` is one GEMM, unless gate and up differ in their types or need their own tokens."""

    firsts: tuple[Weights, ...]
    second: Weights


_networks: WeakKeyDictionary[Experts, Network] = WeakKeyDictionary()


def network_of(experts: Experts) -> Network:
    """Checked and described once for each packed `Experts`."""
    if (network := _networks.get(experts)) is not None:
        return network
    gate = [] if experts.gate is None else [(experts.gate, experts.gate_bias)]
    firsts = (*gate, (experts.up, experts.up_bias))
    second = experts.down, experts.down_bias
    for w, _ in (*firsts, second):
        check_pair("moe", "the activations and weights", experts.act_format or BF16, storage(w))
    types = {weight_types(w) for w, _ in firsts}
    if {t.weight for t in types} == set(HALVES):
        raise TypeError("moe: gate and up are bfloat16 and float16; convert one to the other")
    fused = len(types) == 1 and all(order_of(w) is None for w, _ in firsts)
    gemms = (Weights(firsts),) if fused else tuple(Weights((first,)) for first in firsts)
    network = _networks[experts] = Network(gemms, Weights((second,)))
    return network


def _is_dynamic_by_row(experts: Experts) -> bool:
    static = experts.input_scale is not None or experts.hidden_scale is not None
    return experts.act_format is not None and experts.act_format.block[0] == 1 and not static


class Buffers:
    """The layout of a workspace, and so the passes of a call. Any routing of the tokens fits.

    Attributes:
        takes_input, takes_hidden: Whether the GEMMs multiply those in `act_format`.
        planless: Whether they read the ids, and quantize their own tokens.
        requantizes: Whether the first GEMM writes `quantized_hidden` itself.
        input_type, hidden_type: What they multiply otherwise.
        hidden: In that type, or in float32 if that is FP16, which a product may overflow.
        narrowed_hidden, factors: It in FP16, and what each slot's row was divided by.

    A buffer that the call does not need has no rows.
    """

    def __init__(
        self,
        scratch: Scratch,
        experts: Experts,
        gpu: Gpu,
        tokens: int,
        k: int,
        dtype: DType,
        invariant: bool,
    ) -> None:
        firsts, second = network_of(experts)
        format, slots, count = experts.act_format, tokens * k, len(experts)
        (hidden, inner), half = second.shape, BF16 if format else dtype
        shapes = ((each.types, each.shape[1]) for each in (*firsts, second))
        thin_rows = tiles.thin_rows(tokens, invariant, gpu, *shapes)
        thin = thin_rows > 0
        widens = thin and not invariant
        self.takes_input = all(first.takes(format, gpu, widens) for first in firsts)
        self.takes_hidden = second.takes(format, gpu, widens)
        self.input_type = firsts[0].half_type(firsts[-1].half_type(half))
        self.hidden_type = half = second.half_type(half)
        source = format if format and self.takes_input else self.input_type
        self.second = second.by(format if format and self.takes_hidden else half)

        gemms = (*(first.by(source) for first in firsts), self.second)
        problem = tiles.Problem(count, slots, tokens, gemms, thin_rows, invariant)
        self.work = Work(scratch, gpu, tiles.choose_tile(problem, gpu), slots, count, len(gemms))
        rounds = self.takes_input and self.takes_hidden and _is_dynamic_by_row(experts)
        self.planless = (
            thin
            and slots <= FEW_SLOTS
            and len(firsts) == 1
            and firsts[0].order is second.order is None
            and (format is None or rounds)
        )
        self.requantizes = (
            format == FP8_GROUP
            and self.takes_hidden
            and experts.hidden_scale is None
            and len(firsts) == 1
            and not thin
        )

        self._scratch, self._experts = scratch, count
        self.rows, self.slots = scratch.take(4 * slots), scratch.take(4 * slots)
        self.loading = scratch.take(4 * self.work.blocks * self.planless)
        self.ranges = scratch.take(4 * (count + 1)), scratch.take(4 * (count + 1))
        self.live_rows = self.ranges[1] + 4 * count
        self.quantized_input = Matrix(scratch, tokens if format else 0, hidden, format or half)
        self.quantized_hidden = Matrix(scratch, slots if format else 0, inner, format or half)
        safe = FP32 if half == FP16 else half
        self.hidden = Matrix(scratch, 0 if self.requantizes else slots, inner, safe)
        self.narrowed_hidden = Matrix(scratch, (half == FP16) * slots, inner, half)
        self.factors = scratch.take(4 * self.narrowed_hidden.rows)
        self.y = Matrix(scratch, slots, hidden, half)
        self.gate = Matrix(scratch, slots if len(firsts) == 2 else 0, inner, safe)
        reorders = any(first.order is not None for first in firsts)
        self.reordered_input = Matrix(scratch, reorders * slots, hidden, self.input_type)
        self.reordered_hidden = Matrix(scratch, (second.order is not None) * slots, inner, half)

    def groups(self) -> Groups:
        return Groups(*(self._scratch.array(at, (self._experts,), INT32) for at in self.ranges))

    def live(self) -> Groups:
        """One group with the rows of all experts."""
        ends = (at + INT32.itemsize * self._experts for at in self.ranges)
        return Groups(*(self._scratch.array(at, (1,), INT32) for at in ends))
