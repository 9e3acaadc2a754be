"""The types of arrays, as NumPy dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BF16: DType = np.dtype(ml_dtypes.bfloat16)
FP16: DType = np.dtype(np.float16)
FP32: DType = np.dtype(np.float32)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
E2M1: DType = np.dtype(ml_dtypes.float4_e2m1fn)
UINT4: DType = np.dtype(ml_dtypes.uint4)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)

HALVES = (BF16, FP16)
FLOATS = (BF16, FP16, FP32)
INDICES = (INT32, INT64)
