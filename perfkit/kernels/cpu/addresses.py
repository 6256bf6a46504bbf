"""Memory by its address, in Numba kernels. Unlike a slice, an address needs no counting of references."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, int64, njit, types
from numba.extending import intrinsic

_CACHE_LINE_BYTES = 64


@njit(inline="always")
def address_of(matrix: np.ndarray, row: int) -> int:
    return int64(matrix.ctypes.data) + row * matrix.strides[0]


@intrinsic
def _as_pointer(context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.inttoptr(operands[0], context.get_value_type(types.voidptr))

    return types.voidptr(int64), emit


@njit(inline="always")
def array_at(address: int, count: int, dtype: Any) -> np.ndarray:
    return carray(_as_pointer(address), count, dtype)


@intrinsic
def _prefetch_line(context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        for_reading, into_every_level, as_data = flag(0), flag(3), flag(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        builder.call(
            function, [builder.inttoptr(operands[0], pointer), for_reading, into_every_level, as_data]
        )

    return types.void(int64), emit


@njit(inline="always")
def prefetch(address: int, byte_count: int) -> None:
    for line in range(address, address + byte_count, _CACHE_LINE_BYTES):
        _prefetch_line(line)
