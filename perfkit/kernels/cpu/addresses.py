"""Memory by its address, in Numba kernels. Unlike a slice, an address needs no counting of references."""

from typing import Any

import numpy as np
from numba import carray, int64, njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from perfkit.errors import Refused
from perfkit.kernels.cpu.emit import emit_prefetch

_CACHE_LINE_BYTES = 64


def data_address(tensor: Tensor, op: str) -> int:
    """Return where a tensor's data is. Passing this to Numba takes a tenth of the time of an array."""
    if address := tensor.data_ptr():
        return address
    raise Refused(op, f"a {type(tensor).__name__} with no memory of its own cannot be used")


@njit(inline="always")
def address_of(matrix: np.ndarray, row: int) -> int:
    return int64(matrix.ctypes.data) + row * matrix.strides[0]


@intrinsic
def _as_pointer(context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.inttoptr(operands[0], cgutils.voidptr_t)

    return types.voidptr(int64), emit


@njit(inline="always")
def array_at(address: int, count: int, dtype: Any) -> np.ndarray:
    return carray(_as_pointer(address), count, dtype)


@intrinsic
def _prefetch_line(context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        emit_prefetch(builder, builder.inttoptr(operands[0], cgutils.voidptr_t))

    return types.void(int64), emit


@njit(inline="always")
def prefetch(address: int, byte_count: int) -> None:
    for line in range(address, address + byte_count, _CACHE_LINE_BYTES):
        _prefetch_line(line)
