"""Attention's hard inputs: index rows that list masked keys and end in -1, and very large logits."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.core.tensors import POOL_SIZE, repeated
from perfkit.operators.attention.reference import NAMES, AttentionCall, has_rope
from perfkit.operators.batch.layout import Batch, Request
from perfkit.operators.batch.quant import LATENT_DIM, QUANT_OF, ROPE_DIM, SCALE_GROUP, pack_kv

# The number of different keys. It is prime, so that the keys do not repeat with any page size.
_POOL_KEYS = 2039
# A key's last value is the same in all keys, so a query can shift all its logits at once.
_COMMON_COLUMN, _COMMON_VALUE = -1, 4.0
# The value before it is one of a few levels, so a query can make large logits that are equal or far apart.
_LEVEL_COLUMN, _LEVELS, _LOGIT_PER_LEVEL = -2, 5, 70.0
# These logits are far beyond exp's range of 88. They are also far apart, so that rounding cannot change which
# is the largest, and a correct 16-bit kernel stays accurate.
_MASKED_LOGIT, _LARGEST_LOGIT, _SECOND_LOGIT, _NEGATIVE_SHIFT = 600.0, 300.0, 130.0, -600.0
# With a smaller scale the logits shrink, since larger dot products would overflow float16.
_SMALLEST_SCALE = 1 / 32
_HEAD_KINDS = 4


def hard_attention_values(
    inputs: Arguments, generator: torch.Generator, makes_indices: bool = True
) -> dict[str, Any]:
    """Return new values for an attention call's queries, keys and sinks, and for its indices if asked."""
    values = hard_keys(inputs, generator)
    if "sinks" in inputs:
        values["sinks"] = 4 * torch.randn(inputs["sinks"].shape, generator=generator, dtype=torch.float32)
    if makes_indices:
        values["sparse_indices"] = _indices(inputs, np.random.default_rng(generator.initial_seed()))
    call = AttentionCall({**inputs, **values})
    directions = no_directions(call)
    if makes_indices:
        for request in call.batch.requests:
            if rows := request.seeing_rows:
                first, last = _first_and_last_listed(call, request)
                directions[rows.start : rows.stop] = edge_directions(call, request, first, last)
    else:
        directions[:, [0, 2], _LEVEL_COLUMN] = _LOGIT_PER_LEVEL
    return values | hard_queries(call, directions, generator)


def no_directions(call: AttentionCall) -> Tensor:
    return torch.zeros(call.batch.row_count, _HEAD_KINDS, call.key_dim, dtype=torch.float32)


def hard_queries(call: AttentionCall, directions: Tensor, generator: torch.Generator) -> dict[str, Any]:
    # With a sink, a head with only negative logits would have an output of 0, which tests nothing.
    if call.sinks is None:
        directions[:, 2, _COMMON_COLUMN] = _NEGATIVE_SHIFT / _COMMON_VALUE
    query = _queries(call, directions, generator).view(*call.batch.query_dims, call.heads, -1)
    if call.query_rope is None:
        return {"query": query}
    return {"query": query[..., :LATENT_DIM], "query_rope": query[..., LATENT_DIM:]}


def hard_keys(inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
    key = inputs["key"]
    dtype = inputs["query"].dtype
    count = min(_POOL_KEYS, math.prod(key.shape[:-1]))
    latent = torch.randn(count, LATENT_DIM, generator=generator, dtype=torch.float32)
    # No value is quantised to 0, because a 0 in the result makes the check compute that row's reference.
    latent += 0.05 * latent.sign()
    # Each group of a quantised key gets a clearly different scale.
    groups = latent.view(count, -1, SCALE_GROUP)
    groups *= 0.5 + torch.rand(*groups.shape[:2], 1, generator=generator, dtype=torch.float32)
    rope = torch.randn(count, ROPE_DIM, generator=generator, dtype=dtype)
    rope[:, _COMMON_COLUMN] = _COMMON_VALUE
    rope[:, _LEVEL_COLUMN] = torch.randint(_LEVELS, (count,), generator=generator)
    if quant := QUANT_OF.get(key.dtype):
        values = {"key": repeated(pack_kv(latent, rope, quant).view(torch.uint8), key.shape).view(key.dtype)}
    elif has_rope(inputs):
        values = {
            "key": repeated(latent.to(dtype), key.shape),
            "key_rope": repeated(rope, inputs["key_rope"].shape),
        }
    else:
        latent[:, _COMMON_COLUMN] = _COMMON_VALUE
        # The levels are also values now, so none may be 0.
        latent[:, _LEVEL_COLUMN] = rope[:, _LEVEL_COLUMN] - _LEVELS / 2
        values = {"key": repeated(latent.to(dtype), key.shape)}
    # `value` is the key. The quantised operator also takes its latent part, or a tensor that is not read.
    value = values["key"][..., : inputs["value"].shape[-1]] if inputs["value"].ndim else None
    if value is not None and value.shape == inputs["value"].shape:
        values["value"] = value
    return values


def _indices(inputs: Arguments, rng: np.random.Generator) -> Tensor:
    batch = Batch(inputs, NAMES)
    shape = inputs["sparse_indices"].shape
    block_size, topk = inputs["sparse_block_size"], shape[-1]
    indices = np.full((batch.row_count, topk), -1, np.int32)
    for number, (request, row) in enumerate(batch.seeing_rows()):
        visible = ceil_div(request.visible(row), block_size)
        masked = batch.capacity(request) // block_size - visible
        # The vendor's implementations disagree on a row with more entries than visible blocks.
        max_entries = min(topk, visible)
        length = min(max_entries, _row_length(number, max_entries, rng))
        masked_count = max(0, min(masked, length // 2))
        # The blocks just before and just after the end of the visible keys are always listed.
        older = rng.choice(visible - 1, length - masked_count - 1, replace=False)
        entries = np.concatenate([visible + np.arange(masked_count), older, [visible - 1]])
        # A row that is not shuffled starts with its masked keys, so a whole tile may have no visible key.
        indices[row, :length] = rng.permutation(entries) if number % 3 else entries
    return torch.from_numpy(indices).view(shape)


def _row_length(number: int, max_entries: int, rng: np.random.Generator) -> int:
    """Return how many entries a row lists. Most rows are short, so each key matters and checking is quick."""
    if number % 16 == 0:
        return max(3, (2 * max_entries // 3) | 1)
    if number % 16 == 2:
        return max_entries
    return int(rng.integers(2, 8 if number % 2 else 80))


def _queries(call: AttentionCall, directions: Tensor, generator: torch.Generator) -> Tensor:
    """Return the queries by row and head. A head gets one of its row's directions, or noise if that is 0."""
    dtype = call.query.dtype
    rows = torch.arange(call.batch.row_count)
    dot_per_logit = math.copysign(1 / max(abs(call.scale), _SMALLEST_SCALE), call.scale)
    # Noise gives logits of about 1, so that every listed key affects the output.
    noise = torch.randn(POOL_SIZE, generator=generator, dtype=torch.float32) * (dot_per_logit / 32)
    query = repeated(noise.to(dtype), (len(rows), call.heads, directions.shape[-1]))
    directions = (directions * dot_per_logit).to(dtype)
    for head in range(min(_HEAD_KINDS, call.heads)):
        # The choice changes from row to row, so that even a single head gets all the directions.
        direction = directions[rows, (head + rows // 4) % _HEAD_KINDS]
        has_direction = (direction != 0).any(1)
        query[has_direction, head::_HEAD_KINDS] = direction[has_direction, None]
    return query


def _first_and_last_listed(call: AttentionCall, request: Request) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the first and the last visible key that each row of a request lists."""
    rows = request.seeing_rows
    block_size = call.block_size
    visible = np.array([request.visible(row) for row in rows])
    entries = call.indices[rows.start : rows.stop].numpy()
    is_visible = (entries >= 0) & (entries < ceil_div(visible, block_size)[:, None])
    first_entry = entries[np.arange(len(rows)), is_visible.argmax(1)]
    last_entry = entries[np.arange(len(rows)), -1 - is_visible[:, ::-1].argmax(1)]
    return first_entry * block_size, np.minimum((last_entry + 1) * block_size, visible) - 1


def edge_directions(
    call: AttentionCall, request: Request, first_positions: np.ndarray, last_positions: np.ndarray
) -> Tensor:
    """Return four vectors for each row of a request, whose dot products with the keys are logits.

    Three give the largest logit to a key that kernels often miss: the newest, or the row's first or last.
    """
    visible = np.array([request.visible(row) for row in request.seeing_rows])
    has_masked = visible < call.batch.capacity(request)

    def towards(positions: np.ndarray) -> Tensor:
        keys = call.keys(request, torch.from_numpy(positions).long())
        keys[:, [_LEVEL_COLUMN, _COMMON_COLUMN]] = 0
        return keys / keys.square().sum(1, keepdim=True)

    newest, first, last = towards(visible - 1), towards(first_positions), towards(last_positions)
    masked = _MASKED_LOGIT * towards(visible - 1 + has_masked) * torch.from_numpy(has_masked)[:, None]
    at_edge = masked + _LARGEST_LOGIT * newest + _SECOND_LOGIT * first
    at_start = masked + _LARGEST_LOGIT * first + _SECOND_LOGIT * last
    at_end = _LARGEST_LOGIT * last + _SECOND_LOGIT * first
    return torch.stack([at_edge, torch.zeros_like(newest), at_end, at_start], 1)
