"""An assumed tiling of the vendor's dense attention. Its source was not read, unlike the other kernels'."""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from perfkit.ascend.model.base import (
    CORE_COUNTS,
    SWITCH,
    Plan,
    Shares,
    core_table,
    even_bounds,
    full_steps,
    overridden,
    round_up,
)
from perfkit.chips import Chip, Family
from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import knob
from perfkit.core.variant import Variant
from perfkit.operators.batch.plan import query_tiles
from perfkit.operators.batch.quant import LATENT_DIM
from perfkit.operators.dense_attention.case import DenseAttention

# The (query, head) rows and the keys of one step. These are the largest that sparse attention's kernel uses.
STEP_SIZES = {Family.A2_A3: (128, 512), Family.ASCEND_950: (64, 128)}
MAX_DECODE_TOKENS = 16
ASSUMED = (
    "This tiling is assumed, and is not from upstream's source: steps are as large as sparse attention's, "
    "a request's queries share the keys, and by default the steps are spread evenly over the cores."
)
PREFILL = "A dense model runs prefill in the unabsorbed form, which is another computation."


@dataclass(frozen=True)
class DenseTiling:
    cores: int = knob(CORE_COUNTS)
    split_keys: bool = knob(SWITCH)


def plan_dense(case: DenseAttention, variant: Variant, chip: Chip, arguments: Arguments) -> Plan:
    default = DenseTiling(chip.cube_cores, split_keys=True)
    tiling = overridden(default, variant, case.op, chip, chip.cube_cores)
    row_tile, key_tile = STEP_SIZES[chip.family]
    sizes = {"query_tile": max(1, row_tile // case.heads), "head_tile": min(case.heads, row_tile)}
    sizes["key_tile"] = key_tile
    cores = _split_over_cores(case, tiling, chip, **sizes)
    is_prefill = any(q_len > MAX_DECODE_TOKENS for q_len, _ in case.length_pairs)
    return Plan(
        case=case,
        variant=variant,
        chip=chip,
        is_assumed=True,
        steps=full_steps(cores["keys"], key_tile, case.longest_kv_len),
        block_dim=tiling.cores,
        tiling_key=None,
        # A partial result is a float32 output, a maximum and a sum.
        workspace_bytes=int(cores["partial_rows"].sum()) * (LATENT_DIM + 2) * 4,
        fields=asdict(tiling) | sizes,
        tiling=asdict(tiling),
        vendors_tiling=default,
        cores=cores,
        work_column="scores",
        notes=(ASSUMED, PREFILL) if is_prefill else (ASSUMED,),
    )


def _split_over_cores(
    case: DenseAttention, tiling: DenseTiling, chip: Chip, query_tile: int, head_tile: int, key_tile: int
) -> pd.DataFrame:
    """Return each core's work. A unit is one step, or without `split_keys`, a tile with all its keys."""
    tokens, keys, _ = (column.repeat(case.heads // head_tile) for column in query_tiles(case, query_tile))
    rows, steps = tokens * head_tile, ceil_div(keys, key_tile)
    units = steps if tiling.split_keys else np.ones_like(steps)
    unit_keys, unit_steps = (np.full_like(keys, key_tile), 1) if tiling.split_keys else (keys, steps)
    bounds = even_bounds(int(units.sum()), tiling.cores)
    shares = Shares(units, bounds)
    cube_rows = round_up(rows, 16)
    # A core leaves a partial result if its first or its last unit is in the middle of a tile.
    starts = np.append(0, units.cumsum())
    tile_at_bound = np.searchsorted(starts, bounds, "right") - 1
    cut_rows = np.where(bounds > starts[tile_at_bound], np.append(rows, 0)[tile_at_bound], 0)
    is_in_one_tile = tile_at_bound[:-1] == tile_at_bound[1:]
    partial_rows = np.where(is_in_one_tile, cut_rows[1:], cut_rows[:-1] + cut_rows[1:])
    return core_table(
        chip.cube_cores,
        units=np.diff(bounds),
        steps=shares.of(steps, unit_steps),
        keys=shares.of(keys, unit_keys),
        scores=shares.of(rows * keys, rows * unit_keys),
        cube_scores=shares.of(cube_rows * keys, cube_rows * unit_keys),
        step_rows=shares.of(rows * steps, rows * unit_steps),
        partial_rows=partial_rows,
    )
