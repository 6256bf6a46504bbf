"""The indexer: one kernel scores keys on the cube, and one selects each row's best on the vector cores."""

import triton
import triton.language as tl

from perfkit.kernels.triton.counts import COUNTS
from perfkit.operators.batch.triton_kernel import (
    fp8_values,
    key_span,
    locate,
    query_rows,
    request_of,
    visible_keys,
)

HEAD_DIM = tl.constexpr(128)
INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit(do_not_specialize=COUNTS)
def indexer_scores(
    query: tl.tensor,
    key: tl.tensor,
    weights: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    scores: tl.tensor,
    page_stride: tl.tensor,
    scale_page_stride: tl.tensor,
    first_row: tl.tensor,
    stop_row: tl.tensor,
    score_stride: tl.tensor,
    splits: tl.tensor,
    q_lengths: tl.tensor,
    kv_lengths: tl.tensor,
    block_table: tl.tensor,
    requests: tl.tensor,
    padded_q_len: tl.tensor,
    padded_kv_len: tl.tensor,
    table_width: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    QUERY_TND: tl.constexpr,
    KEY_TND: tl.constexpr,
    CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    FP8_AS_BYTES: tl.constexpr,
) -> None:
    """Score rows `first_row` to `stop_row`. A unit of work is a tile of queries and one split of its keys."""
    cores, first_unit = tl.num_programs(0), tl.program_id(0)
    token, head_row = tl.arange(0, QUERY_TILE), tl.arange(0, QUERY_TILE * HEADS)
    lane, dim = tl.arange(0, KEY_TILE), tl.arange(0, HEAD_DIM)
    for number in range(requests):
        request = tl.cast(number, tl.int32)
        request_first, request_stop = query_rows(request, q_lengths, padded_q_len, QUERY_TND)
        first_slot, kv_len = key_span(request, kv_lengths, padded_kv_len, KEY_TND)
        start, stop = tl.maximum(request_first, first_row), tl.minimum(request_stop, stop_row)
        units = tl.cdiv(tl.maximum(stop - start, 0), QUERY_TILE) * splits
        for unit in range(first_unit, units, cores):
            row = start + unit // splits * QUERY_TILE
            tokens = tl.minimum(stop - row, QUERY_TILE)
            visible = visible_keys(row + tokens - 1, request_stop, kv_len, CAUSAL)
            split_keys = tl.cdiv(tl.cdiv(visible, KEY_TILE), splits) * KEY_TILE

            heads, in_use = row.to(tl.int64) * HEADS + head_row, head_row < tokens * HEADS
            queries = tl.load(query + heads[:, None] * HEAD_DIM + dim[None, :], in_use[:, None], 0.0)
            weight = tl.load(weights + heads, in_use, 0.0).to(tl.float32)
            if query_scale is not None:
                weight *= tl.load(query_scale + heads, in_use, 0.0).to(tl.float32)
            if FP8_AS_BYTES:
                queries = fp8_values(queries)
            row_scores = scores + (row - first_row).to(tl.int64) * score_stride

            first = unit % splits * split_keys
            for position in range(first, tl.minimum(first + split_keys, visible), KEY_TILE):
                is_visible = lane < visible - position
                # A tile that lies within one page is one contiguous copy. Any other is gathered.
                if PAGE_SIZE % KEY_TILE == 0:
                    slot = first_slot + position
                    page, tile_slot = locate(request, slot, block_table, table_width, PAGE_SIZE, KEY_TND)
                    slots = tile_slot + lane
                else:
                    positions = tl.minimum(position + lane, visible - 1)
                    page, slots = locate(request, positions, block_table, table_width, PAGE_SIZE, KEY_TND)
                starts = page * page_stride + slots * HEAD_DIM
                keys = tl.load(key + starts[:, None] + dim[None, :], is_visible[:, None], 0.0)
                if FP8_AS_BYTES:
                    keys = fp8_values(keys)
                dots = tl.dot(queries, tl.trans(keys)).to(tl.float32)
                weighted = tl.maximum(dots, 0.0) * weight[:, None]
                summed = tl.sum(tl.reshape(weighted, (QUERY_TILE, HEADS, KEY_TILE)), 1)
                if key_scale is not None:
                    scales = tl.load(key_scale + page * scale_page_stride + slots, is_visible, 0.0)
                    summed *= scales.to(tl.float32)[None, :]
                pointers = row_scores + position + token[:, None] * score_stride + lane[None, :]
                tl.store(pointers, summed, token[:, None] < tokens)
        # The next request's first unit goes to the core after the one that got this request's last unit.
        first_unit = (first_unit + cores - units % cores) % cores


@triton.jit(do_not_specialize=COUNTS)
def indexer_select(
    scores: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    first_row: tl.tensor,
    stop_row: tl.tensor,
    score_stride: tl.tensor,
    topk: tl.tensor,
    q_lengths: tl.tensor,
    kv_lengths: tl.tensor,
    requests: tl.tensor,
    padded_q_len: tl.tensor,
    padded_kv_len: tl.tensor,
    QUERY_TND: tl.constexpr,
    KEY_TND: tl.constexpr,
    CAUSAL: tl.constexpr,
    LEVELS: tl.constexpr,
    SCAN_BY_GATHER: tl.constexpr,
) -> None:
    """Write each row's best positions in rising order. Among equal scores the lower positions win."""
    TILE: tl.constexpr = 1 << LEVELS
    lane = tl.arange(0, TILE)
    for local_row in range(tl.program_id(0), stop_row - first_row, tl.num_programs(0)):
        row = first_row + tl.cast(local_row, tl.int32)
        request = request_of(row, q_lengths, padded_q_len, requests, QUERY_TND)
        _, request_stop = query_rows(request, q_lengths, padded_q_len, QUERY_TND)
        _, kv_len = key_span(request, kv_lengths, padded_kv_len, KEY_TND)
        visible = visible_keys(row, request_stop, kv_len, CAUSAL)
        wanted = tl.minimum(visible, topk)
        row_scores = scores + tl.cast(local_row, tl.int64) * score_stride
        low, high, spare = _find_cut(row_scores, visible, wanted, TILE)

        out = row.to(tl.int64) * topk
        written = row * 0
        for position in range(0, visible, TILE):
            tile = _load_scores(row_scores, position, visible, TILE)
            # Counts are floats because A2 and A3 compare integers in scalar code.
            ranks = _running_count(tile >= high, LEVELS, SCAN_BY_GATHER)
            if spare > 0:
                tied = tl.minimum(_running_count(tile >= low, LEVELS, SCAN_BY_GATHER) - ranks, spare)
                ranks, spare = ranks + tied, spare - tl.max(tied, 0)
            count = tl.minimum(tl.max(ranks, 0).to(tl.int32), wanted - written)
            chosen = _selected_lanes(ranks, LEVELS)
            tl.store(indices + out + written + lane, position + chosen, lane < count)
            if values is not None:
                best = tl.gather(tile, chosen, 0).to(values.dtype.element_ty)
                tl.store(values + out + written + lane, best, lane < count)
            written += count
        for column in range(wanted, topk, TILE):
            tl.store(indices + out + column + lane, tl.full((TILE,), -1, tl.int32), lane < topk - column)
            if values is not None:
                blank = tl.full((TILE,), float("-inf"), tl.float32).to(values.dtype.element_ty)
                tl.store(values + out + column + lane, blank, lane < topk - column)


@triton.jit
def _find_cut(scores: tl.tensor, visible: tl.tensor, wanted: tl.tensor, TILE: tl.constexpr) -> "tuple":
    """Return `low`, `high` and `spare`, which define the best `wanted` scores.

    The best are all scores from `high` up, and the first `spare` of those between `low` and `high`. This
    bisects over float32's bit patterns, since a sort of a whole row does not fit on chip.
    """
    low, high = visible * 0 - INFINITY_BITS, visible * 0 + INFINITY_BITS + 1
    low_count, high_count = visible, visible * 0
    while (low_count > wanted) & (low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        threshold = _float_of(middle)
        counts = tl.zeros((TILE,), tl.float32)
        for position in range(0, visible, TILE):
            counts += tl.where(_load_scores(scores, position, visible, TILE) >= threshold, 1.0, 0.0)
        count = tl.sum(counts, 0).to(tl.int32)
        is_enough = count >= wanted
        low, low_count = tl.where(is_enough, middle, low), tl.where(is_enough, count, low_count)
        high, high_count = tl.where(is_enough, high, middle), tl.where(is_enough, high_count, count)
    is_tied = low_count > wanted
    spare = tl.where(is_tied, wanted - high_count, 0).to(tl.float32)
    return _float_of(low), _float_of(tl.where(is_tied, high, low)), spare


@triton.jit
def _float_of(order: tl.tensor) -> tl.tensor:
    """Return the float with the sign of `order` and the bits of `abs(order)`. After infinity comes NaN."""
    magnitude = tl.maximum(order, -order).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -magnitude, magnitude)


@triton.jit
def _load_scores(scores: tl.tensor, position: tl.tensor, visible: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Load a tile of scores. A NaN becomes -inf, so that a row always has enough positions to select."""
    lane = tl.arange(0, TILE)
    tile = tl.load(scores + position + lane, lane < visible - position, float("-inf"))
    return tl.where(tile == tile, tile, float("-inf"))


@triton.jit
def _running_count(flags: tl.tensor, LEVELS: tl.constexpr, BY_GATHER: tl.constexpr) -> tl.tensor:
    """Return the prefix sums of `flags`. On an NPU, where `tl.cumsum` is a scalar loop, use gathers."""
    counts, lane = tl.where(flags, 1.0, 0.0), tl.arange(0, 1 << LEVELS)
    if BY_GATHER:
        for level in range(LEVELS):
            earlier = lane - (1 << level)
            counts += tl.where(earlier.to(tl.float32) >= 0, tl.gather(counts, tl.maximum(earlier, 0), 0), 0.0)
    else:
        counts = tl.cumsum(counts, 0)
    return counts


@triton.jit
def _selected_lanes(counts: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Return, for each n, the first lane whose count is above n. An NPU would scatter in a scalar loop."""
    rank, lanes = tl.arange(0, 1 << LEVELS).to(tl.float32), tl.zeros((1 << LEVELS,), tl.int32)
    for level in range(LEVELS):
        step = 1 << (LEVELS - 1 - level)
        lanes += tl.where(tl.gather(counts, lanes + step - 1, 0) <= rank, step, 0)
    return lanes
