"""Gathers attention's keys into a float32 tile, from a 16-bit cache or from packed 8-bit rows."""

from collections.abc import Callable

import numpy as np
import torch
from numba import prange
from torch import Tensor

from perfkit.kernels.cpu.floats import round_to_bfloat16, round_to_float16
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.operators.attention.case import KEY_DIM
from perfkit.operators.attention.reference import AttentionCall
from perfkit.operators.batch.cpu_gather import CacheReader, read_row, widen_row
from perfkit.operators.batch.layout import Request
from perfkit.operators.batch.quant import (
    LATENT_DIM,
    PACKED_BYTES,
    ROPE_OFFSET,
    SCALE_GROUP,
    SCALES_OFFSET,
    code_values,
)

KeyReader = Callable[[Request, Tensor], Tensor]


def key_reader(call: AttentionCall, max_keys: int) -> KeyReader:
    """Return a fast `call.keys` for up to `max_keys` positions. Each read overwrites the previous result."""
    buffer = call.key.new_empty((max_keys, KEY_DIM), dtype=torch.float32)
    keys = CacheReader(call.key)
    ropes = None if call.quant else CacheReader(call.key_rope)
    is_int8 = call.quant == "int8"
    is_bfloat16 = call.query.dtype == torch.bfloat16

    def read(request: Request, positions: Tensor) -> Tensor:
        locations = call.batch.locate(request, positions)
        tile = buffer[: len(positions)]
        if ropes is None:
            values = code_values(call.key.dtype).numpy()
            keys.gather(_unpack, locations, values, is_int8, is_bfloat16, tile.numpy())
        else:
            keys.widen(locations, tile)
            ropes.widen(locations, tile, LATENT_DIM)
        return tile

    return read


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
        _unpack_row(read_row(flat, offsets, key, PACKED_BYTES), values, is_int8, is_bfloat16, tile[key])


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
    widen_row(packed[ROPE_OFFSET:SCALES_OFFSET].view(np.uint16), is_bfloat16, row[LATENT_DIM:])
