"""The tiled indexer: each core scores tiles of keys and sums over the heads. Then it takes the top-k."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import int64, njit, prange
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.tiling import knob
from perfkit.kernels.cpu.addresses import address_of, array_at
from perfkit.kernels.cpu.cores import CORE_COUNTS, default_cores, traced, using_cores
from perfkit.kernels.cpu.floats import bits_of, drop_bits, round_to_bfloat16, widen_float16
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.kernels.cpu.product import BLOCK_ROWS, INT8_QUAD, LINE_WORDS, multiply, new_matrix
from perfkit.operators.batch.cpu_gather import INT8, Cache, Format, read_words, transpose_queries
from perfkit.operators.batch.layout import Batch
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.contract import HEAD_DIM, NAMES
from perfkit.operators.indexer.reference import IndexerCall

# The queries of a tile stay in L2, and its keys in L1.
_HEAD_ROWS = 512
_KEY_TILE = 36
_SIGN_BITS = np.uint32(0x80808080)


@dataclass(frozen=True)
class IndexerTiling:
    cores: int = knob(CORE_COUNTS)
    query_tile: int = knob(range(1, 2049))
    key_tile: int = knob(range(1, 2**17 + 1), _KEY_TILE)

    def resolved(self, arguments: Arguments) -> "IndexerTiling":
        max_q_len = max(len(request.rows) for request in Batch(arguments, NAMES).requests)
        query_tile = self.query_tile or max(1, min(max_q_len, _HEAD_ROWS // arguments["query"].shape[-2]))
        return IndexerTiling(self.cores or default_cores(), query_tile, self.key_tile)


def tiled(*, tiling: IndexerTiling, **arguments: Any) -> Tensor | tuple[Tensor, ...]:
    with using_cores(tiling.cores):
        call = IndexerCall(arguments)
        indices, values = call.blank()
        index_rows, value_rows = indices.numpy(), values.numpy()
        form = Format.of(call.key.dtype, call.key.dtype)
        caches = [Cache(call.batch, call.key)]
        scale_bytes = call.key_scale.itemsize if call.quant else 0
        if call.quant:
            caches.append(Cache(call.batch, call.key_scale[..., None]))
        queries = call.query.detach().contiguous().view(torch.uint8).numpy()
        weights = call.weights.contiguous().numpy(force=True)
        for request in call.batch.requests:
            if not request.seeing_rows:
                continue
            addresses = [cache.addresses(request, np.arange(request.kv_len)) for cache in caches]
            keys = addresses[0], addresses[-1], scale_bytes, form
            for start in range(0, len(request.seeing_rows), tiling.query_tile):
                rows = request.seeing_rows[start : start + tiling.query_tile]
                tile = queries[rows.start : rows.stop], weights[rows.start : rows.stop]
                scores = np.empty((len(rows), request.visible(rows[-1])), np.float32)
                with traced("indexer_scores"):
                    _score(*tile, *keys, scores, tiling.key_tile, tiling.cores)
                for row, row_scores in zip(rows, scores, strict=True):
                    best = _best(row_scores[: request.visible(row)], call.topk)
                    index_rows[row, : len(best)] = best
                    if call.returns_values:
                        value_rows[row, : len(best)] = row_scores[best]
        return call.result(indices, values)


def scratch_bytes(case: Indexer, tiling: IndexerTiling) -> int:
    queries = min(tiling.query_tile or max(1, _HEAD_ROWS // case.heads), case.query_tokens)
    cores, head_columns = tiling.cores or default_cores(), case.heads + 2 * LINE_WORDS
    key_tiles = min(cores * tiling.key_tile, case.longest_kv_len) * (HEAD_DIM + LINE_WORDS + head_columns)
    query_tiles = cores * queries * (HEAD_DIM + BLOCK_ROWS) * head_columns
    return (4 * queries + 32) * case.longest_kv_len + 4 * (key_tiles + query_tiles)


@cached_njit(parallel=True)
def _score(
    queries: np.ndarray,
    weights: np.ndarray,
    keys: np.ndarray,
    scales: np.ndarray,
    scale_bytes: int,
    form: Format,
    scores: np.ndarray,
    key_tile: int,
    cores: int,
) -> None:
    """Give each core an even share of the keys. `keys` and `scales` are addresses."""
    count = scores.shape[1]
    for core in prange(cores):
        first, stop = count * int64(core) // cores, count * (int64(core) + 1) // cores
        _score_share(queries, weights, keys, form, scores, first, stop, key_tile)
        if scale_bytes:
            _apply_scales(scales, scale_bytes, form.storage == INT8, scores, first, stop)


@cached_njit()
def _score_share(
    queries: np.ndarray,
    weights: np.ndarray,
    keys: np.ndarray,
    form: Format,
    scores: np.ndarray,
    first: int,
    stop: int,
    key_tile: int,
) -> None:
    heads, depth = weights.shape[1], HEAD_DIM // form.kind
    key_tile = max(1, min(key_tile, stop - first))
    tile, dots, spare = new_matrix(key_tile, depth), new_matrix(key_tile, heads), new_matrix(1, HEAD_DIM)
    columns = [new_matrix(depth, heads) for _ in range(len(queries))]
    excess = np.zeros(weights.shape, np.float32)
    for query in range(len(queries)):
        transpose_queries(address_of(queries, query), form, heads, HEAD_DIM, columns[query])
        if form.kind == INT8_QUAD:
            # The int8 units take unsigned keys. Adding 128 to each key adds this much to a dot product.
            for head in range(heads):
                excess[query, head] = 128 * _sum_of_int8(queries[query, head])
    for start in range(first, stop, key_tile):
        count = min(key_tile, stop - start)
        for key in range(count):
            read_words(keys[start + key], form, address_of(tile, key), HEAD_DIM, address_of(spare, 0))
        if form.kind == INT8_QUAD:
            words = array_at(address_of(tile, 0), count * tile.shape[1], np.uint32)
            for i in range(len(words)):
                words[i] ^= _SIGN_BITS
        for query in range(len(queries)):
            later = keys[start + count : min(stop, start + 2 * count) if query == 0 else 0]
            multiply(
                form.kind, tile, columns[query], dots, (count, depth, heads), False, later, queries.shape[2]
            )
            totals = array_at(address_of(scores, query) + 4 * start, count, np.float32)
            _sum_heads(dots, weights, excess, query, form.storage == INT8, totals)


@njit(inline="always")
def _sum_of_int8(codes: np.ndarray) -> int:
    total = 0
    for i in range(len(codes)):
        total += int64(np.int8(codes[i]))
    return total


@cached_njit(fastmath={"reassoc", "contract"})
def _sum_heads(
    dots: np.ndarray, weights: np.ndarray, excess: np.ndarray, query: int, is_int8: bool, totals: np.ndarray
) -> None:
    """Sum `weight * relu(dot)` over one query's heads, for each key."""
    zero = np.float32(0)
    for key in range(len(totals)):
        total = zero
        if is_int8:
            # Divided by INT8_SHRINK, these are normal float16 numbers, so only round the significand.
            for head in range(weights.shape[1]):
                total += weights[query, head] * drop_bits(
                    max(dots[key, head] - excess[query, head], zero), 13
                )
        else:
            for head in range(weights.shape[1]):
                total += weights[query, head] * (zero if dots[key, head] < 0 else dots[key, head])
        totals[key] = total


@cached_njit()
def _apply_scales(
    scales: np.ndarray, scale_bytes: int, is_int8: bool, scores: np.ndarray, first: int, stop: int
) -> None:
    """Multiply the scores of 8-bit keys by their scales, which are float16 or float32."""
    for query in range(len(scores)):
        for key in range(first, stop):
            if scale_bytes == 2:
                score = scores[query, key] * widen_float16(array_at(scales[key], 1, np.uint16)[0])
            else:
                score = scores[query, key] * array_at(scales[key], 1, np.float32)[0]
            scores[query, key] = score if is_int8 else round_to_bfloat16(score)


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
        # As in torch.topk, NaN is the best score. Its sign differs between processors.
        falling = np.int64(-(2**31)) if np.isnan(scores[position]) else falling
        ranks[position] = falling << 32 | position
    return ranks
