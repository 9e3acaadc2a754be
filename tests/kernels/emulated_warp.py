"""One warp on the CPU: 32 threads, with stand-ins for the intrinsics that the router uses."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np


def int32(x):
    return (int(x) + 2**31) % 2**32 - 2**31


def uint32(x):
    return int(x) % 2**32


def float_loader(dtype, count):
    def load(array, index):
        assert index % count == 0 and 0 <= index <= len(array) - count
        return array[index : index + count].astype(np.float32)

    return load


class Warp:
    """Stands in for `numba.cuda`. Shared arrays are told apart by the order of their creation."""

    def __init__(self):
        self.barrier, self.offers = threading.Barrier(32, self._deal, timeout=60), [None] * 32
        self.threadIdx, self.blockIdx = threading.local(), SimpleNamespace(x=0)
        self.local = SimpleNamespace(array=self._dirty)
        self.shared, self.arrays = SimpleNamespace(array=self._shared), {}

    def globals(self):
        """What to replace in a kernel's module."""
        ptx = SimpleNamespace(
            griddep_launch_dependents=lambda: None,
            griddep_wait=lambda: None,
            prefetch=lambda array, offset: None,
            redux_max=lambda x: max(self._gather(x)),
            ex2=np.exp2,
            ex2_ftz=np.exp2,
            rcp_ftz=np.reciprocal,
            float_loader=float_loader,
        )
        libdevice = SimpleNamespace(
            fabsf=np.abs,
            log1pf=np.log1p,
            sqrtf=np.sqrt,
            tanhf=np.tanh,
            fmaxf=np.fmax,
            fmaf=lambda a, b, c: a * b + c,
            float_as_int=lambda x: int(np.float32(x).view(np.int32)),
            int_as_float=lambda x: np.int32(x).view(np.float32),
        )
        return {"cuda": self, "ptx": ptx, "libdevice": libdevice, "int32": int32, "uint32": uint32}

    def run(self, kernel, block, warp, *arguments):
        @np.errstate(all="ignore")
        def thread(lane):
            self.threadIdx.x, self.threadIdx.arrays = 32 * warp + lane, 0
            kernel(*arguments)

        self.blockIdx.x, self.arrays = block, {}
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(thread, range(32)))

    def shfl_sync(self, mask, value, lane):
        return self._gather(value)[lane % 32]

    def shfl_xor_sync(self, mask, value, flipped):
        return self.shfl_sync(mask, value, self.threadIdx.x ^ flipped)

    def ballot_sync(self, mask, vote):
        return sum(bool(vote) << lane for lane, vote in enumerate(self._gather(vote)))

    def syncwarp(self, mask):
        self.barrier.wait()

    def lanemask_lt(self):
        return (1 << self.threadIdx.x % 32) - 1

    def popc(self, x):
        return x.bit_count()

    def selp(self, condition, a, b):
        return a if condition else b

    def _gather(self, value):
        self.offers[self.threadIdx.x % 32] = value
        self.barrier.wait()
        return self.dealt

    def _deal(self):
        """Runs when all lanes are at the barrier, so none is still reading the last round."""
        self.dealt = tuple(self.offers)

    def _dirty(self, shape, dtype):
        return np.full(shape, 77, np.float32 if dtype is np.float32 else object)

    def _shared(self, shape, dtype, alignment=None):
        self.threadIdx.arrays += 1
        return self.arrays.setdefault(self.threadIdx.arrays, self._dirty(shape, dtype))
