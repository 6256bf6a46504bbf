"""Attention in two phases: pack each query's keys once for all heads, then attend to the packed rows.

On Ascend a gather is a loop of row copies on a vector core. Packed rows go straight to the cube.
"""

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

LATENT_DIM = tl.constexpr(512)
ROPE_DIM = tl.constexpr(64)
SCALE_GROUPS = tl.constexpr(4)
SCAN_TILE = tl.constexpr(1024)
# With a finite lower bound, a tile with no key gets weights of 0 and not NaN.
LOWEST_LOGIT = tl.constexpr(-3.0e38)


@triton.jit(do_not_specialize=COUNTS)
def attention_pack(
    key: tl.tensor,
    key_rope: tl.tensor,
    key_scales: tl.tensor,
    indices: tl.tensor,
    packed: tl.tensor,
    packed_rope: tl.tensor,
    is_selected: tl.tensor,
    earlier_counts: tl.tensor,
    counts: tl.tensor,
    page_stride: tl.tensor,
    rope_page_stride: tl.tensor,
    capacity: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    first_key: tl.tensor,
    max_keys: tl.tensor,
    splits: tl.tensor,
    topk: tl.tensor,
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
    FP8_AS_BYTES: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PACK_TILE: tl.constexpr,
    used_q_lengths: tl.tensor = None,
    used_kv_lengths: tl.tensor = None,
    residuals: tl.tensor = None,
    window_left: tl.tensor = None,
    window_right: tl.tensor = None,
    RATIO: tl.constexpr = 1,
    LONE_SINK: tl.constexpr = True,
) -> None:
    """Copy up to `max_keys` of each query's keys from one cache, from its `first_key`th on.

    A query's keys are those in `indices`, or else all that it sees. They go to its row of `packed`, after
    `earlier_counts` keys from another cache. An entry that selects nothing gets zeros, and 0 in
    `is_selected`. With `key_scales`, the three key pointers are views of the same 8-bit rows.

    The `used_` lengths replace those of the layout. A window limits a query to the keys from `window_left`
    before its own to `window_right` after it. With `LONE_SINK`, a query that sees keys and selects none
    still counts its sink.
    """
    lane = tl.arange(0, PACK_TILE)
    latent_dim, rope_dim = tl.arange(0, LATENT_DIM)[None, :], tl.arange(0, ROPE_DIM)[None, :]
    for unit in range(tl.program_id(0), rows * splits, tl.num_programs(0)):
        packed_row, split = tl.cast(unit // splits, tl.int32), unit % splits
        row = first_row + packed_row
        request = request_of(row, q_lengths, padded_q_len, requests, QUERY_TND)
        start_row, stop_row = query_rows(request, q_lengths, padded_q_len, QUERY_TND)
        first_slot, kv_len = key_span(request, kv_lengths, padded_kv_len, KEY_TND)
        if used_q_lengths is not None:
            stop_row = start_row + tl.load(used_q_lengths + request)
        if used_kv_lengths is not None:
            kv_len = tl.load(used_kv_lengths + request)
        visible = visible_keys(row, request, stop_row, kv_len, residuals, RATIO, CAUSAL)
        if window_left is not None:
            own_position = kv_len - (stop_row - row)
            window_start = tl.maximum(own_position - window_left, 0)
            window_stop = tl.minimum(own_position + 1 + window_right, visible)
            first_slot, visible = first_slot + window_start, tl.maximum(window_stop - window_start, 0)

        listed = visible
        if indices is not None:
            row_indices = indices + row.to(tl.int64) * topk
            blocks = tl.cdiv(visible, BLOCK_SIZE)
            entries = tl.minimum(blocks, topk)
            listed = _count_listed(row_indices, entries, blocks) * BLOCK_SIZE
        # `attention_tiles` counts the sink of a row that has an entry, even one that selects nothing.
        wanted = tl.maximum(listed, tl.minimum(visible, 1)) if LONE_SINK else listed
        count = tl.minimum(tl.maximum(wanted - first_key, 0), max_keys)
        earlier = 0 if earlier_counts is None else tl.load(earlier_counts + packed_row)
        if split == 0:
            tl.store(counts + packed_row, earlier + count)

        for done in range(split * PACK_TILE, count, splits * PACK_TILE):
            first = first_key + done
            if indices is None:
                positions = (first + lane).to(tl.float32)
            elif BLOCK_SIZE == 1:
                positions = tl.load(row_indices + first + lane, lane < entries - first, 0).to(tl.float32)
            else:
                entry = tl.minimum((first + lane) // BLOCK_SIZE, entries - 1)
                positions = tl.load(row_indices + entry).to(tl.float32) * BLOCK_SIZE
                positions += ((first + lane) % BLOCK_SIZE).to(tl.float32)
            is_listed = (first + lane).to(tl.float32) < listed.to(tl.float32)
            selected = is_listed & (positions < visible.to(tl.float32))
            slots = first_slot + tl.where(selected, positions, 0.0).to(tl.int32)
            page, slots = locate(request, slots, block_table, table_width, PAGE_SIZE, KEY_TND)

            starts = (page * page_stride + slots * KEY_STRIDE)[:, None]
            latent = tl.load(key + starts + latent_dim)
            if key_scales is not None:
                latent = _dequantise(latent, key_scales + starts // 4, FP8_AS_BYTES)
                latent = latent.to(packed.dtype.element_ty)
            # An unselected lane has read the first visible key, which may be NaN or infinite.
            latent = tl.where(selected[:, None], latent, tl.zeros_like(latent))
            places, in_use = packed_row * capacity + earlier + done + lane, lane < count - done
            tl.store(packed + places[:, None] * LATENT_DIM + latent_dim, latent, in_use[:, None])
            tl.store(is_selected + places, selected.to(tl.float32), in_use)
            if key_rope is not None:
                if key_scales is None:
                    rope_starts = (page * rope_page_stride + slots * ROPE_DIM)[:, None]
                else:
                    rope_starts = starts // 2
                rope = tl.load(key_rope + rope_starts + rope_dim)
                tl.store(packed_rope + places[:, None] * ROPE_DIM + rope_dim, rope, in_use[:, None])


@triton.jit(do_not_specialize=COUNTS)
def attention_tiles(
    query: tl.tensor,
    query_rope: tl.tensor,
    key: tl.tensor,
    key_rope: tl.tensor,
    counts: tl.tensor,
    sinks: tl.tensor,
    earlier_sums: tl.tensor,
    out: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    page_stride: tl.tensor,
    rope_page_stride: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    head_count: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    QUERY_ROPE_STRIDE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    is_selected: tl.tensor = None,
    row_requests: tl.tensor = None,
    block_table: tl.tensor = None,
    table_width: tl.tensor = None,
    PAGE_SIZE: tl.constexpr = 0,
    QUERY_HEADS: tl.constexpr = 0,
) -> None:
    """Attend to the first `counts` keys of each row. A unit of work is a row, a split and a tile of heads.

    Outputs are `[splits, rows, heads]`, and each split is normalised separately. Each row has one page of
    packed keys. With `block_table` it has its request's pages instead, which hold whole tiles. A row may then
    have several queries of `QUERY_HEADS` heads, each of which sees one key fewer than the next.
    `earlier_sums` are those of earlier passes over other keys, which may have counted the sink.
    """
    head_tiles = tl.cdiv(head_count, HEAD_TILE)
    head, lane = tl.arange(0, HEAD_TILE), tl.arange(0, KEY_TILE)
    latent_dim, rope_dim = tl.arange(0, LATENT_DIM)[None, :], tl.arange(0, ROPE_DIM)[None, :]
    for unit in range(tl.program_id(0), rows * splits * head_tiles, tl.num_programs(0)):
        part, first_head = tl.cast(unit // head_tiles, tl.int32), unit % head_tiles * HEAD_TILE
        row, split = part // splits, part % splits
        count = tl.load(counts + row)
        request = row if block_table is None else tl.load(row_requests + row)

        heads = (row.to(tl.int64) * head_count + first_head + head)[:, None]
        in_use = head < head_count - first_head
        latent_query = tl.load(query + heads * QUERY_STRIDE + latent_dim, in_use[:, None], 0.0)
        if query_rope is not None:
            rope_query = tl.load(query_rope + heads * QUERY_ROPE_STRIDE + rope_dim, in_use[:, None], 0.0)

        weighted = tl.zeros((HEAD_TILE, LATENT_DIM), tl.float32)
        largest, total = tl.full((HEAD_TILE,), LOWEST_LOGIT, tl.float32), tl.zeros((HEAD_TILE,), tl.float32)
        if sinks is not None:
            # A sink is a logit with no value. It counts once, and only in a row that has an entry.
            sink = tl.load(sinks + first_head + head, in_use, 0.0)
            sink += tl.where((split == 0) & (count > 0), 0.0, float("-inf"))
            if earlier_sums is not None:
                earlier = tl.load(earlier_sums + row * head_count + first_head + head, in_use, 0.0)
                sink = tl.where(earlier == 0, sink, float("-inf"))
            largest = _larger(largest, sink)
            total = tl.exp(sink - largest)

        split_keys = tl.cdiv(tl.cdiv(count, KEY_TILE), splits) * KEY_TILE
        for first in range(split * split_keys, tl.minimum((split + 1) * split_keys, count), KEY_TILE):
            page, slot = locate(request, first, block_table, table_width, PAGE_SIZE, False)
            slots, is_counted = slot + lane, lane < count - first
            # On Ascend, a masked copy goes straight to the cube, and `where` needs the vector cores.
            latents = key + (page * page_stride + slots * LATENT_DIM)[:, None] + latent_dim
            latent = tl.load(latents, is_counted[:, None], 0.0)
            logits = tl.dot(latent_query, tl.trans(latent))
            if query_rope is not None:
                rope = tl.load(key_rope + (page * rope_page_stride + slots * ROPE_DIM)[:, None] + rope_dim)
                logits = tl.dot(rope_query, tl.trans(rope), logits)

            if is_selected is not None:
                flags = is_selected + page * (page_stride // LATENT_DIM) + slots
                is_seen = tl.load(flags, is_counted, 0.0)[None, :] > 0
            elif QUERY_HEADS > 0:
                later_queries = (head_count - 1 - first_head - head) // QUERY_HEADS
                limits = (count - first - later_queries).to(tl.float32)
                is_seen = lane.to(tl.float32)[None, :] < limits[:, None]
            else:
                is_seen = lane.to(tl.float32)[None, :] < (count - first).to(tl.float32)
            logits = tl.where(is_seen, logits * scale, float("-inf"))
            new_largest = _larger(largest, tl.max(logits, 1))
            weights, rescale = tl.exp(logits - new_largest[:, None]), tl.exp(largest - new_largest)
            weighted = weighted * rescale[:, None] + tl.dot(weights.to(latent.dtype), latent)
            largest, total = new_largest, total * rescale + tl.sum(weights, 1)

        first_output = (split * rows + row).to(tl.int64) * head_count + first_head
        _write(out, maxima, sums, first_output, in_use, weighted, largest, total)


@triton.jit(do_not_specialize=COUNTS)
def attention_merge(
    part_out: tl.tensor,
    part_maxima: tl.tensor,
    part_sums: tl.tensor,
    out: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    head_count: tl.tensor,
    HEAD_TILE: tl.constexpr,
) -> None:
    head_tiles = tl.cdiv(head_count, HEAD_TILE)
    head, latent_dim = tl.arange(0, HEAD_TILE), tl.arange(0, LATENT_DIM)[None, :]
    for unit in range(tl.program_id(0), rows * head_tiles, tl.num_programs(0)):
        row, first_head = tl.cast(unit // head_tiles, tl.int64), unit % head_tiles * HEAD_TILE
        in_use = head < head_count - first_head
        weighted = tl.zeros((HEAD_TILE, LATENT_DIM), tl.float32)
        largest, total = tl.full((HEAD_TILE,), LOWEST_LOGIT, tl.float32), tl.zeros((HEAD_TILE,), tl.float32)
        for split in range(splits):
            heads = (split * rows + row) * head_count + first_head + head
            split_total = tl.load(part_sums + heads, in_use, 0.0)
            split_largest = tl.where(
                split_total == 0, LOWEST_LOGIT, tl.load(part_maxima + heads, in_use, 0.0)
            )
            split_out = tl.load(part_out + heads[:, None] * LATENT_DIM + latent_dim, in_use[:, None], 0.0)
            new_largest = _larger(largest, split_largest)
            weight, rescale = split_total * tl.exp(split_largest - new_largest), tl.exp(largest - new_largest)
            weighted = weighted * rescale[:, None] + split_out * weight[:, None]
            largest, total = new_largest, total * rescale + weight
        _write(out, maxima, sums, row * head_count + first_head, in_use, weighted, largest, total)


@triton.jit
def _count_listed(indices: tl.tensor, entries: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Count the entries before the first -1, or return 0 if none of them is among the visible `blocks`."""
    lane = tl.arange(0, SCAN_TILE)
    ends = tl.zeros((SCAN_TILE,), tl.float32) + entries.to(tl.float32)
    # A -1 and a masked lane count as visible here. Neither comes before the end.
    first_visible = ends
    for first in range(0, entries, SCAN_TILE):
        entry = tl.load(indices + first + lane, lane < entries - first, 0).to(tl.float32)
        place = (first + lane).to(tl.float32)
        ends = tl.where(entry < 0, tl.minimum(ends, place), ends)
        is_visible = entry < blocks.to(tl.float32)
        first_visible = tl.where(is_visible, tl.minimum(first_visible, place), first_visible)
    end = tl.min(ends, 0).to(tl.int32)
    return tl.where(tl.min(first_visible, 0).to(tl.int32) < end, end, 0)


@triton.jit
def _dequantise(codes: tl.tensor, scales: tl.tensor, FP8_AS_BYTES: tl.constexpr) -> tl.tensor:
    KEYS: tl.constexpr = codes.shape[0]
    if FP8_AS_BYTES:
        codes = fp8_values(codes)
    # On Ascend, a copy of under 32 bytes becomes scalar loads. So the 16 bytes before the scales come too.
    words = tl.load(scales - SCALE_GROUPS + tl.arange(0, 2 * SCALE_GROUPS)[None, :])
    words = tl.where(tl.arange(0, 2 * SCALE_GROUPS)[None, :] >= SCALE_GROUPS, words, 0.0)
    factors = tl.sum(tl.reshape(words, (KEYS, 2, SCALE_GROUPS)), 1)
    grouped = tl.reshape(codes.to(tl.float32), (KEYS, SCALE_GROUPS, LATENT_DIM // SCALE_GROUPS))
    return tl.reshape(grouped * factors[:, :, None], (KEYS, LATENT_DIM))


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    # On Ascend this is one instruction. The default ignores NaN, and takes five or more.
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _write(
    out: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    first_head: tl.tensor,
    in_use: tl.tensor,
    weighted: tl.tensor,
    largest: tl.tensor,
    total: tl.tensor,
) -> None:
    """Store the results. Without `sums`, `maxima` gets the whole log-sum-exp."""
    heads = first_head + tl.arange(0, weighted.shape[0])
    # The largest logit has weight 1, so the sum is below 1 only in a row with no key, where it is 0.
    result = (weighted / _larger(total, 1.0)[:, None]).to(out.dtype.element_ty)
    tl.store(out + heads[:, None] * LATENT_DIM + tl.arange(0, LATENT_DIM)[None, :], result, in_use[:, None])
    if sums is not None:
        tl.store(maxima + heads, tl.where(total == 0, 0.0, largest), in_use)
        tl.store(sums + heads, total, in_use)
    elif maxima is not None:
        tl.store(maxima + heads, tl.where(total == 0, 0.0, largest + tl.log(_larger(total, 1.0))), in_use)
