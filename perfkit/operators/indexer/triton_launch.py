"""Tiling and launching the indexer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perfkit.chips import Family
from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import knob
from perfkit.kernels.triton.target import Step
from perfkit.kernels.triton.tiling import CubeOptions, padded, powers_of_two
from perfkit.operators.batch.triton_launch import Layout
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.contract import NAMES, indexer_of

_KERNELS = f"{__package__}.triton_kernel"
# Rows are scored and selected in groups whose float32 scores fit in this.
WORKSPACE_BYTES = 2**28
# The smallest matrix that the cube multiplies.
MIN_HEADS = 16
# The dot products of one tile that fit in a unified buffer with their copies.
NPU_DOTS = 8192
# The host does not read the lengths. With several units for each core, a ragged batch is still balanced.
UNITS_PER_CORE = 4


@dataclass(frozen=True)
class Tiling(CubeOptions):
    query_tile: int = knob(powers_of_two(1, 64))
    key_tile: int = knob(powers_of_two(16, 1024))
    kv_splits: int = knob(range(1, 4097))
    select_tile: int = knob(powers_of_two(32, 2**15))

    def resolved(self, arguments: Arguments) -> "Tiling":
        op = indexer_of(arguments).name
        layout = Layout(op, arguments, NAMES)
        target = layout.target
        heads = _padded_heads(layout.heads)
        query_tile = self.query_tile or min(padded(ceil_div(layout.rows, layout.requests)), 128 // heads)
        # Decoding fp8 bytes takes room in the buffer too.
        dots = NPU_DOTS // 2 if layout.fp8_as_bytes else NPU_DOTS
        if target.family == Family.ASCEND_950:
            # There the compiler gives half of a tile to each of two vector cores.
            dots *= 2
        max_keys = max(16, dots // (query_tile * heads)) if target.is_npu else 128
        # A tile within one page is one contiguous copy, so use a power of two that divides the page size.
        page_divisor = layout.page_size & -layout.page_size if layout.page_size else 128
        key_tile = self.key_tile or min(128, max_keys, page_divisor)
        cores = self.cores or target.cube_cores * (1 if target.is_npu else 2)
        rows_at_once, max_kv_len = _score_shape(layout)
        wanted_splits = ceil_div(UNITS_PER_CORE * cores, ceil_div(rows_at_once, query_tile))
        splits = min(wanted_splits, ceil_div(max_kv_len, key_tile))
        shared = {"cores": cores, "query_tile": query_tile, "key_tile": key_tile, "kv_splits": splits}
        on_npu = shared | {"select_tile": 2048, "multibuffer": True}
        return self.filled(op, target, on_npu, shared | {"select_tile": 2048, "warps": 8, "stages": 2})


def tiled(*, tiling: Tiling, **arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
    layout = Layout(indexer_of(arguments).name, arguments, NAMES)
    target = layout.target
    query = arguments["query"]
    topk = int(arguments["sparse_count"])
    indices = query.new_empty((*layout.query_dims, 1, topk), dtype=torch.int32)
    values = query.new_empty(indices.shape) if arguments.get("return_value") else None
    rows_at_once, max_kv_len = _score_shape(layout)
    score_stride = ceil_div(max_kv_len, tiling.key_tile) * tiling.key_tile
    scores = query.new_empty((rows_at_once, score_stride), dtype=torch.float32)

    scoring = _scoring_inputs(layout) | layout.key_arguments()
    scoring |= {"splits": tiling.kv_splits, "QUERY_TILE": tiling.query_tile, "KEY_TILE": tiling.key_tile}
    selecting = {"indices": indices, "values": values, "topk": topk}
    selecting |= layout.length_arguments() | {"SCAN_BY_GATHER": target.is_npu}
    selecting["LEVELS"] = tiling.select_tile.bit_length() - 1
    for first in range(0, layout.rows, rows_at_once):
        stop = min(first + rows_at_once, layout.rows)
        group = {"scores": scores, "first_row": first, "stop_row": stop, "score_stride": score_stride}
        target.run(
            Step(f"{_KERNELS}.indexer_scores", tiling.cores, tiling.launch_options(target), group | scoring)
        )
        programs = min(stop - first, target.vector_programs(tiling.cores))
        target.run(
            Step(f"{_KERNELS}.indexer_select", programs, tiling.launch_options(target), group | selecting)
        )
    if "key_quant_mode" in arguments:
        return indices
    return indices, query.new_empty(0) if values is None else values


def scratch_bytes(case: Indexer, tiling: Tiling) -> int:
    return min(WORKSPACE_BYTES, 4 * case.query_tokens * case.longest_kv_len)


def _score_shape(layout: Layout) -> tuple[int, int]:
    """Return how many rows are scored at once, and how many scores each row has room for."""
    max_kv_len = layout.longest(enough=WORKSPACE_BYTES // (4 * layout.rows))
    return min(layout.rows, WORKSPACE_BYTES // (4 * max_kv_len)), max_kv_len


def _padded_heads(heads: int) -> int:
    return max(MIN_HEADS, padded(heads))


def _scoring_inputs(layout: Layout) -> dict[str, Any]:
    heads = _padded_heads(layout.heads)

    def with_padded_heads(name: str) -> Tensor | None:
        """Pad a tensor with heads of weight 0 to fill the tile. Real models need no padding."""
        tensor = layout.dense(name)
        if tensor is None or heads == layout.heads:
            return tensor
        raw = tensor.view(-1).view(torch.int8).view(layout.rows, layout.heads, -1)
        return torch.nn.functional.pad(raw, (0, 0, 0, heads - layout.heads)).view(tensor.dtype)

    key, page_stride = layout.pages("key")
    key_scale, scale_page_stride = layout.pages("key_dequant_scale")
    return {
        "query": with_padded_heads("query"),
        "weights": with_padded_heads("weights"),
        "query_scale": with_padded_heads("query_dequant_scale"),
        "key": key,
        "key_scale": key_scale,
        "page_stride": page_stride,
        "scale_page_stride": scale_page_stride,
        "HEADS": heads,
    }
