"""Compressed attention's hard inputs: queries that give much weight to the keys at the masks' edges."""

import math
from typing import Any

import torch
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.tensors import POOL_SIZE, repeated
from perfkit.operators.attention.selection import selected_indices
from perfkit.operators.batch.case import length_values
from perfkit.operators.batch.layout import Batch
from perfkit.operators.batch.quant import LATENT_DIM
from perfkit.operators.compressed_attention.layout import (
    COMPRESSED,
    ORIGINAL,
    PAGED,
    WindowRequest,
    batches_of,
)
from perfkit.operators.compressed_attention.reference import Cache, CompressedCall

# The number of different keys in a cache. It is prime, so that the keys do not repeat with any page size.
_POOL_KEYS = 8191
# The logits of a row's edge keys, for two kinds of head. They are far beyond exp's range of 88, and so far
# apart that rounding cannot change which is the largest. `before`, `after` and `hidden` must not be read.
#              window: first, last, before, after | compressed: first, last, newest, hidden
_LARGE_LOGITS = ((300, 130, 500, 600, 0, 0, 0, 400), (130, 0, 400, 0, 0, 300, 0, 600))
_EDGES_PER_CACHE = 4
# A head has equal logits at all edges, or one of `_LARGE_LOGITS`, or noise.
_HEAD_KINDS = 4
_NO_KEY = -1
# With a smaller scale the logits shrink, since larger dot products would overflow float16.
_SMALLEST_SCALE = 1 / 32
# With a larger sink, the keys' weights would be subnormal in float16.
_LARGEST_FLOAT16_SINK = 6.0
_ROWS_AT_ONCE = 1024


def random_keys(cache: Tensor, generator: torch.Generator) -> Tensor:
    """Return values for a cache. A long one repeats its keys, which is far faster than drawing them all."""
    count = min(_POOL_KEYS, math.prod(cache.shape[:-1]))
    keys = torch.randn(count, LATENT_DIM, generator=generator, dtype=torch.float32)
    # A 0 in the result would make the check compute that row's reference.
    return repeated((keys + 0.05 * keys.sign()).to(cache.dtype), cache.shape)


def hard_compressed_values(inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
    """Return new values for all tensors but the lengths, on which the vendor's metadata depends."""
    values = {}
    for cache in (ORIGINAL, COMPRESSED):
        if cache.tensor in inputs:
            values[cache.tensor] = random_keys(inputs[cache.tensor], generator)
        if cache.table in inputs:
            values[cache.table] = _moved_pages(inputs[cache.table], len(inputs[cache.tensor]), generator)
    call = CompressedCall({**inputs, **values})
    for request in call.requests:
        if request.seeing_rows:
            _renew_last_compressed_keys(call, request, generator)
    return values | _query_values({**inputs, **values}, generator)


def more_compressed_values(hard: Arguments, generator: torch.Generator) -> dict[str, dict[str, Any]]:
    """Return queries of the kinds that too few heads leave out, and lengths at a compressed key's edges."""
    heads = hard["q"].shape[-2]
    sets = {
        f"large logits ({kind})": _query_values(hard, generator, kind)
        for kind in range(heads, 1 + len(_LARGE_LOGITS), heads)
    }
    _, compressed = batches_of(hard)
    for name, requests in compressed.shortened_to_edges().items() if compressed else ():
        lengths = {
            ORIGINAL.lengths: [request.tokens for request in requests],
            "cmp_residual_kv": [request.residual for request in requests],
        }
        # A paged cache need not state its compressed lengths.
        if COMPRESSED.lengths in hard or hard["layout_kv"] != PAGED:
            lengths[COMPRESSED.lengths] = [request.kv_len for request in requests]
        if values := length_values(hard, lengths):
            sets[name] = values | _query_values({**hard, **values}, generator)
    return sets


def _query_values(inputs: Arguments, generator: torch.Generator, first_kind: int = 0) -> dict[str, Any]:
    """Return the queries, the sinks and any indices that suit these keys and lengths."""
    values = {}
    _, compressed = batches_of(inputs)
    if compressed and "cmp_sparse_indices" in inputs:
        values["cmp_sparse_indices"] = _indices(compressed, inputs["cmp_sparse_indices"].shape[-1], generator)
    call = CompressedCall({**inputs, **values})
    requests = [request for request in call.requests if request.seeing_rows]
    # At this logit, one key weighs about as much as all the plain keys of a row together.
    most_keys = max((len(call.selected(request, request.rows[-1])) for request in requests), default=0)
    logit = math.log(max(most_keys, 8))
    query = _queries(call, requests, logit, first_kind, generator).view(inputs["q"].shape)
    sink = min(logit, _LARGEST_FLOAT16_SINK) if query.dtype == torch.float16 else logit
    sinks = sink + torch.rand(call.heads, generator=generator, dtype=torch.float32)
    sinks[_HEAD_KINDS :: _HEAD_KINDS + 1] *= -1
    return values | {"q": query, "sinks": sinks}


def _moved_pages(table: Tensor, pages: int, generator: torch.Generator) -> Tensor:
    """Renumber the pages in one cycle, so that every entry changes."""
    order = torch.randperm(pages, generator=generator, dtype=torch.int32)
    next_page = torch.empty_like(order)
    next_page[order] = order.roll(1)
    return next_page[table.clamp(0, pages - 1)]


def _indices(batch: Batch, topk: int, generator: torch.Generator) -> Tensor:
    """Return rows that list the newest key. They are full, since upstream promises nothing for other rows."""
    indices = selected_indices(batch, topk, "random", generator.initial_seed())
    rows = batch.by_row(indices)[:, 0].numpy()
    for request, row in batch.seeing_rows():
        if (newest := request.visible(row) - 1) not in rows[row]:
            rows[row, rows[row].argmax()] = newest
    return indices


def _renew_last_compressed_keys(
    call: CompressedCall, request: WindowRequest, generator: torch.Generator
) -> None:
    """A query may see several copies of a repeated key. So the keys at the mask's edge get new values."""
    if call.compressed and (part := request.compressed):
        stop = min(part.kv_len + 1, call.compressed.batch.capacity(part))
        # A shortened request has up to two keys fewer.
        positions = torch.arange(min(stop, max(0, part.visible(request.rows[0]) - 3)), stop)
        keys = random_keys(call.key.new_empty(len(positions), LATENT_DIM), generator) if stop else 0
        call.compressed.key[call.compressed.locate(request, positions)] = keys


def _queries(
    call: CompressedCall,
    requests: list[WindowRequest],
    logit: float,
    first_kind: int,
    generator: torch.Generator,
) -> Tensor:
    dtype = call.query.dtype
    dot_per_logit = math.copysign(1 / max(abs(call.scale), _SMALLEST_SCALE), call.scale)
    # Noise gives logits of about 1, so that every attended key affects the output.
    noise = torch.randn(POOL_SIZE, generator=generator, dtype=torch.float32) * dot_per_logit / LATENT_DIM**0.5
    query = repeated(noise.to(dtype), call.query.shape)
    edge_count = 2 * _EDGES_PER_CACHE
    dots = dot_per_logit * torch.tensor([[logit] * edge_count, *_LARGE_LOGITS], dtype=torch.float32)
    for request in requests:
        for rows in torch.tensor(request.seeing_rows).split(_ROWS_AT_ONCE):
            keys = _edge_keys(call, request, rows.tolist())
            # Solve for the queries that have these dot products. The identity allows equal and missing keys.
            products = keys @ keys.mT + torch.eye(edge_count, dtype=torch.float32)
            directions = (torch.linalg.solve(products, dots.T.expand(len(rows), -1, -1)).mT @ keys).to(dtype)
            for head, kind in enumerate(range(first_kind, len(dots))):
                query[rows, head::_HEAD_KINDS] = directions[:, kind, None]
    return query


def _edge_keys(call: CompressedCall, request: WindowRequest, rows: list[int]) -> Tensor:
    """Return `[rows, edges, 512]` keys, in the order of `_LARGE_LOGITS`. A missing key is 0."""
    windows = [request.window(row) for row in rows]
    positions = [
        [span.start if span else _NO_KEY, span.stop - 1, span.start - 1, span.stop] for span in windows
    ]
    keys = _keys_or_zeros(call.original, request, positions)
    if not call.compressed:
        return torch.cat([keys, torch.zeros_like(keys)], 1)
    positions = [_compressed_edges(call, request, row) for row in rows]
    return torch.cat([keys, _keys_or_zeros(call.compressed, request, positions)], 1)


def _compressed_edges(call: CompressedCall, request: WindowRequest, row: int) -> list[int]:
    visible = request.compressed.visible(row) if request.compressed else 0
    first, last = (0 if visible else _NO_KEY), visible - 1
    if call.mode == "csa" and visible:
        first, last = call.indices[row, :visible][[0, -1]].tolist()
    # The same key twice would get the mean of its two large logits.
    newest = _NO_KEY if visible - 1 in (first, last) else visible - 1
    return [_NO_KEY if first == last else first, last, newest, visible]


def _keys_or_zeros(cache: Cache, request: WindowRequest, positions: list[list[int]]) -> Tensor:
    wanted = torch.tensor(positions)
    capacity = cache.batch.capacity(cache.batch.requests[request.number])
    has_memory = (wanted >= 0) & (wanted < capacity)
    keys = torch.zeros(*wanted.shape, LATENT_DIM, dtype=torch.float32)
    keys[has_memory] = cache.keys(request, wanted[has_memory])
    return keys
