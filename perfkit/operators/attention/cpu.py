"""Tiled attention: each core gathers tiles of one query's keys, and runs an online softmax over them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import knob
from perfkit.kernels.cpu.cores import CORE_COUNTS, default_cores, traced, using_cores
from perfkit.operators.attention.cpu_gather import Keys
from perfkit.operators.attention.cpu_kernel import LARGEST, PART_WIDTH, TOTAL, Tiles, attend_rows
from perfkit.operators.attention.reference import AttentionCall
from perfkit.operators.batch.case import BatchCase
from perfkit.operators.batch.cpu_gather import Format
from perfkit.operators.batch.layout import Request
from perfkit.operators.batch.quant import LATENT_DIM

_KEY_TILE = 96
_MAX_SPLITS = 64
# With this many queries for each core, the cores are evenly loaded without splitting the keys.
_ENOUGH_ROWS_PER_CORE = 4
_LEAST_SPLIT_KEYS = 128
# These bound the memory of one launch: its partial results, and the addresses of its keys.
_PART_ROWS_PER_CORE = 512
_KEYS_PER_LAUNCH = 2**20

AddressesOf = Callable[[Request, int], np.ndarray | None]
"""Returns the addresses of the keys that a query row attends to, as `Keys.addresses` does. None skips it."""


@dataclass(frozen=True)
class AttentionTiling:
    ignores_contents: ClassVar = True

    cores: int = knob(CORE_COUNTS)
    head_tile: int = knob(range(1, 129))
    key_tile: int = knob(range(1, 2**16 + 1), _KEY_TILE)
    kv_splits: int = knob(range(1, _MAX_SPLITS + 1))

    def resolved(self, arguments: Arguments) -> Self:
        selected = arguments["sparse_indices"].shape[-1] * arguments["sparse_block_size"]
        return self.for_keys(arguments["query"], selected)

    def for_keys(self, query: Tensor, max_keys: int) -> Self:
        """Return the tiling for queries that each attend to at most `max_keys` keys."""
        cores, rows = self.cores or default_cores(), max(1, query.shape[:-2].numel())
        useful_splits = ceil_div(_ENOUGH_ROWS_PER_CORE * cores, rows), max(1, max_keys // _LEAST_SPLIT_KEYS)
        splits = self.kv_splits or min(cores, _MAX_SPLITS, *useful_splits)
        return replace(self, cores=cores, head_tile=self.head_tile or query.shape[-2], kv_splits=splits)


def scratch_bytes(case: BatchCase, tiling: AttentionTiling) -> int:
    cores, row_bytes = tiling.cores or default_cores(), 4 * PART_WIDTH
    parts = _PART_ROWS_PER_CORE + case.heads * (tiling.kv_splits or min(cores, _MAX_SPLITS))
    # A key takes about one row, half a row as a value, and up to one row of logits and weights.
    tiles = 3 * (min(tiling.key_tile, case.longest_kv_len) + case.heads)
    addresses = min(_KEYS_PER_LAUNCH + case.longest_kv_len, case.query_tokens * case.longest_kv_len)
    return cores * (parts + tiles) * row_bytes + 64 * addresses


def tiled(*, tiling: AttentionTiling, **arguments: Any) -> Tensor | tuple[Tensor, ...]:
    return attend_selected(AttentionCall(arguments), tiling)


def attend_selected(call: AttentionCall, tiling: AttentionTiling) -> Tensor | tuple[Tensor, ...]:
    keys = Keys(call)
    return attend(
        call, lambda request, row: keys.addresses(request, call.selected(request, row).numpy()), tiling
    )


def attend(
    call: AttentionCall, addresses_of: AddressesOf, tiling: AttentionTiling
) -> Tensor | tuple[Tensor, ...]:
    forms = [Format.of(tensor.dtype, call.query.dtype) for tensor in (call.query, call.key)]
    sinks = np.full(call.heads, -np.inf, np.float32)
    if call.sinks is not None:
        sinks[:] = call.sinks.numpy(force=True)
    max_rows = tiling.cores * ceil_div(_PART_ROWS_PER_CORE, call.heads * tiling.kv_splits)
    buffer = np.empty((max_rows, tiling.kv_splits, call.heads, PART_WIDTH), np.float32)
    with using_cores(tiling.cores):
        result = call.blank(call.batch.row_count)
        for rows, addresses in _launches(call, addresses_of, max_rows):
            counts = [row_addresses.shape[1] for row_addresses in addresses]
            tiles = Tiles(
                min(tiling.head_tile, call.heads), min(tiling.key_tile, max(1, *counts)), tiling.cores
            )
            queries = call.stored_queries(rows).detach().contiguous().view(torch.uint16).numpy()
            keys, parts = (np.hstack(addresses), np.cumsum([0, *counts])), buffer[: len(counts)]
            with traced("attention"):
                attend_rows(queries, *keys, sinks, call.scale, *forms, tiles, parts)
            merged = torch.from_numpy(parts[:, 0])
            result.out[rows] = merged[..., :LATENT_DIM]
            result.max[rows], result.sum[rows] = merged[..., LARGEST], merged[..., TOTAL]
        return call.result(result)


def _launches(
    call: AttentionCall, addresses_of: AddressesOf, max_rows: int
) -> Iterator[tuple[slice, list[np.ndarray]]]:
    """Yield runs of consecutive rows, with the addresses of each row's keys."""
    addresses: list[np.ndarray] = []
    first = keys = 0
    for request, row in call.batch.seeing_rows():
        if (row_addresses := addresses_of(request, row)) is None:
            continue
        if addresses and (
            row > first + len(addresses) or len(addresses) == max_rows or keys >= _KEYS_PER_LAUNCH
        ):
            yield slice(first, first + len(addresses)), addresses
            addresses = []
        if not addresses:
            first, keys = row, 0
        addresses.append(row_addresses)
        keys += row_addresses.shape[1]
    if addresses:
        yield slice(first, first + len(addresses)), addresses
