"""The passes of kernels_cu/rowwise/activate_quantize.cu, which `activate` and `quantize` share."""

import math
from enum import IntEnum
from typing import Any

import numpy as np

from ...activations import KINDS
from ...base.dtypes import E4M3, FP32, DType
from ...base.limits import MAX_ROWS, ceil_div
from ...formats import (
    ELEMENTS,
    FP8_TENSOR,
    SCALES,
    Format,
    has_outer_scale,
)
from ...groups import Groups
from ...interop.core.dlpack import Array
from ...qarray import QArray, Static
from ...runtime import device
from ...runtime.builder import launch
from ...runtime.compile import Kernel, cuda_kernel
from ...runtime.sources import struct
from . import segments
from .copy import readable, row_groups, stacked
from .patches import Patches, patches

_RUN_WIDTHS = (8, 16, 32, 64, 128, 256)
"""The blocks of one row that lanes of a warp can share."""

_STRIDING_BLOCKS = 4
"""For each SM, in a pass over the segments of live rows."""


class Step(IntEnum):
    """What a pass does with its values: see the kernel."""

    STORE = 0
    RUNS = 1
    PATCHES = 2
    LONG_PATCHES = 3
    MEASURE = 4
    ENCODE = 5
    ENCODE_WHOLE = 6


def codec_constants(format: Format) -> dict[str, DType]:
    """What names the codecs of a format in kernels_cu/common/codecs.cuh."""
    return {"code": format.code.dtype, "scale": SCALES[format.scale]}


def pass_kernel(
    dtype: DType,
    kind: str,
    gated: bool,
    step: Step,
    format: Format,
    width: int,
    aligned: bool,
    striding: bool = False,
) -> Kernel:
    """The block of `format` plays no part, nor does its element where no codes are written."""
    constants = codec_constants(format) | ({"code": E4M3} if step == Step.MEASURE else {})
    return cuda_kernel(
        "rowwise/activate_quantize.cu",
        "activate_quantize",
        input=dtype,
        activation=KINDS.index(kind),
        gated=gated,
        mode=int(step),
        **constants,
        width=width,
        aligned=aligned,
        striding=striding,
    )


def fill_scales_kernel(given: DType, format: Format) -> Kernel:
    scale = SCALES[format.scale]
    return cuda_kernel("rowwise/fill_scales.cu", "fill_scales", given=given, scale=scale)


class Passes:
    """The live rows of `up`, or of an activation of `gate` and `up`, ready to be written out.

    `activation` is the `ActivationParams` of `kind`. An `out` may have gaps between its rows, and
    scales with any strides. Nothing is allocated unless the inputs' columns are strided.
    """

    def __init__(
        self,
        up: Array,
        groups: Groups | None,
        gate: Array | None = None,
        kind: str = "identity",
        activation: Any = None,
    ) -> None:
        self.shape, self.dtype, self.kind, self.gated = up.shape, up.dtype, kind, gate is not None
        self.blocks = segments.block_count(up.shape)
        self.params = params = struct("PassParams")(segments.extent(up.shape))
        params.up = segments.matrices(readable(up))
        if gate is not None:
            params.gate = segments.matrices(readable(gate))
        params.groups = row_groups(groups)
        if activation is not None:
            params.activation = activation

    def store(self, out: Array) -> Array:
        self.params.out = segments.matrices(stacked(out))
        self._by_segments(Step.STORE, FP8_TENSOR)
        return out

    def quantize(self, out: QArray, static: Static) -> QArray:
        format, scale = out.format, static
        self.params.out = segments.matrices(stacked(out.data))
        largest = format.code.largest
        if has_outer_scale(format):
            self._find_whole_scale(
                out.outer_scale, static, largest * ELEMENTS[format.scale].largest
            )
            scale = None

        if scale is None and format.block[0] == 1 and format.block[1] in _RUN_WIDTHS:
            self._aim(out.scale, format, largest)
            self._by_segments(Step.RUNS, format, segments.block_width(format))
        elif scale is None and (cut := self._whole_patches(format)):
            self._aim(out.scale, format, largest)
            self._by_patches(
                Step.LONG_PATCHES if cut.may_take_rounds else Step.PATCHES, format, cut
            )
        elif format.block == (None, None) and format.scale == "float32":
            self._find_whole_scale(out.scale, scale, largest)
            self._by_segments(Step.ENCODE_WHOLE, format)
        else:
            self._find_scales(out.scale, format, scale, largest)
            self._by_segments(Step.ENCODE, format, segments.block_width(format))
        return out

    def _whole_patches(self, format: Format) -> Patches | None:
        """The patches, if each is a block and has the bytes of its codes to itself."""
        cut = patches(self.shape, format.block)
        return None if cut.split or cut.params.columns * format.bits % 8 else cut

    def _find_whole_scale(self, kept: Array, given: Static, largest: float) -> None:
        """Have the next pass find each matrix's scale. It copies a static one, to save a launch."""
        whole = struct("WholeScale")()
        is_readable = isinstance(given, float) or (given is not None and given.dtype == FP32)
        if not is_readable or not self.blocks:
            self._find_scales(kept, FP8_TENSOR, given, largest)
            whole.given = segments.matrices(stacked(kept))
        else:
            whole.kept = segments.matrices(stacked(kept))
            whole.given, whole.value = self._given(given, kept.shape)
        self.params.whole = whole

    def _find_scales(self, scales: Array, format: Format, given: Static, largest: float) -> None:
        """Put the scales in memory, and aim the next pass at them."""
        self._aim(scales, format, largest)
        if given is not None:
            self._fill_scales(scales, format, given)
            return
        cut = patches(self.shape, format.block)
        if cut.split:
            self._fill_scales(scales, format, 0.0)
        self._by_patches(Step.MEASURE, format, cut)

    def _fill_scales(self, scales: Array, format: Format, given: Array | float) -> None:
        *leading, rows, columns = scales.shape
        params = struct("FillScalesParams")(
            math.prod(leading), segments.divisor(rows), segments.divisor(columns)
        )
        params.scales = segments.matrices(stacked(scales))
        params.given, params.value = self._given(given, scales.shape)
        if format.block[0] == 1:
            params.groups = self.params.groups
        kernel = fill_scales_kernel(getattr(given, "dtype", FP32), format)
        blocks = ceil_div(segments.countable(scales.size, self.shape), segments.THREADS)
        launch(kernel, blocks, segments.THREADS, params)

    def _given(self, given: Array | float, shape: tuple[int, ...]) -> tuple[Any, float]:
        """A static scale as `Matrices` of `shape`, or else as a number."""
        if isinstance(given, float):
            return struct("Matrices")(), given
        return segments.matrices(stacked(given.broadcast_to(shape))), 0.0

    def _aim(self, scales: Array, format: Format, largest: float) -> None:
        """Name the scales of the next pass, and what they map an amax to."""
        self.params.scales = segments.blocks(stacked(scales), format.block[0])
        self.params.block_columns = segments.divisor(segments.block_width(format) or MAX_ROWS)
        self.params.unit = 1 / np.float32(largest)

    def _by_segments(self, step: Step, format: Format, width: int = 0) -> None:
        blocks, striding = self.blocks, self.params.groups.experts > 0
        kernel = self._kernel(step, format, width, self.shape[-1], striding)
        if striding:
            blocks = min(blocks, _STRIDING_BLOCKS * device.multiprocessors(device.current()))
        launch(kernel, blocks, segments.THREADS, self.params)

    def _by_patches(self, step: Step, format: Format, cut: Patches) -> None:
        self.params.tiling = cut.params
        columns = math.gcd(self.shape[-1], cut.params.columns)
        kernel = self._kernel(step, format, cut.segment_columns, columns)
        launch(kernel, cut.blocks, cut.threads, self.params)

    def _kernel(
        self, step: Step, format: Format, width: int, columns: int, striding: bool = False
    ) -> Kernel:
        aligned = segments.is_aligned(columns, self.params.gate, self.params.up, self.params.out)
        return pass_kernel(
            self.dtype, self.kind, self.gated, step, format, width, aligned, striding
        )
