"""The passes of kernels_cu/activate_quantize.cu, which `activate` and `quantize` share."""

from enum import IntEnum
from typing import Any

import cupy
import numpy as np

from .. import packing
from ..activations import KINDS
from ..formats import FP8_GROUP, FP32, UINT8, DType, Format, ceil_div, scale_shape
from ..groups import Groups
from ..interop.dlpack import Array
from ..qarray import QArray
from ..runtime.compile import Kernel, cuda_kernel
from ..runtime.launch import address, launch
from ..runtime.sources import struct
from . import segments

LEAST_SCALE = float(np.float32(1e-10) * (1 / np.float32(448)))
"""The dynamic scale of a block of zeros, as in kernels_cu/fp8.cuh."""


class Step(IntEnum):
    """What a pass does with its values."""

    STORE = 0
    QUANTIZE_GROUPS = 1
    MEASURE = 2
    ENCODE = 3


def pass_kernel(
    dtype: DType, kind: str, gated: bool, step: Step, run: int, aligned: bool
) -> Kernel:
    return cuda_kernel(
        "activate_quantize.cu",
        "activate_quantize",
        In=dtype,
        KIND=KINDS.index(kind),
        GATED=gated,
        STEP=int(step),
        RUN=run,
        ALIGNED=aligned,
    )


def fill_scales_kernel(given: DType) -> Kernel:
    return cuda_kernel("fill_scales.cu", "fill_scales", Given=given)


class Passes:
    """The live rows of `up`, or of an activation of `gate` and `up`, ready to be written out.

    `activation` is the `ActivationParams` of `kind`.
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
        self.held = [segments.readable(up)]  # copies among these must outlive the launches
        params.up = segments.matrices(self.held[-1])
        if gate is not None:
            self.held.append(segments.readable(gate))
            params.gate = segments.matrices(self.held[-1])
        if groups is not None:
            self.held += packing.contiguous(groups.starts), packing.contiguous(groups.counts)
            params.groups = struct("RowGroups")(*map(address, self.held[-2:]), len(groups))
        if activation is not None:
            params.activation = activation

    def store(self, out: Array | None) -> Array:
        out = cupy.empty(self.shape, self.dtype) if out is None else out
        self.params.out = segments.matrices(segments.stacked(out))
        self._run(Step.STORE)
        return out

    def quantize(self, format: Format, scale: Array | float | None, out: QArray | None) -> QArray:
        if out is None:
            scales = cupy.empty(scale_shape(format, self.shape), FP32)
            out = QArray(cupy.empty(self.shape, UINT8), scales, format)
        self.params.out = segments.matrices(segments.stacked(out.data))
        self.params.blocks = segments.block_scales(segments.stacked(out.scale), format, self.shape)
        if scale is None and format == FP8_GROUP:
            self._run(Step.QUANTIZE_GROUPS)
            return out
        self._fill_scales(out, LEAST_SCALE if scale is None else scale)
        if scale is None:
            self._run(Step.MEASURE, segments.scale_run(format))
        self._run(Step.ENCODE, segments.scale_run(format))
        return out

    def _run(self, step: Step, run: int = 128) -> None:
        params = self.params
        aligned = segments.is_aligned(self.shape[-1], params.gate, params.up, params.out)
        kernel = pass_kernel(self.dtype, self.kind, self.gated, step, run, aligned)
        launch(kernel, self.blocks, segments.THREADS, params)

    def _fill_scales(self, out: QArray, scale: Array | float) -> None:
        params = struct("FillScalesParams")(segments.extent(out.scale.shape))
        params.scales = address(out.scale)
        if out.format.block[0] == 1:
            params.groups = self.params.groups
        if isinstance(scale, float):
            params.value, dtype = scale, FP32
        else:
            scale = segments.stacked(cupy.broadcast_to(scale, out.scale.shape))
            params.given, dtype = segments.matrices(scale), scale.dtype
        blocks = ceil_div(out.scale.size, segments.THREADS)
        launch(fill_scales_kernel(dtype), blocks, segments.THREADS, params)
