"""Tiling and launching sparse attention."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from perfkit.chips import Family
from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import knob
from perfkit.kernels.triton.target import Step, Target
from perfkit.kernels.triton.tiling import CubeOptions, padded, powers_of_two
from perfkit.operators.attention.contract import attention_of
from perfkit.operators.attention.reference import NAMES
from perfkit.operators.batch.case import BatchCase
from perfkit.operators.batch.quant import LATENT_DIM, ROPE_OFFSET, SCALES_OFFSET
from perfkit.operators.batch.triton_launch import Layout

_KERNELS = f"{__package__}.triton_kernel"
MAX_SPLITS = 64
# With this many units of work for each core, the cores are evenly loaded without splitting the keys.
ENOUGH_UNITS_PER_CORE = 3
# The assumed cost of loading a unit's queries and writing its result, in tiles of keys.
UNIT_COST_TILES = 4
MERGE_HEADS = 8
HOPPER_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True)
class Tiling(CubeOptions):
    head_tile: int = knob(powers_of_two(16, 128))
    key_tile: int = knob(powers_of_two(16, 1024))
    kv_splits: int = knob(range(1, MAX_SPLITS + 1))

    def resolved(self, arguments: Arguments) -> "Tiling":
        listed_keys = arguments["sparse_indices"].shape[-1] * arguments["sparse_block_size"]
        return self.for_keys(attention_of(arguments).name, arguments, listed_keys)

    def for_keys(self, op: str, arguments: Arguments, listed_keys: int) -> "Tiling":
        """Return the tiling for queries that each attend to at most `listed_keys` keys."""
        layout = Layout(op, arguments, NAMES)
        target = layout.target
        max_heads, max_keys = largest_tile(target, "key_quant_mode" in arguments)
        head_tile = self.head_tile or min(max(16, padded(layout.heads)), max_heads)
        key_tile = self.key_tile or max_keys
        units = layout.rows * ceil_div(layout.heads, head_tile)
        tiles = ceil_div(min(listed_keys, layout.padded_keys), key_tile)
        splits = self.kv_splits or _best_splits(units, tiles, self.cores or target.cube_cores)
        cores = min(target.cube_cores, units * splits)
        shared = {"cores": cores, "head_tile": head_tile, "key_tile": key_tile, "kv_splits": splits}
        # On a 950, the default tile without multi-buffering fits with or without sub-block binding.
        on_npu = shared | {"multibuffer": target.family != Family.ASCEND_950}
        return self.filled(op, target, on_npu, shared | {"warps": 8, "stages": 2})


def tiled(*, tiling: Tiling, **arguments: Any) -> Tensor | tuple[Tensor, ...]:
    return launch(attention_of(arguments).name, arguments, tiling)


def launch(op: str, arguments: Arguments, tiling: Tiling, query_tile: int = 1) -> Tensor | tuple[Tensor, ...]:
    layout = Layout(op, arguments, NAMES)
    target = layout.target
    query = arguments["query"]
    splits = tiling.kv_splits

    def new_outputs(dims: tuple[int, ...], dtype: torch.dtype, with_statistics: bool) -> dict[str, Any]:
        shape = (*dims[:-1], 1, dims[-1], layout.heads)
        return {"out": query.new_empty((*dims, layout.heads, LATENT_DIM), dtype=dtype)} | {
            name: query.new_empty(shape, dtype=torch.float32) if with_statistics else None
            for name in ("maxima", "sums")
        }

    outputs = new_outputs(layout.query_dims, query.dtype, "return_softmax_lse" in arguments)
    parts = outputs if splits == 1 else new_outputs((layout.rows, splits), torch.float32, True)
    sizes = {"rows": layout.rows, "splits": splits, "HEADS": layout.heads}
    selection = {
        "indices": layout.dense("sparse_indices"),
        "sinks": layout.dense("sinks"),
        "scale": float(arguments["scale_value"]),
        "topk": arguments["sparse_indices"].shape[-1] if "sparse_indices" in arguments else 0,
        "BLOCK_SIZE": int(arguments.get("sparse_block_size", 1)),
        "QUERY_TILE": query_tile,
        "HEAD_TILE": tiling.head_tile,
        "KEY_TILE": tiling.key_tile,
    }
    tile_arguments = _queries_and_keys(layout) | layout.key_arguments() | selection | sizes | parts
    target.run(Step(f"{_KERNELS}.attention_tiles", tiling.cores, tiling.options(target), tile_arguments))
    if splits > 1:
        merge_arguments = {f"part_{name}": part for name, part in parts.items()} | outputs | sizes
        merge_arguments["HEAD_TILE"] = MERGE_HEADS
        units = layout.rows * ceil_div(layout.heads, MERGE_HEADS)
        programs = min(units, target.vector_programs(tiling.cores))
        target.run(Step(f"{_KERNELS}.attention_merge", programs, tiling.options(target), merge_arguments))
    if "key_quant_mode" in arguments:
        return outputs["out"]
    return tuple(query.new_empty(0, dtype=torch.float32) if out is None else out for out in outputs.values())


def scratch_bytes(case: BatchCase, tiling: Tiling) -> int:
    """Return the memory of the splits' results. By default only a tiny batch is split, which counts as 0."""
    splits = tiling.kv_splits or 1
    return 4 * (LATENT_DIM + 2) * case.query_tokens * case.heads * splits if splits > 1 else 0


@lru_cache(maxsize=256)
def _best_splits(units: int, tiles: int, cores: int) -> int:
    """Return the number of key splits that gives the busiest core the least work."""
    if units >= ENOUGH_UNITS_PER_CORE * cores:
        return 1

    def busiest_core_tiles(splits: int) -> int:
        return ceil_div(units * splits, cores) * (ceil_div(tiles, splits) + UNIT_COST_TILES)

    return min(range(1, 1 + min(tiles, MAX_SPLITS)), key=busiest_core_tiles)


def largest_tile(target: Target, is_quantised: bool) -> tuple[int, int]:
    """Return the heads and keys that fit on chip. Prefer heads, since each head tile gathers the keys."""
    if target.family == Family.A2_A3:
        return 16, 16 if is_quantised else 32
    if target.family == Family.ASCEND_950:
        # An 8-bit cache also fits at 32 keys, but with only 3% of the unified buffer to spare.
        return 32, 16 if is_quantised else 64
    return (64, 32) if target.shared_bytes >= HOPPER_SHARED_BYTES else (16, 16)


def _queries_and_keys(layout: Layout) -> dict[str, Any]:
    query, query_rope = layout.dense("query"), layout.dense("query_rope")
    key, page_stride = layout.pages("key")
    key_rope, rope_page_stride = layout.pages("key_rope")
    key_scales = None
    if query_rope is None:
        # Pointers to the parts of the first packed row. The kernel adds each row's offset.
        first_row = key[(0,) * (key.ndim - 1)].view(torch.int8)
        query_rope = query[..., LATENT_DIM:]
        key_rope = first_row[ROPE_OFFSET:SCALES_OFFSET].view(query.dtype)
        key_scales = first_row[SCALES_OFFSET:].view(torch.float32)
    return {
        "query": query,
        "query_rope": query_rope,
        "key": key,
        "key_rope": key_rope,
        "key_scales": key_scales,
        "page_stride": page_stride,
        "rope_page_stride": rope_page_stride,
    }
