"""The instructions that Numba has no name for: what `kernels_cu/ptx` is to raw CUDA.

They need sm_80. The two of dependent launch need sm_90, and `NumbaKernel` drops them before it.
"""

from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic

_CONSTRAINTS = {types.int32: "r", types.float32: "f"}


def _instruction(text: str, *, ordered: bool = False, operand: Any = None) -> Any:
    """PTX that maps one `operand` to another of its type, or else takes and returns nothing.

    An `ordered` instruction stays where it is written, and no access to memory crosses it.
    """
    constraints = [f"={_CONSTRAINTS[operand]}", _CONSTRAINTS[operand]] if operand else []
    if ordered:
        constraints.append("~{memory}")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = arguments[0].type if operand else ir.VoidType()
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        value = builder.asm(kind, text, ",".join(constraints), arguments, ordered)
        return value if operand else context.get_dummy_value()

    if operand:
        return intrinsic(lambda typing, x: (operand(operand), emit))
    return intrinsic(lambda typing: (types.void(), emit))


griddep_launch_dependents = _instruction("griddepcontrol.launch_dependents;", ordered=True)
griddep_wait = _instruction("griddepcontrol.wait;", ordered=True)
redux_max = _instruction("redux.sync.max.s32 $0, $1, -1;", ordered=True, operand=types.int32)
ex2 = _instruction("ex2.approx.f32 $0, $1;", operand=types.float32)
ex2_ftz = _instruction("ex2.approx.ftz.f32 $0, $1;", operand=types.float32)
rcp_ftz = _instruction("rcp.approx.ftz.f32 $0, $1;", operand=types.float32)


def _prefetch(typing: Any, pointer: Any, offset: Any) -> Any:
    """Ask L2 for the line that lies so many bytes after a pointer to bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = builder.gep(arguments[0], arguments[1:])
        builder.asm(
            ir.FunctionType(ir.VoidType(), [line.type]), "prefetch.L2 [$0];", "l", [line], True
        )
        return context.get_dummy_value()

    return types.void(pointer, types.int64), emit


prefetch = intrinsic(_prefetch)


def float_loader(dtype: str, count: int) -> Any:
    """`load(pointer, index)`: `count` neighbours as a tuple of float32, in one aligned access.

    `dtype` is "float32", "bfloat16" or "float16". The pointer may be of any type.
    """
    word = ir.IntType(32)
    element = word if dtype == "float32" else ir.IntType(16)
    result = types.UniTuple(types.float32, count)

    def widen(builder: Any, bits: Any) -> Any:
        if dtype == "float16":
            kind = ir.FunctionType(ir.FloatType(), [element])
            return builder.asm(kind, "cvt.f32.f16 $0, $1;", "=f,h", [bits], False)
        if dtype == "bfloat16":
            bits = builder.shl(builder.zext(bits, word), word(16))
        return builder.bitcast(bits, ir.FloatType())

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, index = arguments
        first = builder.gep(builder.bitcast(pointer, element.as_pointer()), [index])
        address = builder.bitcast(first, ir.VectorType(element, count).as_pointer())
        vector = builder.load(address, align=count * element.width // 8)
        values = [widen(builder, builder.extract_element(vector, word(i))) for i in range(count)]
        return context.make_tuple(builder, result, values)

    return intrinsic(lambda typing, pointer, index: (result(pointer, types.int64), emit))
