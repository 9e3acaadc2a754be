"""A layer's shared expert: two dense GEMMs, which `gpu.moe` fits among the routed experts'."""

from ..experts import Experts
from ..interop.core.dlpack import Array
from ..qarray import Operand
from ..runtime.builder import current_gpu, is_argument, launch_count
from .feed_forward import FeedForward
from .gemm import choice, config
from .gemm.config import Gemm, Tile
from .gemm.gemv import add_guest
from .gemm.launch import gemm
from .gemm.product import Product
from .gemm.schedule import Dependency, Schedule
from .matmul import clusters_at_once
from .rowwise.norm import normalize


class SharedExpert(FeedForward):
    """See `cumoe.reference.moe.SharedExpert`.

    Attributes:
        quantizes: Whether its GEMMs are GEMVs that quantize their own tokens.
    """

    def __init__(self, x: Array, expert: Experts, weights: Array | None, invariant: bool) -> None:
        super().__init__(expert, len(x), x.dtype)
        self.x, self.weights, self.invariant = x, weights, invariant
        self.out = self.output_buffer()
        if not len(x):
            return
        # A GEMV that quantizes its tokens is chosen as if they stayed in 16 bits.
        plain = [w.gemm(None, w.half_type(self.half), current_gpu()) for w in self.weight_sets]
        self._choose_tiles(plain)
        self.quantizes = self.needs_no_pass and len(x) <= config.FEW_ROWS
        if not self.quantizes:
            self._choose_tiles(list(self.gemms))

    def _choose_tiles(self, gemms: list[Gemm]) -> None:
        def choose(*own: Gemm) -> Tile:
            rows, is_one = len(self.x), len(own) == 1
            kind = {"is_batched": is_one, "is_dense": is_one, "favours_gemv": True}
            problem = choice.Problem(1, rows, rows, own, self.invariant, **kind)
            return choice.choose_tile(problem, current_gpu(), clusters_at_once)

        self.tiles = choose(*gemms[:-1]), choose(gemms[-1])
        self.use(*self.tiles)

    def launch_first(self, quantized: Operand | None = None) -> bool:
        """Launch gate and up, on `x` as it is or as the routed experts have `quantized` it.

        Returns whether they are launches of their own, and not the guest of the router's GEMV.
        """
        before, x = launch_count(), self.x
        if self.format is not None and not self.quantizes:
            is_shared = quantized is not None and self.fuses_input
            x = quantized if is_shared else self.quantized(x, self.experts.input_scale)
        quantized_to = self.format if self.quantizes else None
        x = self.multipliable(x, self.out)
        self._firsts = self.first_products(x, slot_weights=self.weights, quantized_to=quantized_to)
        is_ready = x is self.x and is_argument(x) and self.weights is None
        is_alone = launch_count() == before and len(self._firsts) == 1
        if is_ready and is_alone and self._add_guest(self.tiles[0], self._firsts[0], beside=True):
            return False
        for product in self._firsts:
            self._launch(self.tiles[0], product, waits=True)
        return True

    def launch_second(self, waits: bool) -> None:
        """Launch down. It need not wait if a GEMM of the routed experts came after the first."""
        before = launch_count()
        product = self.second_product(self._firsts, self.out, self.quantizes)
        waits = waits or launch_count() > before
        if waits or not self._add_guest(self.tiles[1], product, beside=False):
            self._launch(self.tiles[1], product, waits)
        if self.experts.output_norm is not None:
            normalize(self.out, self.experts.output_norm, self.out)

    def _add_guest(self, tile: Tile, product: Product, beside: bool) -> bool:
        return tile.is_gemv and not tile.invariant and add_guest(product, len(self.x), beside)

    def _launch(self, tile: Tile, product: Product, waits: bool) -> None:
        schedule = Schedule(tile, len(self.x)).as_batched(1, product.weights.rows)
        gemm(schedule, product, Dependency.ON_ALL if waits else Dependency.ON_NOTHING)

    def run(self) -> None:
        if len(self.x):
            self.launch_first()
            self.launch_second(waits=True)
