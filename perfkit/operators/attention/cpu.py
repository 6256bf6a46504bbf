"""Tiled sparse attention: gather a tile of selected keys, then online softmax."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.tiling import knob
from perfkit.kernels.cpu.cores import CORE_COUNTS, default_cores, using_cores
from perfkit.kernels.products import dot_rows
from perfkit.operators.attention.cpu_gather import KeyReader, key_reader
from perfkit.operators.attention.reference import AttentionCall
from perfkit.operators.attention.softmax import Partial, merge
from perfkit.operators.batch.layout import Request

_KEY_TILE = 2048


@dataclass(frozen=True)
class AttentionTiling:
    cores: int = knob(CORE_COUNTS)
    head_tile: int = knob(range(1, 129))
    key_tile: int = knob(range(1, 2**16 + 1))
    kv_splits: int = knob(range(1, 65), 1)

    def resolved(self, arguments: Arguments) -> "AttentionTiling":
        selected = arguments["sparse_indices"].shape[-1] * arguments["sparse_block_size"]
        return AttentionTiling(
            self.cores or default_cores(),
            self.head_tile or arguments["query"].shape[-2],
            self.key_tile or min(selected, _KEY_TILE),
            self.kv_splits,
        )


def tiled(*, tiling: AttentionTiling, **arguments: Any) -> Tensor | tuple[Tensor, ...]:
    with using_cores(tiling.cores):
        call = AttentionCall(arguments)
        read = key_reader(call, tiling.key_tile)
        result = call.blank(call.batch.row_count)
        head_tiles = [
            slice(start, start + tiling.head_tile) for start in range(0, call.heads, tiling.head_tile)
        ]
        sinks = [] if call.sinks is None else [[Partial.of_sinks(call.sinks[heads]) for heads in head_tiles]]
        for request, row in call.batch.seeing_rows():
            queries = (call.queries(row) * call.scale).split(tiling.head_tile)
            splits = call.selected(request, row).tensor_split(tiling.kv_splits)
            parts = [
                _attend(queries, request, split, read, tiling.key_tile) for split in splits if len(split)
            ]
            for heads, head_parts in zip(head_tiles, zip(*parts, *sinks, strict=True), strict=False):
                attended = reduce(Partial.merged, head_parts).finished()
                result.out[row, heads], result.max[row, heads], result.sum[row, heads] = attended
        return call.result(result)


def _attend(
    queries: tuple[Tensor, ...], request: Request, positions: Tensor, read: KeyReader, key_tile: int
) -> list[Any]:
    """Return a `Partial` for each tile of heads. Each tile of keys is gathered once for all of them."""
    parts: list[Any] = [None] * len(queries)
    for tile in positions.split(key_tile):
        keys = read(request, tile)
        parts = [
            merge(part, Partial.over(dot_rows(query, keys), keys))
            for part, query in zip(parts, queries, strict=True)
        ]
    return parts
