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
# The host reads the lengths of TND keys only if their total would make a group smaller than this.
MIN_ROWS_AT_ONCE = 128
# The smallest matrix that the cube multiplies.
MIN_HEADS = 16
# The dot products of one tile that fit in a unified buffer with their copies.
NPU_DOTS = 16384
# The most scores that the top-k holds on chip. It is twice the largest top-k.
MAX_PART = 16384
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
        # On a 950, a tile of 2048 leaves only 2% of the buffer, so another compiler could overflow it.
        select_tile = 1024 if target.family == Family.ASCEND_950 else 2048
        on_npu = shared | {"select_tile": select_tile, "multibuffer": True}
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

    ratio = int(arguments.get(NAMES.ratio) or 1)
    compression = {"RATIO": ratio, "residuals": layout.dense(NAMES.residuals)}
    scoring = _scoring_inputs(layout) | layout.key_arguments() | compression
    scoring |= {"splits": tiling.kv_splits, "QUERY_TILE": tiling.query_tile, "KEY_TILE": tiling.key_tile}
    scoring |= {"scores": scores, "score_stride": score_stride}
    # A row with no more keys than top-k selects all of them, so only `values` needs its scores.
    scoring["unscored_keys"] = topk if values is None else 0
    selecting = {"indices": indices, "values": values, "topk": topk} | layout.length_arguments() | compression
    selecting |= {"TILE_BITS": tiling.select_tile.bit_length() - 1, "IS_NPU": target.is_npu}
    programs, options = target.vector_programs(tiling.cores), tiling.launch_options(target)
    levels = _select_levels(scores, max_kv_len, topk, tiling.select_tile, programs)
    for first in range(0, layout.rows, rows_at_once):
        stop = min(first + rows_at_once, layout.rows)
        group = {"first_row": first, "stop_row": stop}
        target.run(Step(f"{_KERNELS}.indexer_scores", tiling.cores, options, group | scoring))
        for level in levels:
            busy = min(programs, (stop - first) * level["splits"])
            target.run(Step(f"{_KERNELS}.indexer_select", busy, options, group | selecting | level))
    if "key_quant_mode" in arguments:
        return indices
    return indices, query.new_empty(0) if values is None else values


def scratch_bytes(case: Indexer, tiling: Tiling) -> int:
    keys = case.key_tokens if case.layout_kv == "TND" else case.longest_kv_len
    # Each level of the top-k keeps about half of its scores at most, and a position for each.
    return 3 * min(WORKSPACE_BYTES, 4 * case.query_tokens * keys)


def _select_levels(scores: Tensor, keys: int, topk: int, tile: int, programs: int) -> list[dict[str, Any]]:
    """Return the arguments of each level of the top-k. A level keeps `topk` of each part of a row."""
    rows = len(scores)
    # A part that keeps a quarter of its scores makes all later levels together a third of the first.
    later_part = max(tile, min(MAX_PART, 4 * max(tile, padded(topk))))
    part = later_part
    if keys > part:
        # With few rows, smaller parts give the first level more cores. A part still drops half of its scores.
        while 2 * rows * ceil_div(keys, part) < programs and part > max(tile, 2 * padded(topk)):
            part //= 2
    sizes = {"first_part": part, "later_part": later_part}
    # Level 0 reads no positions, and the last level keeps nothing. Unused pointers avoid more compilations.
    positions = scores.view(torch.int32)
    levels: list[dict[str, Any]] = []
    while keys:
        parts = ceil_div(keys, part)
        splits = min(parts, ceil_div(UNITS_PER_CORE * programs, rows))
        level = {"level": len(levels), "PART": min(part, max(tile, padded(keys))), "splits": splits}
        source = {"scores": scores, "positions": positions, "score_stride": scores.shape[1]}
        keys = 0 if parts == 1 else keys // part * topk + min(keys % part, topk)
        if keys:
            scores = scores.new_empty((rows, ceil_div(keys, 16) * 16))
            positions = torch.empty_like(scores, dtype=torch.int32)
        kept = {"kept_scores": scores, "kept_positions": positions, "kept_stride": scores.shape[1]}
        levels.append(level | source | kept | sizes)
        part = later_part
    return levels


def _score_shape(layout: Layout) -> tuple[int, int]:
    """Return how many rows are scored at once, and how many scores each row has room for."""
    max_kv_len = layout.longest(enough=WORKSPACE_BYTES // (4 * min(layout.rows, MIN_ROWS_AT_ONCE)))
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
        "REAL_HEADS": layout.heads,
    }
