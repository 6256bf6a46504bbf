"""The indexers' tiling: hicann/ops-transformer `0d8830c3` and `a4b28298`, and their kernels' core split."""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
import torch

from perfkit.ascend.model.base import (
    ALIGNED_SIZES,
    CORE_COUNTS,
    SIZES,
    SWITCH,
    Plan,
    Shares,
    core_table,
    even_bounds,
    fitted_buffers,
    full_steps,
    overridden,
    round_up,
)
from perfkit.chips import Chip, Family
from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import knob
from perfkit.core.variant import Variant
from perfkit.operators.batch.plan import (
    layout_key,
    padded_keys,
    padded_tokens,
    query_tiles,
    short_context_notes,
)
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.contract import HEAD_DIM

# hifloat8 is passed as uint8.
DTYPE_CODES = {
    torch.float16: 1, torch.int8: 2, torch.int32: 3, torch.bfloat16: 27, torch.uint8: 34,
    torch.float8_e4m3fn: 36,
}  # fmt: skip
# A top-k list holds a float32 score and an int32 position for each key.
ENTRY_BYTES = 8
# One core's workspace on A2/A3.
SCORE_BYTES = 2 * 512 * 512 * 4
LIST_BYTES = 262144 + 2048
_SPLIT_NOTE = "Upstream has a switch that splits a row's keys. The plan assumes that it is off."
_NO_16_BIT_NOTE = "With a ratio, the variant vendor runs only 8-bit keys, so it cannot run this case."
_RATIO_NOTE = (
    "This is the plan of the indexer without a ratio, on the compressed keys. With a ratio, upstream splits "
    "the work in a metadata call, which is not modelled or counted. Nor is the compressor."
)


@dataclass(frozen=True)
class IndexerTiling:
    cores: int = knob(CORE_COUNTS)
    query_tile: int = knob(SIZES)
    key_tile: int = knob(ALIGNED_SIZES)
    split_keys: bool = knob(SWITCH)


def plan_indexer(case: Indexer, variant: Variant, chip: Chip, arguments: Arguments) -> Plan:
    default = _vendor_tiling(case, chip, arguments)
    tiling = overridden(default, variant, case.op, chip, chip.cube_cores)
    buffers = fitted_buffers(
        _buffer_bytes(case, tiling, chip), ("key_tile", "query_tile"), variant, chip, case.op
    )
    cores = _split_over_cores(case, tiling, chip)
    dtypes = (DTYPE_CODES[dtype] for dtype in (arguments["query"].dtype, arguments["key"].dtype, torch.int32))
    weights = () if case.quant else (int(arguments["weights"].dtype == torch.float32),)
    core_bytes = _core_workspace_bytes(case, tiling, default, chip, padded_keys(arguments))
    is_split_unknown = case.quant and chip.family is Family.ASCEND_950 and not tiling.split_keys
    notes = short_context_notes(case, case.topk) + ((_SPLIT_NOTE,) if is_split_unknown else ())
    if is_compressed := case.ratio > 1:
        notes += (_RATIO_NOTE,) if case.quant else (_RATIO_NOTE, _NO_16_BIT_NOTE)
    return Plan(
        case=case,
        variant=variant,
        chip=chip,
        # It is another kernel, so timings of the indexer without a ratio do not calibrate it.
        build="compressed keys" if is_compressed else None,
        is_assumed=is_compressed,
        block_dim=tiling.cores,
        tiling_key=None if is_compressed else (*dtypes, *layout_key(case), *weights),
        workspace_bytes=tiling.cores * core_bytes,
        fields=asdict(tiling) | {"units": int(cores["units"].sum()), "padded_keys": padded_keys(arguments)},
        tiling=asdict(tiling),
        vendors_tiling=default,
        cores=cores,
        work_column="pairs",
        buffers=buffers,
        steps=full_steps(cores["keys"], tiling.key_tile, case.longest_kv_len),
        notes=notes,
    )


def _vendor_tiling(case: Indexer, chip: Chip, arguments: Arguments) -> IndexerTiling:
    if chip.family is Family.ASCEND_950:
        is_narrow = padded_tokens(arguments) <= 64 if case.quant else case.topk > 2048
        return IndexerTiling(chip.cube_cores, 2 if is_narrow else 4, 128, False)
    if case.quant:
        return IndexerTiling(chip.cube_cores, 4, 2048, True)
    if case.topk > 2048:
        return IndexerTiling(chip.cube_cores, 2 * (8192 // case.topk), 512, False)
    return IndexerTiling(chip.cube_cores, 8, 512, True)


def _buffer_bytes(case: Indexer, tiling: IndexerTiling, chip: Chip) -> dict[str, int]:
    """Return the least bytes that a tile needs in each buffer. A vector core takes half of the tokens."""
    rows = tiling.query_tile * case.heads
    vector_tokens = ceil_div(tiling.query_tile, 2)
    operands = (rows + tiling.key_tile) * HEAD_DIM * (1 if case.quant else 2)
    lists = (vector_tokens * case.topk + tiling.key_tile) * ENTRY_BYTES
    if chip.family is Family.A2_A3:
        # Scores pass through the workspace, so they can be read a few heads at a time.
        return {"L1": operands, "UB": lists + 4 * tiling.key_tile}
    scores = 4 * tiling.key_tile
    return {"L1": operands, "L0C": rows * scores, "UB": lists + vector_tokens * case.heads * scores}


def _core_workspace_bytes(
    case: Indexer, tiling: IndexerTiling, default: IndexerTiling, chip: Chip, keys: int
) -> int:
    if chip.family is Family.A2_A3:
        score_bytes = (
            SCORE_BYTES * tiling.query_tile * tiling.key_tile // (default.query_tile * default.key_tile)
        )
        return score_bytes + LIST_BYTES * tiling.query_tile // default.query_tile
    score_bytes = 4 if case.quant in (None, "int8") else 2
    scores = max(4, tiling.query_tile) * round_up(keys, tiling.key_tile) * score_bytes
    # A core may begin inside one row and end inside another, and keeps a top-k list for both.
    lists = 2 * tiling.query_tile * case.topk * ENTRY_BYTES if tiling.split_keys else 0
    return int(scores + lists)


def _split_over_cores(case: Indexer, tiling: IndexerTiling, chip: Chip) -> pd.DataFrame:
    """Return each core's work. A row is a query tile with all its keys."""
    tokens, visible, kv_len = query_tiles(case, tiling.query_tile, case.ratio)
    tokens, keys = tokens[kv_len > 0], np.maximum(visible[kv_len > 0], 1)
    tiles = ceil_div(keys, tiling.key_tile)
    units = tiles if tiling.split_keys else np.ones_like(tiles)
    bounds = even_bounds(int(units.sum()), tiling.cores)
    shares = Shares(units, bounds)

    def by_key(weight: np.ndarray | int) -> np.ndarray:
        return shares.of(weight * keys, weight * tiling.key_tile)

    # The core on which a row begins merges the lists of the cores that continue it.
    ends = units.cumsum()
    vector_tokens = ceil_div(tokens, 2)
    first, last = (np.searchsorted(bounds, unit, "right") - 1 for unit in (ends - units, ends - 1))
    return core_table(
        chip.cube_cores,
        units=np.diff(bounds),
        tiles=shares.of(tiles, 1),
        keys=by_key(1),
        pairs=by_key(tokens),
        vector_pairs=by_key(vector_tokens),
        vector_rows=shares.of(vector_tokens, vector_tokens),
        merges=np.bincount(first, (last - first) * vector_tokens, tiling.cores).astype(np.int64),
    )
