"""Emits the LLVM instructions that several of the kernels' intrinsics need."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

INT32, INT64 = ir.IntType(32), ir.IntType(64)


def emit_call(builder: Any, name: str, result_type: Any, *operands: Any) -> Any:
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    for_reading, into_every_level, as_data = INT32(0), INT32(3), INT32(1)
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0i8", ir.VoidType(), pointer, for_reading, into_every_level, as_data)


def emit_splat(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector that has `value` in each lane."""
    vector = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, lanes)(None))
