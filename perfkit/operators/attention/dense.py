"""Sparse attention's `dense` variant: it scores every visible key, and masks those that are not selected."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from perfkit.kernels.cpu.cores import default_cores, using_cores
from perfkit.kernels.products import dot_rows
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.cpu_gather import KeyReader, key_reader
from perfkit.operators.attention.reference import Attended, AttentionCall
from perfkit.operators.batch.layout import Request
from perfkit.operators.batch.quant import LATENT_DIM

HEAD_ROWS = 512
KEY_TILE = 2048


def dense(**arguments: Any) -> Tensor | tuple[Tensor, ...]:
    call = AttentionCall(arguments)
    query_tile = max(1, HEAD_ROWS // call.heads)
    # The sparse kernel reads keys in the same way, so that the comparison is fair.
    read = key_reader(call, KEY_TILE) if call.key.is_cpu else call.keys
    result = call.blank(call.batch.row_count)
    with using_cores(default_cores()) if call.key.is_cpu else nullcontext():
        for request in call.batch.requests:
            for start in range(0, len(request.seeing_rows), query_tile):
                rows = request.seeing_rows[start : start + query_tile]
                for output, part in zip(result, _attend(call, request, rows, read), strict=True):
                    output[rows.start : rows.stop] = part.unflatten(0, (len(rows), call.heads))
    return call.result(result)


def dense_flops(case: SparseAttention) -> int:
    return case.heads * case.flops_per_head_and_key * case.visible_pairs


def dense_scratch_bytes(case: SparseAttention, tiling: None) -> int:
    return 12 * max(1, HEAD_ROWS // case.heads) * case.longest_kv_len


def _attend(call: AttentionCall, request: Request, rows: range, read: KeyReader) -> Attended:
    """Run an online softmax over tiles of keys, for all heads of these rows at once."""
    counts = torch.zeros(len(rows), request.visible(rows[-1]), dtype=torch.float32, device=call.key.device)
    for row_counts, row in zip(counts, rows, strict=True):
        selected = call.selected(request, row)
        row_counts.index_add_(0, selected, row_counts.new_ones(len(selected)))
    mask, has_repeats = torch.where(counts > 0, 0, -torch.inf), bool(counts.max() > 1)

    queries = call.queries(slice(rows.start, rows.stop)).flatten(0, 1) * call.scale
    sinks = (
        queries.new_full((len(queries),), -torch.inf) if call.sinks is None else call.sinks.repeat(len(rows))
    )
    # With a finite lower bound, a fully masked row gets weights of 0 and not NaN.
    largest = sinks.clamp(min=torch.finfo(torch.float32).min)
    weighted, total = torch.zeros_like(queries), (sinks - largest).exp_()
    for start in range(0, counts.shape[1], KEY_TILE):
        stop = min(start + KEY_TILE, counts.shape[1])
        keys = read(request, torch.arange(start, stop, device=queries.device))
        logits = dot_rows(queries, keys)
        logits.view(len(rows), call.heads, -1).add_(mask[:, None, start:stop])
        new_largest = largest.maximum(logits.amax(1))
        weights, rescale = logits.sub_(new_largest[:, None]).exp_(), (largest - new_largest).exp_()
        if has_repeats:
            weights.view(len(rows), call.heads, -1).mul_(counts[:, None, start:stop])
        # Copying the latent columns out would take longer than also multiplying the rope columns.
        weighted = dot_rows(weights, keys.T).addcmul_(weighted, rescale[:, None])
        largest, total = new_largest, total * rescale + weights.sum(1)
    # The largest logit has weight 1, so the sum is below 1 only in a row with no key, where it is 0.
    out = weighted[:, :LATENT_DIM] / total.clamp(min=1)[:, None]
    return Attended(out, largest.masked_fill(total == 0, 0), total)
