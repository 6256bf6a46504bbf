"""Gathers rows of a cache into a tile on the CPU, as bytes or converted to float32."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import int64, prange, types
from numba.extending import intrinsic
from torch import Tensor

from perfkit.core.tensors import span
from perfkit.kernels.cpu.cores import traced
from perfkit.kernels.cpu.floats import widen_bfloat16, widen_float16
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.operators.batch.quant import HALF_DTYPES, code_values

Locations = tuple[Tensor, Tensor]
"""The page and the slot of each key."""

_CACHE_LINE_BYTES = 64
_ROWS_AHEAD = 4


class CacheReader:
    """Reads a `[pages, slots, width]` cache without copying it, whatever its page and slot strides."""

    def __init__(self, cache: Tensor) -> None:
        cache = cache if cache.stride(2) == 1 else cache.contiguous()
        self._shape, self._strides, self._dtype = cache.shape, cache.stride(), cache.dtype
        self._flat = span(cache).view(torch.uint16 if cache.dtype in HALF_DTYPES else torch.uint8).numpy()

    def widen(self, locations: Locations, tile: Tensor, column: int = 0) -> None:
        """Write the rows into `tile` as float32. 16-bit rows start at `column`."""
        if self._dtype in HALF_DTYPES:
            is_bfloat16 = self._dtype == torch.bfloat16
            self.gather(_widen_halves, locations, is_bfloat16, tile.numpy(), column, self._shape[2])
        else:
            self.gather(_widen_bytes, locations, code_values(self._dtype).numpy(), tile.numpy())

    def copy(self, locations: Locations, tile: Tensor) -> None:
        self.gather(_copy_bytes, locations, tile.view(torch.uint8).numpy())

    def gather(self, kernel: Callable[..., None], locations: Locations, *arguments: Any) -> None:
        """Call a Numba kernel with the flat cache, each row's offset in it, and `arguments`."""
        pages, slots = locations
        with traced("gather"):
            offsets = _offsets(pages.numpy(), slots.numpy(), *self._shape[:2], *self._strides[:2])
            kernel(self._flat, offsets, *arguments)


@cached_njit()
def _offsets(
    pages: np.ndarray, slots: np.ndarray, page_count: int, slot_count: int, page_stride: int, slot_stride: int
) -> np.ndarray:
    # Numba checks no bounds, and the caller may have switched the contract's content checks off.
    for i in range(len(pages)):
        if not (0 <= pages[i] < page_count and 0 <= slots[i] < slot_count):
            raise IndexError("a length or a block_table entry points outside the key tensor")
    return pages * page_stride + slots * slot_stride


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        for_reading, into_every_level, as_data = flag(0), flag(3), flag(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        builder.call(
            function, [builder.inttoptr(operands[0], pointer), for_reading, into_every_level, as_data]
        )

    return types.void(int64), emit


@cached_njit()
def read_row(flat: np.ndarray, offsets: np.ndarray, key: int, width: int) -> np.ndarray:
    """Return one key's row. Also prefetch a later row, since the processor cannot predict its address."""
    later_offset = offsets[min(int64(key) + _ROWS_AHEAD, len(offsets) - 1)]
    start = int64(flat.ctypes.data) + later_offset * flat.itemsize
    for address in range(start, start + width * flat.itemsize, _CACHE_LINE_BYTES):
        _prefetch(address)
    return flat[offsets[key] : offsets[key] + width]


@cached_njit()
def widen_row(halves: np.ndarray, is_bfloat16: bool, row: np.ndarray) -> None:
    if is_bfloat16:
        for i in range(len(row)):
            row[i] = widen_bfloat16(halves[i])
    else:
        for i in range(len(row)):
            row[i] = widen_float16(halves[i])


@cached_njit(parallel=True)
def _widen_halves(
    flat: np.ndarray, offsets: np.ndarray, is_bfloat16: bool, tile: np.ndarray, column: int, width: int
) -> None:
    for key in prange(len(offsets)):
        widen_row(read_row(flat, offsets, key, width), is_bfloat16, tile[key, column : column + width])


@cached_njit(parallel=True)
def _widen_bytes(flat: np.ndarray, offsets: np.ndarray, values: np.ndarray, tile: np.ndarray) -> None:
    for key in prange(len(offsets)):
        codes, row = read_row(flat, offsets, key, tile.shape[1]), tile[key]
        for i in range(len(row)):
            row[i] = values[codes[i]]


@cached_njit(parallel=True)
def _copy_bytes(flat: np.ndarray, offsets: np.ndarray, tile: np.ndarray) -> None:
    for key in prange(len(offsets)):
        codes, row = read_row(flat, offsets, key, tile.shape[1]), tile[key]
        for i in range(len(row)):
            row[i] = codes[i]
