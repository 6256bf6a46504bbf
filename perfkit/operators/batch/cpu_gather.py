"""Gathering cache rows into a float32 tile, converting or dequantising on the way."""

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
from perfkit.kernels.cpu.floats import round_to_bfloat16, round_to_float16, widen_bfloat16, widen_float16
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.operators.attention.case import KEY_DIM
from perfkit.operators.attention.reference import AttentionCall
from perfkit.operators.batch.layout import Request
from perfkit.operators.batch.quant import (
    HALF_DTYPES,
    LATENT_DIM,
    PACKED_BYTES,
    ROPE_OFFSET,
    SCALE_GROUP,
    SCALES_OFFSET,
    code_values,
)

Place = tuple[Tensor, Tensor]

_CACHE_LINE_BYTES = 64
_ROWS_AHEAD = 4


class Rows:
    """A `[pages, slots, width]` cache, read in place whatever its page and slot strides."""

    def __init__(self, cache: Tensor) -> None:
        cache = cache if cache.stride(2) == 1 else cache.contiguous()
        self._shape, self._strides, self._dtype = cache.shape, cache.stride(), cache.dtype
        self._flat = span(cache).view(torch.uint16 if cache.dtype in HALF_DTYPES else torch.uint8).numpy()

    def widen(self, place: Place, tile: Tensor, column: int = 0) -> None:
        if self._dtype in HALF_DTYPES:
            self._gather(
                _widen_halves, place, self._dtype == torch.bfloat16, tile.numpy(), column, self._shape[2]
            )
        else:
            self._gather(_widen_bytes, place, code_values(self._dtype).numpy(), tile.numpy())

    def copy(self, place: Place, tile: Tensor) -> None:
        self._gather(_copy_bytes, place, tile.view(torch.uint8).numpy())

    def unpack(self, place: Place, dtype: torch.dtype, tile: Tensor) -> None:
        values, is_int8 = code_values(self._dtype).numpy(), self._dtype == torch.int8
        self._gather(_unpack, place, values, is_int8, dtype == torch.bfloat16, tile.numpy())

    def _gather(self, kernel: Callable[..., None], place: Place, *arguments: Any) -> None:
        with traced("gather"):
            offsets = _offsets(place[0].numpy(), place[1].numpy(), *self._shape[:2], *self._strides[:2])
            kernel(self._flat, offsets, *arguments)


def attention_key_reader(call: AttentionCall, most: int) -> Callable[[Request, Tensor], Tensor]:
    """A fast `call.keys` for up to `most` positions. Each read overwrites the one before."""
    buffer = call.key.new_empty((most, KEY_DIM), dtype=torch.float32)
    rows = Rows(call.key)
    rope_rows = None if call.quant else Rows(call.key_rope)

    def read(request: Request, positions: Tensor) -> Tensor:
        place, tile = call.batch.locate(request, positions), buffer[: len(positions)]
        if rope_rows is None:
            rows.unpack(place, call.query.dtype, tile)
        else:
            rows.widen(place, tile)
            rope_rows.widen(place, tile, LATENT_DIM)
        return tile

    return read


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
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        for_reading, into_every_level, as_data = flag(0), flag(3), flag(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(
            function, [builder.inttoptr(operands[0], pointer), for_reading, into_every_level, as_data]
        )

    return types.void(int64), emit


@cached_njit()
def _row(flat: np.ndarray, offsets: np.ndarray, key: int, width: int) -> np.ndarray:
    """One key's row. It also asks for a later one, since the processor cannot guess where that lies."""
    later = offsets[min(int64(key) + _ROWS_AHEAD, len(offsets) - 1)]
    start = int64(flat.ctypes.data) + later * flat.itemsize
    for address in range(start, start + width * flat.itemsize, _CACHE_LINE_BYTES):
        _prefetch(address)
    return flat[offsets[key] : offsets[key] + width]


@cached_njit()
def _widen_row(halves: np.ndarray, is_bfloat16: bool, row: np.ndarray) -> None:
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
        _widen_row(_row(flat, offsets, key, width), is_bfloat16, tile[key, column : column + width])


@cached_njit(parallel=True)
def _widen_bytes(flat: np.ndarray, offsets: np.ndarray, values: np.ndarray, tile: np.ndarray) -> None:
    for key in prange(len(offsets)):
        codes, row = _row(flat, offsets, key, tile.shape[1]), tile[key]
        for i in range(len(row)):
            row[i] = values[codes[i]]


@cached_njit(parallel=True)
def _copy_bytes(flat: np.ndarray, offsets: np.ndarray, tile: np.ndarray) -> None:
    for key in prange(len(offsets)):
        codes, row = _row(flat, offsets, key, tile.shape[1]), tile[key]
        for i in range(len(row)):
            row[i] = codes[i]


@cached_njit(parallel=True)
def _unpack(
    flat: np.ndarray,
    offsets: np.ndarray,
    values: np.ndarray,
    is_int8: bool,
    is_bfloat16: bool,
    tile: np.ndarray,
) -> None:
    for key in prange(len(offsets)):
        _unpack_row(_row(flat, offsets, key, PACKED_BYTES), values, is_int8, is_bfloat16, tile[key])


@cached_njit()
def _unpack_row(
    packed: np.ndarray, values: np.ndarray, is_int8: bool, is_bfloat16: bool, row: np.ndarray
) -> None:
    if is_int8:
        for i in range(LATENT_DIM):
            row[i] = np.int8(packed[i])
    else:
        for i in range(LATENT_DIM):
            row[i] = values[packed[i]]
    scales = packed[SCALES_OFFSET:].view(np.float32)
    for group in range(len(scales)):
        part, scale = row[group * SCALE_GROUP :], scales[group]
        if is_bfloat16:
            for i in range(SCALE_GROUP):
                part[i] = round_to_bfloat16(part[i] * scale)
        else:
            for i in range(SCALE_GROUP):
                part[i] = round_to_float16(part[i] * scale)
    _widen_row(packed[ROPE_OFFSET:SCALES_OFFSET].view(np.uint16), is_bfloat16, row[LATENT_DIM:])
