"""The passes of kernels_cu/rowwise/activate_quantize.cu, which `activate` and `quantize` share."""

import math
from typing import Any, Literal

import numpy as np

from ...activations import Activation, parameters
from ...base.dtypes import E4M3, FP32, INT8, DType
from ...base.limits import MAX_ROWS, ceil_div
from ...formats import ELEMENTS, FP8_TENSOR, SCALES, Format, has_outer_scale
from ...groups import Groups
from ...interop.core.dlpack import Array
from ...qarray import QArray, Static
from ...runtime import device
from ...runtime.builder import launch
from ...runtime.compile import Kernel, cuda_kernel
from ...runtime.sources import struct
from . import strips
from .copy import contiguous, readable, row_groups, stacked
from .strips import CtaTiles, cta_tiles

_LANE_WIDTHS = (8, 16, 32, 64, 128, 256)
"""The blocks of one row that lanes of a warp can share."""

_STRIDING_CTAS = 4
"""For each SM, in a pass over the strips of live rows."""


Mode = Literal["store", "lanes", "tiles", "long_tiles", "measure", "encode", "encode_whole"]
"""What a pass does with its values: see the kernel."""


def codec_constants(format: Format) -> dict[str, DType]:
    """What names the codecs of a format in kernels_cu/common/codecs.cuh."""
    return {"code": format.code.dtype, "scale": SCALES[format.scale]}


def activation_params(activation: Activation) -> Any:
    """The `ActivationParams` of kernels_cu/common/activation.cuh."""
    fields = {
        name: (0, value) if isinstance(value, float) else (contiguous(value, FP32),)
        for name, value in parameters(activation).items()
    }
    return struct("ActivationParams")(**fields)


class Passes:
    """The live rows of `up`, or of an activation of `gate` and `up`, ready to be written out.

    An `out` may have gaps between its rows, and scales with any strides. Nothing is allocated
    unless the inputs' columns are strided.

    Attributes:
        powers: Round dynamic float32 scales up to powers of two, as the GEMM takes E8M0 ones.
    """

    powers = False

    def __init__(
        self, gate: Array | None, up: Array, activation: Activation, groups: Groups | None
    ) -> None:
        self.shape, self.dtype = up.shape, up.dtype
        self.kind, self.gated = activation.kind, gate is not None
        self.ctas = strips.cta_count(up.shape)
        self.params = params = struct("PassParams")(strips.extent(up.shape))
        params.up = strips.matrices(readable(up))
        if gate is not None:
            params.gate = strips.matrices(readable(gate))
        params.groups = row_groups(groups)
        params.activation = activation_params(activation)

    def store(self, out: Array) -> Array:
        self.params.out = strips.matrices(stacked(out))
        self._by_strips("store", FP8_TENSOR)
        return out

    def quantize(self, out: QArray, static: Static) -> QArray:
        format, scale = out.format, static
        self.params.out = strips.matrices(stacked(out.data))
        largest = format.code.largest
        if has_outer_scale(format):
            top = largest * ELEMENTS[format.scale].largest
            self._find_whole_scale(out.outer_scale, FP8_TENSOR, static, top)
            scale = None

        if scale is None and format.block[0] == 1 and format.block[1] in _LANE_WIDTHS:
            self._aim(out.scale, format, largest)
            self._by_strips("lanes", format, strips.block_width(format))
        elif scale is None and (cut := self._whole_tiles(format)):
            self._aim(out.scale, format, largest)
            self._by_tiles("long_tiles" if cut.may_take_rounds else "tiles", format, cut)
        elif format.block == (None, None) and format.scale == "float32":
            self._find_whole_scale(out.scale, format, scale, largest)
            self._by_strips("encode_whole", format)
        else:
            self._find_scales(out.scale, format, scale, largest)
            self._by_strips("encode", format, strips.block_width(format))
        return out

    def find_outer_scale(self, out: QArray, static: Static) -> None:
        """Fill `out.outer_scale` alone."""
        top = out.format.code.largest * ELEMENTS[out.format.scale].largest
        self._find_scales(out.outer_scale, FP8_TENSOR, static, top)

    def _whole_tiles(self, format: Format) -> CtaTiles | None:
        """The tiles, if each is a block and has the bytes of its codes to itself."""
        cut = cta_tiles(self.shape, format.block)
        return None if cut.split or cut.params.columns * format.bits % 8 else cut

    def _find_whole_scale(self, kept: Array, format: Format, given: Static, largest: float) -> None:
        """Have the next pass find each matrix's scale. It copies a static one, to save a launch."""
        whole = struct("WholeScale")()
        is_readable = isinstance(given, float) or (given is not None and given.dtype == FP32)
        if not is_readable or not self.ctas:
            self._find_scales(kept, format, given, largest)
            whole.given = strips.matrices(stacked(kept))
        else:
            whole.kept = strips.matrices(stacked(kept))
            whole.given, whole.value = self._given(given, kept.shape)
        self.params.whole = whole

    def _find_scales(self, scales: Array, format: Format, given: Static, largest: float) -> None:
        """Put the scales in memory, and aim the next pass at them."""
        self._aim(scales, format, largest)
        if given is not None:
            self._fill_scales(scales, format, given)
            return
        cut = cta_tiles(self.shape, format.block)
        if cut.split:
            self._fill_scales(scales, format, 0.0)
        self._by_tiles("measure", format, cut)

    def _fill_scales(self, scales: Array, format: Format, given: Array | float) -> None:
        *leading, rows, columns = scales.shape
        params = struct("FillScalesParams")(
            math.prod(leading), strips.divisor(rows), strips.divisor(columns)
        )
        params.scales = strips.matrices(stacked(scales))
        params.given, params.value = self._given(given, scales.shape)
        if format.block[0] == 1:
            params.groups = self.params.groups
        types = {"given": getattr(given, "dtype", FP32), "scale": SCALES[format.scale]}
        kernel = cuda_kernel("rowwise/fill_scales.cu", **types)
        ctas = ceil_div(strips.countable(scales.size, self.shape), strips.THREADS)
        launch(kernel, ctas, strips.THREADS, params)

    def _given(self, given: Array | float, shape: tuple[int, ...]) -> tuple[Any, float]:
        """A static scale as `Matrices` of `shape`, or else as a number."""
        if isinstance(given, float):
            return struct("Matrices")(), given
        return strips.matrices(stacked(given.broadcast_to(shape))), 0.0

    def _aim(self, scales: Array, format: Format, largest: float) -> None:
        """Name the scales of the next pass, and what they map an amax to."""
        self.params.scales = strips.blocks(stacked(scales), format.block[0])
        self.params.block_columns = strips.divisor(strips.block_width(format) or MAX_ROWS)
        self.params.unit = 1 / np.float32(largest)

    def _by_strips(self, mode: Mode, format: Format, width: int = 0) -> None:
        ctas, striding = self.ctas, self.params.groups.experts > 0
        kernel = self._kernel(mode, format, width, self.shape[-1], striding)
        if striding:
            ctas = min(ctas, _STRIDING_CTAS * device.multiprocessors(device.current()))
        launch(kernel, ctas, strips.THREADS, self.params)

    def _by_tiles(self, mode: Mode, format: Format, cut: CtaTiles) -> None:
        self.params.tiling = cut.params
        columns = math.gcd(self.shape[-1], cut.params.columns)
        kernel = self._kernel(mode, format, cut.strip_columns, columns)
        launch(kernel, cut.ctas, cut.threads, self.params)

    def _kernel(
        self, mode: Mode, format: Format, width: int, columns: int, striding: bool = False
    ) -> Kernel:
        """The block of `format` plays no part, and in measuring only whether its codes have NaN."""
        measured = {"code": E4M3 if format.code.has_nan else INT8}
        return cuda_kernel(
            "rowwise/activate_quantize.cu",
            input=self.dtype,
            activation=self.kind,
            gated=self.gated,
            mode=mode,
            **codec_constants(format) | (measured if mode == "measure" else {}),
            powers=self.powers,
            width=width,
            aligned=strips.is_aligned(columns, self.params.gate, self.params.up, self.params.out),
            striding=striding,
        )
