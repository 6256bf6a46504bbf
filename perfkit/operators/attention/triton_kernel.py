"""Sparse attention: gather a tile of selected keys, then online softmax. A second kernel merges splits."""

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
PACKED_BYTES = tl.constexpr(656)
SCAN_TILE = tl.constexpr(1024)
# With a finite lower bound, a tile with no key gets weights of 0 and not NaN.
LOWEST_LOGIT = tl.constexpr(-3.0e38)


@triton.jit(do_not_specialize=COUNTS)
def attention_tiles(
    query: tl.tensor,
    query_rope: tl.tensor,
    key: tl.tensor,
    key_rope: tl.tensor,
    key_scales: tl.tensor,
    indices: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    page_stride: tl.tensor,
    rope_page_stride: tl.tensor,
    rows: tl.tensor,
    topk: tl.tensor,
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
    BLOCK_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    FP8_AS_BYTES: tl.constexpr,
    QUERY_TILE: tl.constexpr,
) -> None:
    """Compute attention. A unit of work is one query, one split of its keys and one tile of heads.

    Outputs are `[rows, splits, heads]`, and each split is normalised separately. With `key_scales`, the three
    key pointers are views of the same packed rows, and both query pointers are views of one tensor.

    Without `indices`, a query attends to all its visible keys. A row may then be `QUERY_TILE` queries of one
    request, and `HEADS` counts the heads of all of them.
    """
    PACKED: tl.constexpr = key_scales is not None
    IN_ONE_PAGE: tl.constexpr = (indices is None) and (PAGE_SIZE % KEY_TILE == 0)
    HEAD_TILES: tl.constexpr = (HEADS + HEAD_TILE - 1) // HEAD_TILE
    head, lane = tl.arange(0, HEAD_TILE), tl.arange(0, KEY_TILE)
    latent_dim, rope_dim = tl.arange(0, LATENT_DIM)[None, :], tl.arange(0, ROPE_DIM)[None, :]
    for unit in range(tl.program_id(0), rows * splits * HEAD_TILES, tl.num_programs(0)):
        part, first_head = tl.cast(unit // HEAD_TILES, tl.int32), unit % HEAD_TILES * HEAD_TILE
        row, split = part // splits, part % splits
        last_query = row * QUERY_TILE + (QUERY_TILE - 1)
        request = request_of(last_query, q_lengths, padded_q_len, requests, QUERY_TND)
        _, stop_row = query_rows(request, q_lengths, padded_q_len, QUERY_TND)
        first_slot, kv_len = key_span(request, kv_lengths, padded_kv_len, KEY_TND)
        visible = visible_keys(last_query, stop_row, kv_len, CAUSAL)
        if indices is None:
            entries, listed_keys = visible, visible.to(tl.float32)
        else:
            row_indices = indices + row.to(tl.int64) * topk
            entries = tl.minimum(tl.cdiv(visible, BLOCK_SIZE), topk)
            listed_keys = _count_listed(row_indices, entries) * BLOCK_SIZE

        heads, in_use = (row.to(tl.int64) * HEADS + first_head + head)[:, None], head < HEADS - first_head
        latent_pointers = query + heads * (LATENT_DIM + ROPE_DIM * PACKED) + latent_dim
        rope_pointers = query_rope + heads * (ROPE_DIM + LATENT_DIM * PACKED) + rope_dim
        latent_query = tl.load(latent_pointers, in_use[:, None], 0.0)
        rope_query = tl.load(rope_pointers, in_use[:, None], 0.0)

        weighted = tl.zeros((HEAD_TILE, LATENT_DIM), tl.float32)
        largest, total = tl.full((HEAD_TILE,), LOWEST_LOGIT, tl.float32), tl.zeros((HEAD_TILE,), tl.float32)
        if sinks is not None:
            # A sink is a logit with no value. It counts once, and only in a row that sees a key.
            sink = tl.load(sinks + first_head + head, in_use, 0.0)
            sink += tl.where((split == 0) & (visible > 0), 0.0, float("-inf"))
            largest = tl.maximum(largest, sink)
            total = tl.exp(sink - largest)

        split_keys = tl.cdiv(tl.cdiv(entries * BLOCK_SIZE, KEY_TILE), splits) * KEY_TILE
        for first in range(
            split * split_keys, tl.minimum((split + 1) * split_keys, entries * BLOCK_SIZE), KEY_TILE
        ):
            if indices is None:
                positions = (first + lane).to(tl.float32)
            elif BLOCK_SIZE == 1:
                positions = tl.load(row_indices + first + lane, lane < entries - first, 0).to(tl.float32)
            else:
                entry = tl.minimum((first + lane) // BLOCK_SIZE, entries - 1)
                positions = tl.load(row_indices + entry).to(tl.float32) * BLOCK_SIZE
                positions += ((first + lane) % BLOCK_SIZE).to(tl.float32)
            selected = ((first + lane).to(tl.float32) < listed_keys) & (positions < visible.to(tl.float32))
            # Consecutive keys within one page are one contiguous copy. Any others are gathered.
            if IN_ONE_PAGE:
                page, tile_slot = locate(request, first, block_table, table_width, PAGE_SIZE, KEY_TND)
                slots = tile_slot + lane
            else:
                slots = first_slot + tl.where(selected, positions, 0.0).to(tl.int32)
                page, slots = locate(request, slots, block_table, table_width, PAGE_SIZE, KEY_TND)

            if PACKED:
                starts = (page * page_stride + slots * PACKED_BYTES)[:, None]
                latent = _dequantise(key + starts + latent_dim, key_scales + starts // 4, FP8_AS_BYTES)
                latent, rope = latent.to(latent_query.dtype), tl.load(key_rope + starts // 2 + rope_dim)
            else:
                latents = key + (page * page_stride + slots * LATENT_DIM)[:, None] + latent_dim
                # On Ascend, a masked copy goes straight to the cube, and `where` needs the vector cores.
                if IN_ONE_PAGE:
                    latent = tl.load(latents, (lane < visible - first)[:, None], 0.0)
                else:
                    latent = tl.load(latents)
                rope = tl.load(key_rope + (page * rope_page_stride + slots * ROPE_DIM)[:, None] + rope_dim)
            if not IN_ONE_PAGE:
                # An unselected lane has read the request's first key, which may be NaN or infinite.
                latent = tl.where(selected[:, None], latent, tl.zeros_like(latent))

            logits = tl.dot(latent_query, tl.trans(latent)) + tl.dot(rope_query, tl.trans(rope))
            logits = tl.where(selected[None, :], logits * scale, float("-inf"))
            if CAUSAL and QUERY_TILE > 1:
                later_queries = (HEADS - 1 - first_head - head) // (HEADS // QUERY_TILE)
                limits = (visible - later_queries).to(tl.float32)
                logits = tl.where(positions[None, :] < limits[:, None], logits, float("-inf"))
            new_largest = tl.maximum(largest, tl.max(logits, 1))
            weights, rescale = tl.exp(logits - new_largest[:, None]), tl.exp(largest - new_largest)
            weighted = weighted * rescale[:, None] + tl.dot(weights.to(latent.dtype), latent)
            largest, total = new_largest, total * rescale + tl.sum(weights, 1)

        _write(out, maxima, sums, part.to(tl.int64) * HEADS + first_head, in_use, weighted, largest, total)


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
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
) -> None:
    HEAD_TILES: tl.constexpr = (HEADS + HEAD_TILE - 1) // HEAD_TILE
    head, latent_dim = tl.arange(0, HEAD_TILE), tl.arange(0, LATENT_DIM)[None, :]
    for unit in range(tl.program_id(0), rows * HEAD_TILES, tl.num_programs(0)):
        row, first_head = tl.cast(unit // HEAD_TILES, tl.int64), unit % HEAD_TILES * HEAD_TILE
        in_use = head < HEADS - first_head
        weighted = tl.zeros((HEAD_TILE, LATENT_DIM), tl.float32)
        largest, total = tl.full((HEAD_TILE,), LOWEST_LOGIT, tl.float32), tl.zeros((HEAD_TILE,), tl.float32)
        for split in range(splits):
            heads = (row * splits + split) * HEADS + first_head + head
            split_total = tl.load(part_sums + heads, in_use, 0.0)
            split_largest = tl.where(
                split_total == 0, LOWEST_LOGIT, tl.load(part_maxima + heads, in_use, 0.0)
            )
            split_out = tl.load(part_out + heads[:, None] * LATENT_DIM + latent_dim, in_use[:, None], 0.0)
            new_largest = tl.maximum(largest, split_largest)
            weight, rescale = split_total * tl.exp(split_largest - new_largest), tl.exp(largest - new_largest)
            weighted = weighted * rescale[:, None] + split_out * weight[:, None]
            largest, total = new_largest, total * rescale + weight
        _write(out, maxima, sums, row * HEADS + first_head, in_use, weighted, largest, total)


@triton.jit
def _count_listed(indices: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """Count the entries before the first -1. All later entries are padding, even valid positions."""
    lane = tl.arange(0, SCAN_TILE)
    ends = tl.zeros((SCAN_TILE,), tl.float32) + entries.to(tl.float32)
    for first in range(0, entries, SCAN_TILE):
        entry = tl.load(indices + first + lane, lane < entries - first, 0).to(tl.float32)
        ends = tl.where(entry < 0, tl.minimum(ends, (first + lane).to(tl.float32)), ends)
    return tl.min(ends, 0)


@triton.jit
def _dequantise(codes: tl.tensor, scales: tl.tensor, FP8_AS_BYTES: tl.constexpr) -> tl.tensor:
    KEYS: tl.constexpr = codes.shape[0]
    stored = tl.load(codes)
    if FP8_AS_BYTES:
        stored = fp8_values(stored)
    grouped = tl.reshape(stored.to(tl.float32), (KEYS, SCALE_GROUPS, LATENT_DIM // SCALE_GROUPS))
    factors = tl.load(scales + tl.arange(0, SCALE_GROUPS)[None, :])
    return tl.reshape(grouped * factors[:, :, None], (KEYS, LATENT_DIM))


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
    heads = first_head + tl.arange(0, weighted.shape[0])
    # The largest logit has weight 1, so the sum is below 1 only in a row with no key, where it is 0.
    result = (weighted / tl.maximum(total, 1.0)[:, None]).to(out.dtype.element_ty)
    tl.store(out + heads[:, None] * LATENT_DIM + tl.arange(0, LATENT_DIM)[None, :], result, in_use[:, None])
    if sums is not None:
        tl.store(maxima + heads, tl.where(total == 0, 0.0, largest), in_use)
        tl.store(sums + heads, total, in_use)
