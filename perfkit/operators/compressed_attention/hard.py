"""Compressed attention's hard inputs: queries that give much weight to the keys at the masks' edges."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.tensors import POOL_SIZE, repeated
from perfkit.operators.batch.layout import Batch
from perfkit.operators.batch.quant import LATENT_DIM
from perfkit.operators.compressed_attention.layout import COMPRESSED, ORIGINAL, WindowRequest, batches_of
from perfkit.operators.compressed_attention.reference import Cache, CompressedCall

# The number of different keys in a cache. It is prime, so that the keys do not repeat with any page size.
_POOL_KEYS = 8191
# The logits of a row's edge keys, for two kinds of head. They are far beyond exp's range of 88, and so far
# apart that rounding cannot change which is the largest. The last two keys of each cache must not be read.
#              window: first, last, before, after | compressed: first, last, newest, hidden, after the -1
_LARGE_LOGITS = ((300, 130, 500, 600, 0, 0, 0, 400, 0), (130, 0, 400, 0, 0, 300, 0, 600, 500))
_WINDOW_EDGES, _COMPRESSED_EDGES = 4, 5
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
    _, compressed = batches_of(inputs)
    if compressed and "cmp_sparse_indices" in inputs:
        rng = np.random.default_rng(generator.initial_seed())
        values["cmp_sparse_indices"] = _indices(compressed, inputs["cmp_sparse_indices"].shape, rng)
    call = CompressedCall({**inputs, **values})
    requests = [request for request in call.requests if request.seeing_rows]
    # At this logit, one key weighs about as much as all the plain keys of a row together.
    most_keys = max((len(call.selected(request, request.rows[-1])) for request in requests), default=0)
    logit = math.log(max(most_keys, 8))
    for request in requests:
        _renew_last_compressed_keys(call, request, generator)
    query = _queries(call, requests, logit, generator).view(inputs["q"].shape)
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


def _indices(batch: Batch, shape: torch.Size, rng: np.random.Generator) -> Tensor:
    """Return rows that list the newest key and the first hidden one, and have an entry after their -1."""
    indices = np.full((batch.row_count, shape[-1]), -1, np.int32)
    for number, (request, row) in enumerate(batch.seeing_rows()):
        visible = request.visible(row)
        most = min(shape[-1], visible)
        # Most rows are short, so checking is quick.
        length = {0: (2 * most // 3) | 1, 2: most}.get(number % 16, min(most, int(rng.integers(2, 80))))
        edges = [visible, visible - 1] if length > 1 and visible < batch.capacity(request) else [visible - 1]
        older = rng.choice(visible - 1, min(length - len(edges) + 1, visible - 1), replace=False)
        entries = np.concatenate([edges, older[: length - len(edges)]])
        indices[row, :length] = rng.permutation(entries) if number % 3 else entries
        if length + 1 < most:
            indices[row, length + 1] = older[-1]
    return torch.from_numpy(indices).view(shape)


def _renew_last_compressed_keys(
    call: CompressedCall, request: WindowRequest, generator: torch.Generator
) -> None:
    """A query may see several copies of a repeated key. So the keys at the mask's edge get new values."""
    if call.compressed and (part := request.compressed):
        stop = min(part.kv_len + 1, call.compressed.batch.capacity(part))
        positions = torch.arange(min(stop, max(0, part.visible(request.rows[0]) - 1)), stop)
        keys = random_keys(call.key.new_empty(len(positions), LATENT_DIM), generator) if stop else 0
        call.compressed.key[call.compressed.locate(request, positions)] = keys


def _queries(
    call: CompressedCall, requests: list[WindowRequest], logit: float, generator: torch.Generator
) -> Tensor:
    dtype = call.query.dtype
    dot_per_logit = math.copysign(1 / max(abs(call.scale), _SMALLEST_SCALE), call.scale)
    # Noise gives logits of about 1, so that every attended key affects the output.
    noise = torch.randn(POOL_SIZE, generator=generator, dtype=torch.float32) * dot_per_logit / LATENT_DIM**0.5
    query = repeated(noise.to(dtype), call.query.shape)
    edge_count = _WINDOW_EDGES + _COMPRESSED_EDGES
    dots = dot_per_logit * torch.tensor([[logit] * edge_count, *_LARGE_LOGITS], dtype=torch.float32)
    for request in requests:
        for rows in torch.tensor(request.seeing_rows).split(_ROWS_AT_ONCE):
            keys = _edge_keys(call, request, rows.tolist())
            # Solve for the queries that have these dot products. The identity allows equal and missing keys.
            products = keys @ keys.mT + torch.eye(edge_count, dtype=torch.float32)
            directions = (torch.linalg.solve(products, dots.T.expand(len(rows), -1, -1)).mT @ keys).to(dtype)
            for head in range(min(_HEAD_KINDS, call.heads)):
                # The kind changes from row to row, so that even a single head gets all kinds.
                kinds = (head + rows // 4) % _HEAD_KINDS
                has_direction = kinds < len(dots)
                chosen = directions[has_direction, kinds[has_direction]]
                query[rows[has_direction], head::_HEAD_KINDS] = chosen[:, None]
    return query


def _edge_keys(call: CompressedCall, request: WindowRequest, rows: list[int]) -> Tensor:
    """Return `[rows, edges, 512]` keys, in the order of `_LARGE_LOGITS`. A missing key is 0."""
    windows = [request.window(row) for row in rows]
    positions = [
        [span.start if span else _NO_KEY, span.stop - 1, span.start - 1, span.stop] for span in windows
    ]
    keys = _keys_or_zeros(call.original, request, positions)
    if not call.compressed:
        return torch.cat([keys, keys.new_zeros(len(rows), _COMPRESSED_EDGES, LATENT_DIM)], 1)
    positions = [_compressed_edges(call, request, row) for row in rows]
    return torch.cat([keys, _keys_or_zeros(call.compressed, request, positions)], 1)


def _compressed_edges(call: CompressedCall, request: WindowRequest, row: int) -> list[int]:
    visible = request.compressed.visible(row) if request.compressed else 0
    first, last, unread = (0 if visible else _NO_KEY), visible - 1, _NO_KEY
    if call.mode == "csa" and visible:
        entries = call.indices[row].numpy()
        length = int(np.append(entries, -1).argmin())
        first, last = entries[:length][entries[:length] < visible][[0, -1]]
        unread = entries[length:].max(initial=_NO_KEY)
    # The same key twice would get the mean of its two large logits.
    newest = _NO_KEY if visible - 1 in (first, last) else visible - 1
    return [int(_NO_KEY if first == last else first), int(last), newest, visible, int(unread)]


def _keys_or_zeros(cache: Cache, request: WindowRequest, positions: list[list[int]]) -> Tensor:
    wanted = torch.tensor(positions)
    capacity = cache.batch.capacity(cache.batch.requests[request.number])
    has_memory = (wanted >= 0) & (wanted < capacity)
    keys = torch.zeros(*wanted.shape, LATENT_DIM, dtype=torch.float32)
    keys[has_memory] = cache.keys(request, wanted[has_memory])
    return keys
