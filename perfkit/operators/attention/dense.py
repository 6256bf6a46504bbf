"""Attention that scores every visible key. Sparse attention's `dense` variant masks the unselected ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from perfkit.kernels.products import dot_rows
from perfkit.operators.attention.case import FLOPS_PER_HEAD_AND_KEY, SparseAttention
from perfkit.operators.attention.cpu_gather import KeyReader, key_reader
from perfkit.operators.attention.reference import Attended, AttentionCall
from perfkit.operators.attention.softmax import Partial, merge
from perfkit.operators.batch.layout import Request

HEAD_ROWS = 512
KEY_TILE = 2048

Mask = Callable[[Tensor, range], Tensor | None]
"""Takes `[rows, heads, keys]` logits and their key positions, and sets the logits of hidden keys to -inf.
Returns how often each head counts each key, or None if no key counts twice.
"""


def dense(**arguments: Any) -> Tensor | tuple[Tensor, ...]:
    call = AttentionCall(arguments)
    return over_visible_keys(call, max(1, HEAD_ROWS // call.heads), KEY_TILE, _selection_mask)


def dense_flops(case: SparseAttention) -> int:
    return case.heads * FLOPS_PER_HEAD_AND_KEY * case.visible_pairs


def dense_scratch_bytes(case: SparseAttention, tiling: None) -> int:
    return 12 * max(1, HEAD_ROWS // case.heads) * case.longest_kv_len


def over_visible_keys(
    call: AttentionCall,
    query_tile: int,
    key_tile: int,
    mask_of: Callable[[AttentionCall, Request, range], Mask],
) -> Tensor | tuple[Tensor, ...]:
    """Compute attention with an online softmax. The queries of a tile share each tile of keys."""
    # The sparse kernel uses the same reader, so that the comparison is fair.
    read = key_reader(call, key_tile) if call.key.is_cpu else call.keys
    result = call.blank(call.batch.row_count)
    for request in call.batch.requests:
        for start in range(0, len(request.seeing_rows), query_tile):
            rows = request.seeing_rows[start : start + query_tile]
            attended = _attend(call, request, rows, read, key_tile, mask_of(call, request, rows))
            for output, part in zip(result, attended, strict=True):
                output[rows.start : rows.stop] = part.unflatten(0, (len(rows), call.heads))
    return call.result(result)


def _attend(
    call: AttentionCall, request: Request, rows: range, read: KeyReader, key_tile: int, mask: Mask
) -> Attended:
    visible = range(request.visible(rows[-1]))
    queries = call.queries(slice(rows.start, rows.stop)).flatten(0, 1) * call.scale
    total = None if call.sinks is None else Partial.of_sinks(call.sinks.repeat(len(rows)))
    for start in visible[::key_tile]:
        positions = visible[start : start + key_tile]
        keys = read(request, torch.arange(start, positions.stop, device=queries.device))
        logits = dot_rows(queries, keys)
        repeats = mask(logits.view(len(rows), call.heads, -1), positions)
        total = merge(total, Partial.over(logits, keys, repeats))
    assert total is not None
    return total.finished()


def _selection_mask(call: AttentionCall, request: Request, rows: range) -> Mask:
    counts = torch.zeros(len(rows), request.visible(rows[-1]), dtype=torch.float32, device=call.key.device)
    for row_counts, row in zip(counts, rows, strict=True):
        selected = call.selected(request, row)
        row_counts.index_add_(0, selected, row_counts.new_ones(len(selected)))
    offsets = torch.where(counts > 0, 0, -torch.inf)[:, None]
    has_repeats = bool(counts.max() > 1)

    def mask(logits: Tensor, positions: range) -> Tensor | None:
        columns = slice(positions.start, positions.stop)
        logits.add_(offsets[..., columns])
        return counts[:, columns].repeat_interleave(call.heads, 0) if has_repeats else None

    return mask
