"""Dense attention with sparse attention's Triton kernels. A tile within one page is read without packing."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.kernels.triton.target import target_of
from perfkit.operators.attention.reference import NAMES
from perfkit.operators.attention.triton_launch import queries_of, source_of
from perfkit.operators.attention.triton_phases import PhaseTiling, attend, largest_tile
from perfkit.operators.batch.layout import CAUSAL
from perfkit.operators.batch.triton_launch import Layout
from perfkit.operators.dense_attention.case import DenseAttention
from perfkit.operators.dense_attention.contract import DENSE_ATTENTION
from perfkit.operators.dense_attention.reference import LENGTH_NAMES, as_sparse_arguments


@dataclass(frozen=True)
class Tiling(PhaseTiling):
    """A tile of `head_tile` heads holds several queries of a request, if they fit."""

    def resolved(self, arguments: Arguments) -> "Tiling":
        target = target_of(arguments["query"])
        max_heads, max_keys = largest_tile(target)
        tiling = replace(self, key_tile=self.key_tile or math.gcd(max_keys, arguments["block_size"]))
        query_tile = _query_tile(arguments, self.head_tile or max_heads, tiling.key_tile)
        tokens, heads, _ = arguments["query"].shape
        sizes = tokens // query_tile, heads * query_tile, _max_keys(arguments)
        return tiling.for_sizes(DENSE_ATTENTION.name, target, *sizes, _packs(arguments, tiling.key_tile))


def tiled(*, tiling: Tiling, **arguments: Any) -> tuple[Tensor, Tensor]:
    query = arguments["query"]
    query_tile = _query_tile(arguments, tiling.head_tile, tiling.key_tile)
    sparse = as_sparse_arguments(arguments)
    for name in ("query", "query_rope"):
        sparse[name] = arguments[name].unflatten(0, (-1, query_tile)).flatten(1, 2)
    if packs := _packs(arguments, tiling.key_tile):
        sparse |= {new: _on_device(tuple(arguments[old]), query.device) for old, new in LENGTH_NAMES.items()}
    layout = Layout(DENSE_ATTENTION.name, sparse, NAMES)
    keys = [source_of(layout, _max_keys(arguments))] if packs else _pages(layout, arguments, query_tile)
    (out,) = attend(queries_of(layout, arguments["softmax_scale"]), keys, tiling, "none")
    return out.view(query.shape), query.new_empty(0, dtype=torch.float32)


def scratch_bytes(case: DenseAttention, tiling: Tiling) -> int:
    packs = bool(tiling.key_tile and case.page_size % tiling.key_tile)
    return tiling.most_bytes(case.query_tokens, case.heads, case.longest_kv_len, packs)


def _max_keys(arguments: Arguments) -> int:
    return int(max(1, *arguments["actual_seq_kvlen"]))


def _packs(arguments: Arguments, key_tile: int) -> bool:
    return bool(arguments["block_size"] % key_tile)


def _query_tile(arguments: Arguments, head_tile: int, key_tile: int) -> int:
    """Return the most queries that fit in a tile of heads, such that no tile has queries of two requests."""
    if _packs(arguments, key_tile):
        return 1
    tokens, heads, _ = arguments["query"].shape
    common = math.gcd(tokens, *arguments["actual_seq_qlen"])
    return max((count for count in range(1, head_tile // heads + 1) if common % count == 0), default=1)


def _pages(layout: Layout, arguments: Arguments, query_tile: int) -> dict[str, Any]:
    """Return `attention_tiles`' arguments for reading the cache in place."""
    (key, page_stride), (key_rope, rope_page_stride) = layout.pages("key"), layout.pages("key_rope")
    table, is_causal = layout.dense("block_table"), bool(arguments["sparse_mode"] == CAUSAL)
    lengths = (tuple(arguments[name]) for name in LENGTH_NAMES)
    row_requests, counts = _by_row(*lengths, layout.rows, query_tile, is_causal, key.device)
    return {
        "key": key,
        "key_rope": key_rope,
        "page_stride": page_stride,
        "rope_page_stride": rope_page_stride,
        "counts": counts,
        "row_requests": row_requests,
        "block_table": table,
        "table_width": table.shape[1],
        "PAGE_SIZE": layout.page_size,
        "QUERY_HEADS": layout.heads // query_tile if is_causal and query_tile > 1 else 0,
    }


@lru_cache(maxsize=4096)
def _by_row(
    prefix_sums: tuple[int, ...],
    kv_lengths: tuple[int, ...],
    rows: int,
    query_tile: int,
    is_causal: bool,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Return each row's request, and the keys that its last query sees. A padding row sees none."""
    requests, counts = [0] * rows, [0] * rows
    for request, (start, stop) in enumerate(pairwise([0, *prefix_sums])):
        for row in range(start // query_tile, stop // query_tile):
            later_queries = stop - (row + 1) * query_tile if is_causal else 0
            requests[row], counts[row] = request, max(0, kv_lengths[request] - later_queries)
    return _on_device(tuple(requests), device), _on_device(tuple(counts), device)


@lru_cache(maxsize=4096)
def _on_device(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """The layers of a step share their lengths. A copy in each call would be timed, and break a graph."""
    return torch.tensor(lengths, dtype=torch.int32, device="cpu").to(device)
