"""Finds the addresses of a cache's rows on the CPU, and reads the rows in the form that `multiply` takes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from perfkit.kernels.cpu import product
from perfkit.kernels.cpu.addresses import address_of, array_at, data_address
from perfkit.kernels.cpu.floats import bits_of, widen_bfloat16, widen_float16
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.kernels.cpu.product import BFLOAT16_PAIR, FLOAT32, INT8_QUAD
from perfkit.operators.batch.layout import Batch, Request
from perfkit.operators.batch.quant import STORAGE, code_values

BFLOAT16, FLOAT16, INT8, FP8, HIFLOAT8 = range(5)
_DTYPES = torch.bfloat16, torch.float16, *(STORAGE[quant] for quant in ("int8", "fp8", "hifloat8"))
_FLOAT8_VALUES = np.stack([code_values(dtype).numpy() for dtype in _DTYPES[FP8:]])


class Format(NamedTuple):
    """How values are stored, and the kind of word that they are multiplied as."""

    storage: int
    kind: int

    @classmethod
    def of(cls, dtype: torch.dtype, multiplied_as: torch.dtype) -> "Format":
        # Every 8-bit value is also a bfloat16 value.
        kind = BFLOAT16_PAIR if product.HAS_BFLOAT16_UNITS and multiplied_as != torch.float16 else FLOAT32
        if multiplied_as == torch.int8 and product.HAS_INT8_UNITS:
            kind = INT8_QUAD
        return cls(_DTYPES.index(dtype), kind)


class Cache:
    """A `[pages, slots, width]` tensor with any strides. Its addresses are valid while it is kept."""

    def __init__(self, batch: Batch, tensor: Tensor) -> None:
        _check_lengths(batch, len(batch.pages_of(batch.requests[0])) * tensor.shape[1])
        self._batch = batch
        self._tensor = (tensor if tensor.stride(2) == 1 else tensor.contiguous()).resolve_neg()
        self._strides = tuple(stride * tensor.itemsize for stride in self._tensor.stride()[:2])

    def addresses(self, request: Request, positions: np.ndarray) -> np.ndarray:
        # Another cache of the same call may have given the request.
        request = self._batch.requests[request.number]
        pages, slots = self._tensor.shape[:2]
        table = self._batch.pages_of(request).numpy()
        start = data_address(self._tensor, "key cache")
        return _addresses(positions, request.first_key, table, pages, slots, start, *self._strides)


def _check_lengths(batch: Batch, max_keys: int) -> None:
    """Numba checks no bounds, and the caller may have switched the contract's content checks off."""
    first_free_row = 0
    for request in batch.requests:
        if not first_free_row <= request.rows.start <= request.rows.stop <= batch.row_count:
            raise IndexError("a query length points outside its part of the query tensor")
        if request.first_key + request.kv_len > max_keys or not 0 <= request.residual < request.ratio:
            raise IndexError("a key length or a residual points outside the key tensor")
        first_free_row = request.rows.stop


@cached_njit()
def _addresses(
    positions: np.ndarray,
    first_key: int,
    table: np.ndarray,
    page_count: int,
    page_size: int,
    start: int,
    page_bytes: int,
    slot_bytes: int,
) -> np.ndarray:
    addresses = np.empty(len(positions), np.int64)
    for i, position in enumerate(positions):
        column, slot = divmod(first_key + position, page_size)
        if not (0 <= column < len(table) and 0 <= table[column] < page_count):
            raise IndexError("a length or a block_table entry points outside the key tensor")
        addresses[i] = start + table[column] * page_bytes + slot * slot_bytes
    return addresses


@cached_njit()
def widen(source: int, storage: int, target: int, count: int) -> None:
    """Write the `count` values at the address `source` to the address `target`, as float32."""
    halves, codes = array_at(source, count, np.uint16), array_at(source, count, np.uint8)
    row = array_at(target, count, np.float32)
    if storage == BFLOAT16:
        for i in range(count):
            row[i] = widen_bfloat16(halves[i])
    elif storage == FLOAT16:
        for i in range(count):
            row[i] = widen_float16(halves[i])
    elif storage == INT8:
        for i in range(count):
            row[i] = np.int8(codes[i])
    else:
        for i in range(count):
            row[i] = _FLOAT8_VALUES[storage - FP8, codes[i]]


@cached_njit()
def narrow(source: int, target: int, count: int) -> None:
    """Write float32 values that have no more bits than bfloat16 as bfloat16."""
    row, halves = array_at(source, count, np.float32), array_at(target, count, np.uint16)
    for i in range(count):
        halves[i] = bits_of(row[i]) >> 16


@cached_njit()
def read_words(source: int, form: Format, target: int, count: int, spare: int) -> None:
    """Write `count` values as words. `spare` is the address of room for as many float32 values."""
    if form.kind == FLOAT32:
        widen(source, form.storage, target, count)
    elif form.kind == INT8_QUAD or form.storage == BFLOAT16:
        stored, words = array_at(source, count, np.uint32), array_at(target, count, np.uint32)
        for i in range(count // form.kind):
            words[i] = stored[i]
    else:
        widen(source, form.storage, spare, count)
        narrow(spare, target, count)


@cached_njit()
def transpose_queries(source: int, form: Format, heads: int, width: int, columns: np.ndarray) -> None:
    """Write one query's `[heads, width]` values to `columns`, as words, with a column for each head."""
    rows = product.new_matrix(product.LINE_WORDS + 1, width)
    spare, row_bytes = address_of(rows, product.LINE_WORDS), width * (2 if form.storage <= FLOAT16 else 1)
    for first in range(0, heads, product.LINE_WORDS):
        count = min(product.LINE_WORDS, heads - first)
        for head in range(count):
            read_words(source + (first + head) * row_bytes, form, address_of(rows, head), width, spare)
        for word in range(width // form.kind):
            line = array_at(address_of(columns, word) + 4 * first, count, np.float32)
            for head in range(count):
                line[head] = rows[head, word]
