"""Attention on the CPU, from the addresses of each query's keys. Every kind of attention uses this kernel."""

from typing import NamedTuple

import numpy as np
from numba import int64, njit, prange

from perfkit.kernels.cpu.addresses import address_of, array_at
from perfkit.kernels.cpu.floats import bits_of, exp_below_zero, round_to_bfloat16
from perfkit.kernels.cpu.jit import cached_njit
from perfkit.kernels.cpu.product import BFLOAT16_PAIR, multiply, new_matrix
from perfkit.operators.attention.cpu_gather import key_bytes, read_key
from perfkit.operators.batch.cpu_gather import Format, transpose_queries
from perfkit.operators.batch.quant import LATENT_DIM, ROPE_DIM

# With a finite lower bound, a part with no key gets a weight of 0 and not NaN.
_LOWEST_LOGIT = np.finfo(np.float32).min
# A part has a row for each head: the weighted sum of the values, the largest logit, and the weights' sum.
LARGEST, TOTAL, PART_WIDTH = LATENT_DIM, LATENT_DIM + 1, LATENT_DIM + 2


class Tiles(NamedTuple):
    heads: int
    keys: int
    cores: int


class _Buffers(NamedTuple):
    """One core's matrices. `values` is `keys`, unless a word holds a pair."""

    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    dots: np.ndarray
    weights: np.ndarray
    part: np.ndarray
    spare: np.ndarray


@cached_njit(parallel=True)
def attend_rows(
    queries: np.ndarray,
    addresses: np.ndarray,
    starts: np.ndarray,
    sinks: np.ndarray,
    scale: float,
    query_form: Format,
    key_form: Format,
    tiles: Tiles,
    parts: np.ndarray,
) -> None:
    """Attend each query to the keys from `starts[row]` to `starts[row + 1]`.

    `parts` is `[rows, splits, heads, PART_WIDTH]`, and the results are left in its first split.
    """
    rows, _, heads, _ = parts.shape
    for core in prange(tiles.cores):
        _run_core(queries, addresses, starts, scale, query_form, key_form, tiles, parts, int64(core))
    for index in prange(rows * heads):
        row, head = divmod(int64(index), heads)
        _merge(parts, row, head, sinks[head])


@cached_njit()
def _run_core(
    queries: np.ndarray,
    addresses: np.ndarray,
    starts: np.ndarray,
    scale: float,
    query_form: Format,
    key_form: Format,
    tiles: Tiles,
    parts: np.ndarray,
    core: int,
) -> None:
    """Run one core's units of work. A unit is one query, one tile of its heads and one split of its keys."""
    rows, splits, all_heads, _ = parts.shape
    width, head_tiles = queries.shape[2], -(-all_heads // tiles.heads)
    buffers = _new_buffers(tiles, width, key_form.kind)
    part = buffers.part
    for unit in range(core, rows * head_tiles * splits, tiles.cores):
        tile, split = divmod(unit, splits)
        row, first_head = tile // head_tiles, tile % head_tiles * tiles.heads
        heads, all_keys = min(tiles.heads, all_heads - first_head), starts[row + 1] - starts[row]
        first, stop = starts[row] + all_keys * split // splits, starts[row] + all_keys * (split + 1) // splits
        query = address_of(queries, row) + first_head * queries.strides[1]
        transpose_queries(query, query_form, heads, width, buffers.queries)
        part.fill(0)
        for head in range(heads):
            part[head, LARGEST] = _LOWEST_LOGIT
        for start in range(first, stop, tiles.keys):
            count = min(tiles.keys, stop - start)
            later = slice(start + count, min(stop, start + 2 * count))
            _add_keys(addresses, start, later, (count, width, heads), scale, query_form, key_form, buffers)
        for head in range(heads):
            for i in range(PART_WIDTH):
                parts[row, split, first_head + head, i] = part[head, i]


@njit(inline="always")
def _new_buffers(tiles: Tiles, width: int, kind: int) -> _Buffers:
    keys = new_matrix(tiles.keys, width // kind)
    return _Buffers(
        new_matrix(width // kind, tiles.heads),
        keys,
        new_matrix(-(-tiles.keys // 2), LATENT_DIM) if kind == BFLOAT16_PAIR else keys,
        new_matrix(tiles.keys, tiles.heads),
        new_matrix(tiles.heads, tiles.keys),
        new_matrix(tiles.heads, PART_WIDTH),
        new_matrix(1, max(width, tiles.keys)),
    )


@njit(inline="always")
def _add_keys(
    addresses: np.ndarray,
    start: int,
    later: slice,
    shape: tuple[int, int, int],
    scale: float,
    query_form: Format,
    key_form: Format,
    buffers: _Buffers,
) -> None:
    """Add a tile of keys to the part, and prefetch the `later` ones. `shape` is keys, width and heads."""
    queries, keys, values, dots, weights, part, spare_row = buffers
    count, width, heads = shape
    kind, spare = key_form.kind, address_of(spare_row, 0)
    for key in range(count):
        read_key(addresses, start + key, key_form, query_form, address_of(keys, key), spare)
    rope_bytes = 2 * ROPE_DIM if len(addresses) == 2 else 0
    multiply(
        kind, keys, queries, dots, (count, width // kind, heads), False, addresses[-1, later], rope_bytes
    )
    _softmax_step(dots, count, heads, np.float32(scale), kind, spare, weights, part)
    if kind == BFLOAT16_PAIR:
        _pair_rows(keys, count, values)
    shape = heads, -(-count // kind), LATENT_DIM
    multiply(kind, weights, values, part, shape, True, addresses[0, later], key_bytes(key_form))


@cached_njit()
def _softmax_step(
    dots: np.ndarray,
    count: int,
    heads: int,
    scale: np.float32,
    kind: int,
    spare: int,
    weights: np.ndarray,
    part: np.ndarray,
) -> None:
    """Turn `[keys, heads]` dot products into `[heads, keys]` weights, and rescale the part so far."""
    for head in range(heads):
        row = array_at(spare if kind == BFLOAT16_PAIR else address_of(weights, head), count, np.float32)
        largest = part[head, LARGEST]
        for key in range(count):
            row[key] = dots[key, head] * scale
            largest = row[key] if row[key] > largest else largest
        if largest > part[head, LARGEST]:
            rescale = exp_below_zero(part[head, LARGEST] - largest)
            for i in range(PART_WIDTH):
                part[head, i] *= rescale
            part[head, LARGEST] = largest
        for key in range(count):
            row[key] = exp_below_zero(row[key] - largest)
        part[head, TOTAL] += _sum(row)
        if kind == BFLOAT16_PAIR:
            halves = array_at(address_of(weights, head), count + 1, np.uint16)
            for key in range(count):
                halves[key] = bits_of(round_to_bfloat16(row[key])) >> 16
            halves[count] = 0


@cached_njit(fastmath={"reassoc"})
def _sum(values: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(values)):
        total += values[i]
    return total


@cached_njit()
def _pair_rows(keys: np.ndarray, count: int, values: np.ndarray) -> None:
    """Put the same element of two keys into each word, since the second product sums over keys."""
    if count % 2:
        keys[count].fill(0)
    for pair in range(-(-count // 2)):
        low = array_at(address_of(keys, 2 * pair), LATENT_DIM, np.uint16)
        high = array_at(address_of(keys, 2 * pair + 1), LATENT_DIM, np.uint16)
        words = array_at(address_of(values, pair), LATENT_DIM, np.uint32)
        for i in range(LATENT_DIM):
            words[i] = np.uint32(high[i]) << 16 | low[i]


@cached_njit()
def _merge(parts: np.ndarray, row: int, head: int, sink: float) -> None:
    """Merge one head's splits and its sink, which is a logit with no value, and divide by the sum."""
    splits = parts.shape[1]
    largest = np.float32(sink)
    for split in range(splits):
        largest = max(largest, parts[row, split, head, LARGEST])
    total = exp_below_zero(np.float32(sink) - largest)
    for split in range(splits):
        total += parts[row, split, head, TOTAL] * exp_below_zero(parts[row, split, head, LARGEST] - largest)
    for split in range(splits):
        # The largest logit has weight 1, so the sum is below 1 only in a row with no key, where it is 0.
        weight = exp_below_zero(parts[row, split, head, LARGEST] - largest) / max(total, np.float32(1))
        if split == 0:
            for i in range(LATENT_DIM):
                parts[row, 0, head, i] *= weight
        else:
            for i in range(LATENT_DIM):
                parts[row, 0, head, i] += weight * parts[row, split, head, i]
    if total == 0 or (np.isnan(total) and largest < np.inf):
        largest = total
    parts[row, 0, head, LARGEST], parts[row, 0, head, TOTAL] = largest, total
