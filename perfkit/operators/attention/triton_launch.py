"""Sparse attention's arguments for the Triton kernels."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.contract import attention_of
from perfkit.operators.attention.reference import NAMES
from perfkit.operators.attention.triton_phases import PhaseTiling, Queries, Source, Statistics, attend
from perfkit.operators.batch.quant import LATENT_DIM, ROPE_OFFSET, SCALES_OFFSET
from perfkit.operators.batch.triton_launch import Layout


@dataclass(frozen=True)
class Tiling(PhaseTiling):
    def resolved(self, arguments: Arguments) -> "Tiling":
        op = attention_of(arguments).name
        layout = Layout(op, arguments, NAMES)
        return self.for_sizes(op, layout.target, layout.rows, layout.heads, _max_keys(arguments))


def tiled(*, tiling: Tiling, **arguments: Any) -> Tensor | tuple[Tensor, ...]:
    layout = Layout(attention_of(arguments).name, arguments, NAMES)
    source = source_of(layout, _max_keys(arguments), arguments["sparse_block_size"])
    wanted: Statistics = "max_and_sum" if arguments.get("return_softmax_lse") else "none"
    out, *statistics = attend(queries_of(layout, arguments["scale_value"]), [source], tiling, wanted)
    *requests, tokens = layout.query_dims
    out = out.view(*requests, tokens, layout.heads, LATENT_DIM)
    if statistics:
        return out, *(statistic.view(*requests, 1, tokens, layout.heads) for statistic in statistics)
    if "key_quant_mode" in arguments:
        return out
    return out, *(out.new_empty(0, dtype=torch.float32) for _ in range(2))


def scratch_bytes(case: SparseAttention, tiling: Tiling) -> int:
    return tiling.most_bytes(math.prod(case.query_dims), case.heads, _max_keys(case.outline()))


def queries_of(layout: Layout, scale: float) -> Queries:
    latent, rope = (layout.dense(name) for name in ("query", "query_rope"))
    if latent.shape[-1] > LATENT_DIM:
        rope = latent[..., LATENT_DIM:]
    rope = None if rope is None else rope.flatten(0, -3)
    return Queries(latent.flatten(0, -3), rope, layout.dense("sinks"), float(scale))


def source_of(layout: Layout, max_keys: int, block_size: int = 1) -> Source:
    key, page_stride = layout.pages("key")
    key_rope, rope_page_stride = layout.pages("key_rope")
    indices, key_scales = layout.dense("sparse_indices"), None
    if key.element_size() == 1:
        # Pointers to the parts of the first row. The kernel adds each row's offset.
        first_row = key[(0,) * (key.ndim - 1)].view(torch.int8)
        key_rope = first_row[ROPE_OFFSET:SCALES_OFFSET].view(layout.dense("query").dtype)
        key_scales = first_row[SCALES_OFFSET:].view(torch.float32)
    arguments = {
        "key": key,
        "key_rope": key_rope,
        "key_scales": key_scales,
        "page_stride": page_stride,
        "rope_page_stride": rope_page_stride,
        "KEY_STRIDE": key.shape[-1],
        "indices": indices,
        "topk": 0 if indices is None else indices.shape[-1],
        "BLOCK_SIZE": int(block_size),
    }
    return Source(max_keys, layout.key_arguments() | arguments)


def _max_keys(arguments: Arguments) -> int:
    pages = arguments["block_table"].shape[1] if "block_table" in arguments else 1
    block_size = int(arguments["sparse_block_size"])
    blocks = ceil_div(arguments["key"].shape[-3] * pages, block_size)
    return min(arguments["sparse_indices"].shape[-1], blocks) * block_size
