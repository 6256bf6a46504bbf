"""Launching sparse attention's Triton kernels without indices, so that they read all visible keys."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.kernels.triton.target import target_of
from perfkit.kernels.triton.tiling import padded
from perfkit.operators.attention import triton_launch as sparse
from perfkit.operators.dense_attention.contract import DENSE_ATTENTION
from perfkit.operators.dense_attention.reference import LENGTH_NAMES, as_sparse_arguments

# Heads and keys. Keys that are not gathered bypass the unified buffer, so this exceeds sparse attention's.
NPU_TILE = 32, 128


@dataclass(frozen=True)
class Tiling(sparse.Tiling):
    """A tile of `head_tile` heads holds several queries of a request, if they fit."""

    def resolved(self, arguments: Arguments) -> sparse.Tiling:
        target = target_of(arguments["query"])
        max_heads, max_keys = NPU_TILE if target.is_npu else sparse.largest_tile(target, is_quantised=False)
        grouped = _grouped(arguments, _query_tile(arguments, self.head_tile or max_heads))
        head_tile = self.head_tile or min(max(16, padded(grouped["query"].shape[1])), max_heads)
        # A tile that divides the page size is read without a gather.
        key_tile = self.key_tile or math.gcd(max_keys, arguments["block_size"])
        tiling = replace(self, head_tile=head_tile, key_tile=key_tile)
        return tiling.for_keys(DENSE_ATTENTION.name, grouped, max(1, *arguments["actual_seq_kvlen"]))


def tiled(*, tiling: sparse.Tiling, **arguments: Any) -> tuple[Tensor, Tensor]:
    query = arguments["query"]
    query_tile = _query_tile(arguments, tiling.head_tile)
    lengths = {new: _on_device(tuple(arguments[old]), query.device) for old, new in LENGTH_NAMES.items()}
    out, no_statistic, _ = sparse.launch(
        DENSE_ATTENTION.name, _grouped(arguments, query_tile) | lengths, tiling, query_tile
    )
    return out.view(query.shape), no_statistic


def _query_tile(arguments: Arguments, head_tile: int) -> int:
    """Return the most queries that fit in a tile of heads, such that no tile has queries of two requests."""
    tokens, heads, _ = arguments["query"].shape
    common = math.gcd(tokens, *arguments["actual_seq_qlen"])
    return max((count for count in range(1, head_tile // heads + 1) if common % count == 0), default=1)


def _grouped(arguments: Arguments, query_tile: int) -> dict[str, Any]:
    """Return the kernel's arguments, where one row has the heads of `query_tile` queries."""
    queries = {
        name: arguments[name].unflatten(0, (-1, query_tile)).flatten(1, 2) for name in ("query", "query_rope")
    }
    return as_sparse_arguments(arguments) | queries


@lru_cache(maxsize=4096)
def _on_device(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """The layers of a step share their lengths. A copy in each call would be timed, and break a graph."""
    return torch.tensor(lengths, dtype=torch.int32, device="cpu").to(device)
