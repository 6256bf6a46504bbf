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
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.contract import attention_of
from perfkit.operators.attention.reference import NAMES
from perfkit.operators.batch.quant import LATENT_DIM, ROPE_OFFSET, SCALES_OFFSET
from perfkit.operators.batch.triton_launch import Layout

_KERNELS = f"{__package__}.triton_kernel"
MAX_SPLITS = 64
FEW_WAVES = 3
# What loading a unit's queries and writing its result are assumed to cost, in tiles of keys.
UNIT_TILES = 4
MERGE_HEADS = 8
HOPPER_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True)
class Tiling(CubeOptions):
    head_tile: int = knob(powers_of_two(16, 128))
    key_tile: int = knob(powers_of_two(16, 1024))
    kv_splits: int = knob(range(1, MAX_SPLITS + 1))

    def resolved(self, arguments: Arguments) -> "Tiling":
        op = attention_of(arguments).name
        layout = Layout(op, arguments, NAMES)
        target = layout.target
        most_heads, keys = _largest_tile(target, "key_quant_mode" in arguments)
        head_tile, key_tile = (
            self.head_tile or min(max(16, padded(layout.heads)), most_heads),
            self.key_tile or keys,
        )
        units = layout.rows * ceil_div(layout.heads, head_tile)
        selected = min(
            arguments["sparse_indices"].shape[-1] * arguments["sparse_block_size"], layout.padded_keys
        )
        splits = self.kv_splits or _splits(
            units, ceil_div(selected, key_tile), self.cores or target.cube_cores
        )
        cores = min(target.cube_cores, units * splits)
        shared = {"cores": cores, "head_tile": head_tile, "key_tile": key_tile, "kv_splits": splits}
        return self.filled(op, target, shared | {"multibuffer": True}, shared | {"warps": 8, "stages": 2})


def tiled(*, tiling: Tiling, **arguments: Any) -> Tensor | tuple[Tensor, ...]:
    layout = Layout(attention_of(arguments).name, arguments, NAMES)
    target, query, splits = layout.target, arguments["query"], tiling.kv_splits

    def results(dims: tuple[int, ...], dtype: torch.dtype, with_statistics: bool) -> dict[str, Any]:
        shape = (*dims[:-1], 1, dims[-1], layout.heads)
        return {"out": query.new_empty((*dims, layout.heads, LATENT_DIM), dtype=dtype)} | {
            name: query.new_empty(shape, dtype=torch.float32) if with_statistics else None
            for name in ("maxima", "sums")
        }

    whole = results(layout.query_dims, query.dtype, "return_softmax_lse" in arguments)
    parts = whole if splits == 1 else results((layout.rows, splits), torch.float32, True)
    sizes = {"rows": layout.rows, "splits": splits, "HEADS": layout.heads}
    selection = {
        "indices": layout.dense("sparse_indices"),
        "sinks": layout.dense("sinks"),
        "scale": float(arguments["scale_value"]),
        "topk": arguments["sparse_indices"].shape[-1],
        "BLOCK_SIZE": int(arguments["sparse_block_size"]),
        "HEAD_TILE": tiling.head_tile,
        "KEY_TILE": tiling.key_tile,
    }
    attending = _vectors(layout) | layout.key_arguments() | selection | sizes | parts
    target.run(Step(f"{_KERNELS}.attention_tiles", tiling.cores, tiling.options(target), attending))
    if splits > 1:
        merging = {f"part_{name}": part for name, part in parts.items()} | whole | sizes
        units = layout.rows * ceil_div(layout.heads, MERGE_HEADS)
        programs = min(units, target.vector_programs(tiling.cores))
        target.run(
            Step(
                f"{_KERNELS}.attention_merge",
                programs,
                tiling.options(target),
                merging | {"HEAD_TILE": MERGE_HEADS},
            )
        )
    if "key_quant_mode" in arguments:
        return whole["out"]
    return tuple(query.new_empty(0, dtype=torch.float32) if own is None else own for own in whole.values())


def scratch_bytes(case: SparseAttention, tiling: Tiling) -> int:
    """By default only a batch too small to fill the cores is split, which takes next to nothing."""
    splits = tiling.kv_splits or 1
    return 4 * (LATENT_DIM + 2) * case.query_tokens * case.heads * splits * (splits > 1)


@lru_cache(maxsize=256)
def _splits(units: int, tiles: int, cores: int) -> int:
    """The split that leaves the busiest core least to do. Several waves lose little without one."""
    counts = range(1, 1 + (min(tiles, MAX_SPLITS) if units < FEW_WAVES * cores else 1))
    return min(
        counts, key=lambda count: ceil_div(units * count, cores) * (ceil_div(tiles, count) + UNIT_TILES)
    )


def _largest_tile(target: Target, is_quantised: bool) -> tuple[int, int]:
    """Heads and keys that fit on chip. Heads come first, since each tile of heads gathers the keys again."""
    if target.family == Family.A2_A3:
        return 16, 16 if is_quantised else 32
    if target.family == Family.ASCEND_950:
        return 32, 16
    return (64, 32) if target.shared_bytes >= HOPPER_SHARED_BYTES else (16, 16)


def _vectors(layout: Layout) -> dict[str, Any]:
    query, query_rope = layout.dense("query"), layout.dense("query_rope")
    (key, page_stride), (key_rope, rope_page_stride) = map(layout.pages, ("key", "key_rope"))
    key_scales = None
    if query_rope is None:
        # Pointers to the parts of the first packed row. The kernel steps them from row to row.
        first_row = key[(0,) * (key.ndim - 1)].view(torch.int8)
        query_rope, key_rope = query[..., LATENT_DIM:], first_row[ROPE_OFFSET:SCALES_OFFSET].view(query.dtype)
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
