"""Any framework's tensor as a NumPy or CuPy array, and back, with no copy.

NumPy and CuPy refuse some narrow floats over DLPack, so those travel as unsigned integers: the
capsule's type code is rewritten on the way. No framework is imported here; one that made a tensor
is already in `sys.modules`.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from . import views
from .placeholder import Placeholder

Array: TypeAlias = Any
"""A NumPy or CuPy array, or any tensor with `__dlpack__`."""

_CPU_DEVICES, _GPU_DEVICES = (1, 3), (2, 13)  # plain or pinned; plain or managed
_UNSIGNED = 1
_NARROW: dict[int, np.dtype[Any]] = {
    4: np.dtype(ml_dtypes.bfloat16),
    10: np.dtype(ml_dtypes.float8_e4m3fn),
    12: np.dtype(ml_dtypes.float8_e5m2),
    14: np.dtype(ml_dtypes.float8_e8m0fnu),
}
_CODES = {dtype: code for code, dtype in _NARROW.items()}
_ORDINARY = (0, 1, 2, 5, 6)  # int, uint, float, complex, bool
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Where the type code lies in the struct of each kind of capsule."""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Unreadable(TypeError):
    """A tensor is not an array in the memory of a CPU or an NVIDIA GPU."""

    def named(self, call: str, name: str) -> TypeError:
        """The same error, for a caller that knows which argument it is."""
        return TypeError(f"{call}: {name} cannot be read: {self}")


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])


class _Retagged:
    """A DLPack producer that offers a tensor, or a capsule of it, under another type code."""

    def __init__(self, tensor: Array, code: int, capsule: object = None) -> None:
        self.__dlpack_device__ = tensor.__dlpack_device__
        self._tensor, self._code, self._capsule = tensor, code, capsule

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._capsule or self._tensor.__dlpack__(**options)
        _type_code(capsule).value = self._code
        return capsule


@cache
def framework_of(kind: type) -> str | None:
    """The `framework` of every tensor of this type."""
    if kind is Placeholder:
        return "placeholder"
    if not hasattr(kind, "__dlpack__") or issubclass(kind, np.generic):
        return None
    for name, base in (("numpy", "ndarray"), ("cupy", "ndarray"), ("torch", "Tensor")):
        if issubclass(kind, getattr(sys.modules.get(name), base, ())):
            return name
    return kind.__module__.partition(".")[0]


def framework(x: object) -> str | None:
    """The package that a tensor belongs to, such as "numpy" or "torch". None if it is no tensor."""
    kind: type = type(x)
    return framework_of(kind)


def is_array(x: Any) -> bool:
    return framework_of(x.__class__) is not None


def is_foreign(x: Array) -> bool:
    return framework(x) not in ("numpy", "cupy", "placeholder")


def namespace(x: Array) -> Any:
    """The module of a NumPy or CuPy array."""
    return np if isinstance(x, np.ndarray) else import_cupy()


def device_of(x: Array) -> int | None:
    """The index of the GPU that holds `x`, or None for the CPU."""
    match framework(x):  # shortcuts: asking by DLPack takes microseconds
        case "numpy":
            return None
        case "torch" if x.is_cpu:
            return None
        case "cupy":
            return int(x.data.device_id)
        case "placeholder":
            return int(x.device)
        case "torch" if x.is_cuda:
            return int(x.get_device())
        case "torch":
            raise Unreadable(f"it is on the device {x.device}; move it to the CPU or an NVIDIA GPU")
        case "jax" if not hasattr(x, "__dlpack_device__"):
            raise Unreadable("a JAX tracer has no memory; inside jit, use cumoe.interop.jax")
    kind, index = x.__dlpack_device__()
    if kind not in _CPU_DEVICES + _GPU_DEVICES:
        raise Unreadable(f"DLPack device type {int(kind)} is neither a CPU nor an NVIDIA GPU")
    return int(index) if kind in _GPU_DEVICES else None


def view(x: Array) -> Array:
    """The memory of `x` as a NumPy array or, on a GPU, a CuPy array."""
    if not is_foreign(x):
        return x
    on_gpu = device_of(x) is not None
    try:
        capsule = _capsule(x, on_gpu)
    except BufferError as error:  # how a producer declines
        raise Unreadable(str(error)) from error

    code = _type_code(capsule)
    narrow = _NARROW.get(code.value)
    if narrow is not None:
        code.value = _UNSIGNED
    elif code.value not in _ORDINARY:
        raise Unreadable(f"cumoe does not know the dtype {x.dtype}")
    if on_gpu:
        array = import_cupy().from_dlpack(capsule)
    else:
        array = np.from_dlpack(_Retagged(x, code.value, capsule))
    return array if narrow is None else array.view(narrow)


def _capsule(x: Array, on_gpu: bool) -> object:
    if framework(x) == "torch":
        torch_place(x)  # for its checks
        if on_gpu:  # cumoe runs on torch's own stream, so there is nothing to order
            return sys.modules["torch"].utils.dlpack.to_dlpack(x)
        x = x.detach()
    if on_gpu:
        return x.__dlpack__(stream=import_cupy().cuda.get_current_stream().ptr or 1)
    try:
        return x.__dlpack__(max_version=(1, 0))
    except TypeError:  # how a producer from before DLPack 1.0 declines that keyword
        return x.__dlpack__()


def torch_place(x: Array) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """A torch tensor's address, shape and strides, once they are known to lead to its values."""
    if x.is_nested:
        raise Unreadable("it is a nested tensor; join its parts with torch.cat")
    if x.layout is not sys.modules["torch"].strided:
        raise Unreadable(f"its layout is {x.layout}; convert it with .to_dense()")
    if x.is_neg():
        raise Unreadable("its memory holds the negatives of its values; call .resolve_neg()")
    if id(x) in views.tied and views.any_broken(views.ties(x)):
        raise Unreadable("it views a tensor that has since been given other memory; build it again")
    shape, strides, itemsize = x.shape, x.stride(), x.itemsize
    elements, skipped = reach(shape, strides), x.storage_offset() * itemsize
    if elements and x.untyped_storage().nbytes() < skipped + elements * itemsize:
        raise Unreadable("its storage has been freed or made smaller; restore it before the call")
    if (address := x.data_ptr()) in (0, skipped) and elements:  # as a DTensor or other wrapper has
        raise Unreadable(f"a {type(x).__name__} has no memory; pass the tensor that it stands for")
    return address, shape, strides


@lru_cache(4096)
def reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from the first of a torch tensor to its last."""
    steps = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return steps + 1 if all(shape) else 0


def export(array: Array, like: Array) -> Array:
    """The memory of a NumPy or CuPy array as a tensor of the same framework as `like`."""
    if array.dtype in _CODES:
        array = _Retagged(bits(array), _CODES[array.dtype])
    return _importer(like)(array)


def bits(x: Array) -> Array:
    """A NumPy or CuPy array as unsigned integers, which can be copied whatever they hold."""
    return x.view(f"u{x.itemsize}")


def as_bytes(x: Array) -> Array:
    """A tensor of 8-bit values as `uint8`, in its own framework."""
    if not is_foreign(x):
        return x.view(np.uint8)
    if framework(x) == "torch":  # a view shares the storage and the version counter
        return views.tie(x.detach().view(sys.modules["torch"].uint8), x)
    return _importer(x)(_Retagged(x, _UNSIGNED))


def _importer(like: Array) -> Callable[[Any], Array]:
    """The `from_dlpack` of a tensor's framework. One that has none gets our own arrays back."""
    if hasattr(like, "__array_namespace__"):
        package = like.__array_namespace__()
    else:
        package = sys.modules.get(str(framework(like)))
    importer: Callable[[Any], Array] = getattr(package, "from_dlpack", view)
    return importer


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise OSError(
            "GPU arrays need CuPy: install cumoe with its cu12 or cu13 extra (see `cumoe info`)"
        ) from error
    return cupy
