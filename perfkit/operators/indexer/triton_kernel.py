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
# An NPU's prefix sum works on runs of 16 lanes.
RUN_BITS = tl.constexpr(4)
RUN = tl.constexpr(2**RUN_BITS.value)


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
    unscored_keys: tl.tensor,
    residuals: tl.tensor,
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
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    REAL_HEADS: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    FP8_AS_BYTES: tl.constexpr,
) -> None:
    """Score rows `first_row` to `stop_row`. A unit of work is a tile of queries and one split of its keys.

    A tile of queries that sees no more than `unscored_keys` keys is skipped.
    """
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
            visible = visible_keys(row + tokens - 1, request, request_stop, kv_len, residuals, RATIO, CAUSAL)
            visible = tl.where(visible > unscored_keys, visible, 0)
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
                # A NaN stays, as in the reference. On an NPU, dropping it takes several more instructions.
                weighted = tl.maximum(dots, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight[:, None]
                weighted = tl.reshape(weighted, (QUERY_TILE, HEADS, KEY_TILE))
                if REAL_HEADS < HEADS:
                    # A padding head is zero, and its product with an infinite key is NaN.
                    is_real = tl.arange(0, HEADS).to(tl.float32) < REAL_HEADS
                    weighted = tl.where(is_real[None, :, None], weighted, 0.0)
                summed = tl.sum(weighted, 1)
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
    positions: tl.tensor,
    score_stride: tl.tensor,
    kept_scores: tl.tensor,
    kept_positions: tl.tensor,
    kept_stride: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    first_row: tl.tensor,
    stop_row: tl.tensor,
    topk: tl.tensor,
    level: tl.tensor,
    first_part: tl.tensor,
    later_part: tl.tensor,
    splits: tl.tensor,
    residuals: tl.tensor,
    q_lengths: tl.tensor,
    kv_lengths: tl.tensor,
    requests: tl.tensor,
    padded_q_len: tl.tensor,
    padded_kv_len: tl.tensor,
    QUERY_TND: tl.constexpr,
    KEY_TND: tl.constexpr,
    CAUSAL: tl.constexpr,
    RATIO: tl.constexpr,
    PART: tl.constexpr,
    TILE_BITS: tl.constexpr,
    IS_NPU: tl.constexpr,
) -> None:
    """Keep the best `topk` of each part of a row, in rising order. In a tie the lower positions win.

    Level 0 reads all scores, and each later level reads what the one before it kept. When a row has only one
    part left, its best go to `indices` and `values`, and later levels skip it.
    """
    TILE: tl.constexpr = 1 << TILE_BITS
    # Only some of a tile's scores are kept, so they are listed in smaller blocks.
    BLOCK: tl.constexpr = TILE // 4
    lane, slot, rows = tl.arange(0, TILE), tl.arange(0, BLOCK), stop_row - first_row
    for unit in range(tl.program_id(0), rows * splits, tl.num_programs(0)):
        split, local_row = tl.cast(unit, tl.int32) // rows, tl.cast(unit, tl.int32) % rows
        row = first_row + local_row
        request = request_of(row, q_lengths, padded_q_len, requests, QUERY_TND)
        _, request_stop = query_rows(request, q_lengths, padded_q_len, QUERY_TND)
        _, kv_len = key_span(request, kv_lengths, padded_kv_len, KEY_TND)
        visible = visible_keys(row, request, request_stop, kv_len, residuals, RATIO, CAUSAL)
        row_start, out = local_row.to(tl.int64) * score_stride, row.to(tl.int64) * topk
        if (level == 0) & (split == 0) & (visible <= topk):
            _list_all(scores + row_start, visible, indices, values, out, topk, TILE)
        candidates = _candidates(visible, topk, level, first_part, later_part)
        for number in range(split, tl.cdiv(candidates, PART), splits):
            part = tl.cast(number, tl.int32)
            source, size = row_start + part * PART, tl.minimum(candidates - part * PART, PART)
            kept = local_row.to(tl.int64) * kept_stride + part * topk
            low, high, spare = _find_cut(scores + source, size, topk, PART)
            written = row * 0
            for start in range(0, size, TILE):
                tile = _load_scores(scores + source, start, size, TILE)
                tile_positions = part * PART + start + lane
                if level > 0:
                    tile_positions = tl.load(positions + source + start + lane, lane < size - start, 0)
                ranks, spare = _ranks(tile, low, high, spare, TILE_BITS, IS_NPU)
                count = tl.minimum(tl.max(ranks, 0).to(tl.int32), tl.minimum(size, topk) - written)
                for rank in range(0, count, BLOCK):
                    lanes = _lanes_of(ranks, rank + slot, TILE_BITS)
                    # triton-ascend cannot gather int32.
                    chosen = tl.gather(tile_positions.to(tl.float32), lanes, 0).to(tl.int32)
                    best = tl.gather(tile, lanes, 0)
                    columns, in_use = written + rank + slot, slot < count - rank
                    if candidates <= PART:
                        _write(indices, values, out + columns, chosen, best, in_use)
                    else:
                        _write(kept_positions, kept_scores, kept + columns, chosen, best, in_use)
                written += count


@triton.jit
def _list_all(
    scores: tl.tensor,
    visible: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    topk: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Write the result of a row with no more than `topk` keys: all its positions, and then -1."""
    lane = tl.arange(0, TILE)
    for start in range(0, topk, TILE):
        column, in_use = start + lane, lane < topk - start
        listed = tl.where(column.to(tl.float32) < visible.to(tl.float32), column, -1)
        tl.store(indices + out + column, listed, in_use)
        if values is not None:
            tile = _load_scores(scores, start, visible, TILE)
            tl.store(values + out + column, tile.to(values.dtype.element_ty), in_use)


@triton.jit
def _candidates(
    visible: tl.tensor, topk: tl.tensor, level: tl.tensor, first_part: tl.tensor, later_part: tl.tensor
) -> tl.tensor:
    """Return how many scores of a row reach this level. It is 0 for a row that is already finished."""
    count, part = tl.where(visible > topk, visible, 0), first_part
    for _ in range(level):
        count = tl.where(count > part, count // part * topk + tl.minimum(count % part, topk), 0)
        part = later_part
    return count


@triton.jit
def _find_cut(scores: tl.tensor, size: tl.tensor, topk: tl.tensor, PART: tl.constexpr) -> "tuple":
    """Return `low`, `high` and `spare`, which define the best `topk` of `size` scores.

    The best are all scores from `high` up, and the first `spare` of those between `low` and `high`. The
    scores are loaded once, and stay on chip for a bisection over float32's bit patterns.
    """
    # Counting a quarter at a time leaves room for the largest part in the unified buffer.
    QUARTER: tl.constexpr = PART // 4
    loaded = tl.where(size > topk, size, 0)
    first, second = _load_scores(scores, 0, loaded, QUARTER), _load_scores(scores, QUARTER, loaded, QUARTER)
    third = _load_scores(scores, 2 * QUARTER, loaded, QUARTER)
    fourth = _load_scores(scores, 3 * QUARTER, loaded, QUARTER)
    low, high = size * 0 - INFINITY_BITS, size * 0 + INFINITY_BITS + 1
    low_count, high_count = size, size * 0
    while (low_count > topk) & (low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        # Every threshold is above -inf, so a NaN counts as -inf does.
        threshold = _float_of(middle)
        # Counts are floats because A2 and A3 compare integers in scalar code.
        counts = tl.where(first >= threshold, 1.0, 0.0) + tl.where(second >= threshold, 1.0, 0.0)
        counts += tl.where(third >= threshold, 1.0, 0.0)
        counts += tl.where(fourth >= threshold, 1.0, 0.0)
        count = tl.sum(counts, 0).to(tl.int32)
        is_enough = count >= topk
        low, low_count = tl.where(is_enough, middle, low), tl.where(is_enough, count, low_count)
        high, high_count = tl.where(is_enough, high, middle), tl.where(is_enough, high_count, count)
    is_tied = low_count > topk
    spare = tl.where(is_tied, topk - high_count, 0).to(tl.float32)
    return _float_of(low), _float_of(tl.where(is_tied, high, low)), spare


@triton.jit
def _float_of(order: tl.tensor) -> tl.tensor:
    """Return the float with the sign of `order` and the bits of `abs(order)`. After infinity comes NaN."""
    magnitude = tl.maximum(order, -order).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -magnitude, magnitude)


@triton.jit
def _load_scores(scores: tl.tensor, start: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, TILE)
    return tl.load(scores + start + lane, lane < tl.maximum(size - start, 0), float("-inf"))


@triton.jit
def _ranks(
    tile: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    spare: tl.tensor,
    BITS: tl.constexpr,
    IS_NPU: tl.constexpr,
) -> "tuple":
    """Return how many scores are kept up to each lane, and what is left of `spare`."""
    # A NaN becomes -inf, so that a row always has enough positions to select.
    tile = tl.where(tile == tile, tile, float("-inf"))
    ranks = _running_count(tile >= high, BITS, IS_NPU)
    if spare > 0:
        tied = _running_count(tile >= low, BITS, IS_NPU) - ranks
        tied = tl.minimum(tied, spare, propagate_nan=tl.PropagateNan.ALL)
        ranks, spare = ranks + tied, spare - tl.max(tied, 0)
    return ranks, spare


@triton.jit
def _running_count(flags: tl.tensor, BITS: tl.constexpr, IS_NPU: tl.constexpr) -> tl.tensor:
    """Return the prefix sums of `flags`. On an NPU, `tl.cumsum` along the last axis is a scalar loop."""
    counts = tl.where(flags, 1.0, 0.0)
    if IS_NPU:
        RUNS: tl.constexpr = (1 << BITS) // RUN
        by_run, run = tl.trans(tl.reshape(counts, (RUNS, RUN))), tl.arange(0, RUNS)
        totals = tl.sum(by_run, 0)
        sums = totals
        for level in range(BITS - RUN_BITS):
            earlier = run - (1 << level)
            sums += tl.where(earlier.to(tl.float32) >= 0, tl.gather(sums, tl.maximum(earlier, 0), 0), 0.0)
        counts = tl.reshape(tl.trans(tl.cumsum(by_run, 0) + (sums - totals)[None, :]), (1 << BITS,))
    else:
        counts = tl.cumsum(counts, 0)
    return counts


@triton.jit
def _lanes_of(counts: tl.tensor, ranks: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return the first lane whose count is above each rank. An NPU would scatter in a scalar loop."""
    lanes, ranks = ranks * 0, ranks.to(tl.float32)
    for level in range(BITS):
        step = 1 << (BITS - 1 - level)
        lanes += tl.where(tl.gather(counts, lanes + (step - 1), 0) <= ranks, step, 0)
    return lanes


@triton.jit
def _write(
    positions: tl.tensor,
    scores: tl.tensor,
    offsets: tl.tensor,
    new_positions: tl.tensor,
    new_scores: tl.tensor,
    in_use: tl.tensor,
) -> None:
    tl.store(positions + offsets, new_positions, in_use)
    if scores is not None:
        tl.store(scores + offsets, new_scores.to(scores.dtype.element_ty), in_use)
