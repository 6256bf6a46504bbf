"""The baseline for sparse attention: it scores every visible key, and masks the unselected ones."""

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


def dense(**arguments: Any) -> Tensor | tuple[Tensor, ...]:
    call = AttentionCall(arguments)
    # The sparse kernel uses the same reader, so that the comparison is fair.
    read = key_reader(call, KEY_TILE) if call.key.is_cpu else call.keys
    result = call.blank(call.batch.row_count)
    rows_at_once = max(1, HEAD_ROWS // call.heads)
    for request in call.batch.requests:
        for start in range(0, len(request.seeing_rows), rows_at_once):
            rows = request.seeing_rows[start : start + rows_at_once]
            for output, part in zip(result, _attend(call, request, rows, read), strict=True):
                output[rows.start : rows.stop] = part.unflatten(0, (len(rows), call.heads))
    return call.result(result)


def dense_flops(case: SparseAttention) -> int:
    return case.heads * FLOPS_PER_HEAD_AND_KEY * case.visible_pairs


def dense_scratch_bytes(case: SparseAttention, tiling: None) -> int:
    return 12 * max(1, HEAD_ROWS // case.heads) * case.longest_kv_len


def _attend(call: AttentionCall, request: Request, rows: range, read: KeyReader) -> Attended:
    visible = request.visible(rows[-1])
    counts = torch.zeros(len(rows), visible, dtype=torch.float32, device=call.key.device)
    for row_counts, row in zip(counts, rows, strict=True):
        selected = call.selected(request, row)
        row_counts.index_add_(0, selected, row_counts.new_ones(len(selected)))
    mask = torch.where(counts > 0, 0, -torch.inf)[:, None]
    has_repeats = bool(counts.max() > 1)
    queries = call.queries(slice(rows.start, rows.stop)).flatten(0, 1) * call.scale
    total = None if call.sinks is None else Partial.of_sinks(call.sinks.repeat(len(rows)))
    for start in range(0, visible, KEY_TILE):
        stop = min(start + KEY_TILE, visible)
        keys = read(request, torch.arange(start, stop, device=counts.device))
        logits = dot_rows(queries, keys)
        logits.view(len(rows), call.heads, -1).add_(mask[..., start:stop])
        repeats = counts[:, start:stop].repeat_interleave(call.heads, 0) if has_repeats else None
        total = merge(total, Partial.over(logits, keys, repeats))
    assert total is not None
    return total.finished()
