"""Gathers attention's keys into a tile, from a 16-bit cache or from packed 8-bit rows."""

from collections.abc import Callable

import numpy as np
import torch
from numba import int64, njit, prange
from torch import Tensor

from perfkit.kernels.cpu.addresses import address_of, array_at, prefetch
from perfkit.kernels.cpu.cores import traced
from perfkit.kernels.cpu.floats import round_to_bfloat16, round_to_float16
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.kernels.cpu.product import FLOAT32
from perfkit.operators.attention.reference import AttentionCall
from perfkit.operators.batch.cpu_gather import BFLOAT16, FLOAT16, Cache, Format, narrow, read_words, widen
from perfkit.operators.batch.layout import Request
from perfkit.operators.batch.quant import (
    LATENT_DIM,
    PACKED_BYTES,
    ROPE_DIM,
    ROPE_OFFSET,
    SCALE_GROUP,
    SCALES_OFFSET,
)

KeyReader = Callable[[Request, Tensor], Tensor]
# The processor cannot predict a row's address, so it is asked for the row this much later.
_ROWS_AHEAD = 4


class Keys:
    """The caches of one call."""

    def __init__(self, call: AttentionCall) -> None:
        tensors = call.key, call.key_rope
        self._caches = [Cache(call.batch, tensor) for tensor in tensors if tensor is not None]

    def addresses(self, request: Request, positions: np.ndarray) -> np.ndarray:
        """Return a row of addresses for the keys, and one for their rope parts if those are apart."""
        return np.stack([cache.addresses(request, positions) for cache in self._caches])


def key_reader(call: AttentionCall, max_keys: int) -> KeyReader:
    """Return a fast `call.keys` for up to `max_keys` positions. Each read overwrites the previous result."""
    buffer = call.key.new_empty((max_keys, call.key_dim), dtype=torch.float32)
    keys = Keys(call)
    forms = [
        Format.of(tensor.dtype, tensor.dtype)._replace(kind=FLOAT32) for tensor in (call.key, call.query)
    ]

    def read(request: Request, positions: Tensor) -> Tensor:
        tile = buffer[: len(positions)]
        with traced("gather"):
            _read_all(keys.addresses(request, positions.numpy()), *forms, tile.numpy())
        return tile

    return read


@cached_njit(parallel=True)
def _read_all(addresses: np.ndarray, form: Format, query_form: Format, tile: np.ndarray) -> None:
    for key in prange(len(tile)):
        prefetch(addresses[0, min(int64(key) + _ROWS_AHEAD, len(tile) - 1)], key_bytes(form))
        read_key(addresses, int64(key), form, query_form, address_of(tile, int64(key)), 0)


@njit(inline="always")
def key_bytes(form: Format) -> int:
    return 2 * LATENT_DIM if form.storage <= FLOAT16 else PACKED_BYTES


@cached_njit()
def read_key(
    addresses: np.ndarray, key: int, form: Format, query_form: Format, target: int, spare: int
) -> None:
    """Write one key as words. Unless they are float32, `spare` is the address of room for a float32 key."""
    if form.storage <= FLOAT16:
        read_words(addresses[0, key], form, target, LATENT_DIM, spare)
        if len(addresses) == 2:
            read_words(addresses[1, key], form, target + 4 * LATENT_DIM // form.kind, ROPE_DIM, spare)
    elif form.kind == FLOAT32:
        _unpack(addresses[0, key], form.storage, query_form.storage, target)
    else:
        _unpack(addresses[0, key], form.storage, query_form.storage, spare)
        narrow(spare, target, LATENT_DIM + ROPE_DIM)


@cached_njit()
def _unpack(packed: int, storage: int, query_storage: int, target: int) -> None:
    widen(packed, storage, target, LATENT_DIM)
    widen(packed + ROPE_OFFSET, query_storage, target + 4 * LATENT_DIM, ROPE_DIM)
    for group, scale in enumerate(array_at(packed + SCALES_OFFSET, LATENT_DIM // SCALE_GROUP, np.float32)):
        part = array_at(target + 4 * group * SCALE_GROUP, SCALE_GROUP, np.float32)
        if query_storage == BFLOAT16:
            for i in range(SCALE_GROUP):
                part[i] = round_to_bfloat16(part[i] * scale)
        else:
            for i in range(SCALE_GROUP):
                part[i] = round_to_float16(part[i] * scale)
