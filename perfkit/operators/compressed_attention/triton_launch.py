"""Compressed attention with sparse attention's Triton kernels. Each cache is packed in its own launch."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perfkit.core.rules import Arguments
from perfkit.operators.attention.reference import NAMES
from perfkit.operators.attention.triton_launch import queries_of, source_of
from perfkit.operators.attention.triton_phases import PhaseTiling, Source, Statistics, attend
from perfkit.operators.batch.layout import CAUSAL
from perfkit.operators.batch.triton_launch import Layout
from perfkit.operators.compressed_attention.case import CompressedAttention
from perfkit.operators.compressed_attention.contract import COMPRESSED_ATTENTION
from perfkit.operators.compressed_attention.layout import (
    COMPRESSED,
    ORIGINAL,
    PAGED,
    QUERIES,
    Side,
    as_sparse_arguments,
    caches_of,
    max_keys,
    max_keys_from,
    reach_of,
)

# More keys than any request has. A position plus this still fits in int32.
_NO_LIMIT = 2**30


@dataclass(frozen=True)
class Tiling(PhaseTiling):
    def resolved(self, arguments: Arguments) -> "Tiling":
        layout = _layout(arguments, ORIGINAL)
        keys = max_keys(arguments)
        return self.for_sizes(COMPRESSED_ATTENTION.name, layout.target, layout.rows, layout.heads, keys)


def tiled(*, tiling: Tiling, **arguments: Any) -> tuple[Tensor, Tensor]:
    layout = _layout(arguments, ORIGINAL)
    wanted: Statistics = "log_sum_exp" if arguments.get("return_softmax_lse") else "none"
    out, *lse = attend(queries_of(layout, arguments["softmax_scale"]), _sources(arguments), tiling, wanted)
    out = out.view(arguments["q"].shape)
    if not lse:
        return out, out.new_empty(0, dtype=torch.float32)
    *requests, tokens = layout.query_dims
    return out, lse[0].view(*requests, 1, tokens, layout.heads)


def scratch_bytes(case: CompressedAttention, tiling: Tiling) -> int:
    arguments = case.outline()
    keys = max_keys(arguments)
    return tiling.most_bytes(math.prod(case.query_dims), case.heads, keys, has_rope=False)


def _layout(arguments: Arguments, cache: Side) -> Layout:
    more = {
        "sinks": arguments["sinks"],
        "sparse_indices": arguments.get("cmp_sparse_indices") if cache is COMPRESSED else None,
        "used_q_lengths": arguments.get(QUERIES.lengths),
        "used_kv_lengths": arguments.get(cache.lengths),
        "residuals": arguments.get("cmp_residual_kv") if cache is COMPRESSED else None,
    }
    return Layout(COMPRESSED_ATTENTION.name, as_sparse_arguments(arguments, cache) | more, NAMES)


def _sources(arguments: Arguments) -> list[Source]:
    sources = []
    for cache in caches_of(arguments):
        layout = _layout(arguments, cache)
        seen = {name: layout.dense(name) for name in ("used_q_lengths", "used_kv_lengths", "residuals")}
        if cache is ORIGINAL:
            left, right = (min(keys, _NO_LIMIT) for keys in reach_of(arguments))
            seen |= {"CAUSAL": False, "window_left": left, "window_right": right}
        else:
            seen |= {
                "CAUSAL": bool(arguments["cmp_mask_mode"] == CAUSAL),
                "RATIO": int(arguments["cmp_ratio"]),
                "LONE_SINK": False,
            }
            if arguments["layout_kv"] == PAGED and cache.lengths not in arguments:
                seen["used_kv_lengths"] = arguments[ORIGINAL.lengths] // seen["RATIO"]
        source = source_of(layout, max_keys_from(arguments, cache))
        sources.append(source._replace(arguments=source.arguments | seen))
    return sources
