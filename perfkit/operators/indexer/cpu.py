"""The tiled indexer: score a tile of keys and sum over its heads, tile by tile, then take the top-k."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.tiling import knob
from perfkit.kernels.cpu.cores import CORE_COUNTS, default_cores, traced, using_cores
from perfkit.kernels.cpu.floats import bits_of, drop_bits
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.kernels.products import dot_rows, has_int8_product
from perfkit.operators.batch.cpu_gather import CacheReader, Locations
from perfkit.operators.batch.layout import Batch, Request
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.contract import HEAD_DIM, NAMES
from perfkit.operators.indexer.reference import IndexerCall

# Without it, float32 is just as exact for these sums.
_HAS_INT8_PRODUCT = has_int8_product()
# oneDNN repacks the keys for every product, so the fastest tile that fits L2 has many queries and few keys.
_HEAD_ROWS = 2048
_DOTS_PER_CORE = 2**18
_KEYS_PER_STRIP = 512


@dataclass(frozen=True)
class IndexerTiling:
    cores: int = knob(CORE_COUNTS)
    query_tile: int = knob(range(1, _HEAD_ROWS + 1))
    key_tile: int = knob(range(1, 2**17 + 1))

    def resolved(self, arguments: Arguments) -> "IndexerTiling":
        heads = arguments["query"].shape[-2]
        cores = self.cores or default_cores()
        max_q_len = max(len(request.rows) for request in Batch(arguments, NAMES).requests)
        query_tile = self.query_tile or max(1, min(max_q_len, _HEAD_ROWS // heads))
        max_keys = cores * _DOTS_PER_CORE // max(query_tile * heads, HEAD_DIM)
        key_tile = self.key_tile or min(max(128, max_keys // 128 * 128), 2**17)
        return IndexerTiling(cores, query_tile, key_tile)


def tiled(*, tiling: IndexerTiling, **arguments: Any) -> Tensor | tuple[Tensor, ...]:
    with using_cores(tiling.cores):
        call = IndexerCall(arguments)
        indices, values = call.blank()
        index_rows, value_rows = indices.numpy(), values.numpy()
        scorer = _Scorer(call, tiling.key_tile)
        for request in call.batch.requests:
            for start in range(0, len(request.seeing_rows), tiling.query_tile):
                rows = request.seeing_rows[start : start + tiling.query_tile]
                for row, scores in zip(rows, scorer.scores(request, rows), strict=True):
                    best = _best(scores[: request.visible(row)], call.topk)
                    index_rows[row, : len(best)] = best
                    if call.returns_values:
                        value_rows[row, : len(best)] = scores[best]
        return call.result(indices, values)


def scratch_bytes(case: Indexer, tiling: IndexerTiling) -> int:
    queries = min(tiling.query_tile or max(1, _HEAD_ROWS // case.heads), case.query_tokens)
    keys = min(tiling.key_tile or 0, case.longest_kv_len)
    return 8 * queries * (case.longest_kv_len + case.heads * keys)


class _Scorer:
    def __init__(self, call: IndexerCall, key_tile: int) -> None:
        self._call, self._key_tile = call, key_tile
        self._keys = CacheReader(call.key)
        self._uses_int8_product = call.quant == "int8" and _HAS_INT8_PRODUCT
        dtype = torch.int8 if self._uses_int8_product else torch.float32
        self._buffer = call.key.new_empty((key_tile, HEAD_DIM), dtype=dtype)
        self._weights = call.weights.contiguous().numpy(force=True)

    def scores(self, request: Request, rows: range) -> np.ndarray:
        """Return each row's scores for the keys that the last row sees."""
        call = self._call
        row_slice = slice(rows.start, rows.stop)
        queries = call.query[row_slice] if self._uses_int8_product else call.queries(row_slice)
        queries = queries.flatten(0, 1).contiguous()
        visible = request.visible(rows[-1])
        pages, slots = call.batch.locate(request, torch.arange(visible))
        scores = np.empty((len(rows), visible), np.float32)
        for start in range(0, visible, self._key_tile):
            tile = slice(start, start + self._key_tile)
            dots = self._dots(queries, (pages[tile], slots[tile]))
            with traced("sum_heads"):
                _sum_heads(dots.numpy(), self._weights[row_slice], call.quant == "int8", scores, start)
        if call.quant:
            scaled = torch.from_numpy(scores).mul_(call.key_scale[pages, slots].float())
            if call.quant != "int8":
                scaled.copy_(scaled.bfloat16())
        return scores

    def _dots(self, queries: Tensor, locations: Locations) -> Tensor:
        keys = self._buffer[: len(locations[0])]
        if self._uses_int8_product:
            self._keys.copy(locations, keys)
            return torch._int_mm(queries, keys.T)
        self._keys.widen(locations, keys)
        return dot_rows(queries, keys)


@cached_njit(parallel=True)
def _sum_heads(dots: np.ndarray, weights: np.ndarray, rounds: bool, scores: np.ndarray, start: int) -> None:
    """Sum `weight * relu(dot)` over each query's heads, for a strip of keys at a time so that it fits L1."""
    (queries, heads), keys = weights.shape, dots.shape[1]
    strips = -(-keys // _KEYS_PER_STRIP)
    for unit in prange(queries * strips):
        query, strip = divmod(np.int64(unit), strips)
        first = strip * _KEYS_PER_STRIP
        total = scores[query, start + first : start + min(keys, first + _KEYS_PER_STRIP)]
        for i in range(len(total)):
            total[i] = 0
        for head in range(heads):
            _add_head(dots[query * heads + head, first:], weights[query, head], rounds, total)


@njit(inline="always")
def _add_head(dots: np.ndarray, weight: Any, rounds: bool, total: np.ndarray) -> None:
    zero = np.float32(0)
    if rounds:
        # Divided by INT8_SHRINK, int8 dot products are normal float16 numbers, so only round the significand.
        for i in range(len(total)):
            total[i] += weight * drop_bits(max(np.float32(dots[i]), zero), 13)
    else:
        for i in range(len(total)):
            total[i] += weight * max(np.float32(dots[i]), zero)


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the best `count` positions by falling score. In a tie the lower position comes first."""
    # NumPy partitions plain integers with vector instructions, several times faster than torch.topk.
    with traced("top_k"):
        ranks: np.ndarray = _ranks(scores)
        if count < len(ranks):
            ranks.partition(count - 1)
        return np.sort(ranks[:count]) & 0xFFFFFFFF


@cached_njit()
def _ranks(scores: np.ndarray) -> np.ndarray:
    """Return integers that rise as the score falls, with the position in their low 32 bits."""
    ranks = np.empty(len(scores), np.int64)
    for position in range(len(scores)):
        bits = np.int64(np.int32(bits_of(scores[position])))
        falling = bits & 0x7FFFFFFF if bits < 0 else -bits
        ranks[position] = falling << 32 | position
    return ranks
