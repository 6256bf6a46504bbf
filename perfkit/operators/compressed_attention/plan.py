"""A partly assumed tiling of compressed attention. Its tiles are from hicann/ops-transformer `af56cea9`."""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from perfkit.ascend.model.base import CORE_COUNTS, Counts, Plan, core_table, full_steps, overridden, round_up
from perfkit.chips import Chip, Family
from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import knob
from perfkit.core.variant import Variant
from perfkit.errors import ContractError
from perfkit.operators.batch.plan import query_tiles
from perfkit.operators.compressed_attention.case import CompressedAttention

ROWS_ON_A2_A3 = 256
HEADS_ON_950 = 64
KEY_TILES = {Family.A2_A3: 512, Family.ASCEND_950: 128}
# In the split over cores, starting a step is assumed to cost as much as a full step of this many rows.
FIXED_ROWS = 64
READ = {
    Family.A2_A3: "Read from upstream: a tile has one query token in CSA, and 256 // heads in SWA and HCA.",
    Family.ASCEND_950: "Read from upstream: two cores share a token that has more than 64 heads.",
}
ASSUMED = (
    "Assumed: the other tile sizes are sparse attention's, each cache has its own steps, and the metadata "
    "call gives the cores equal work without splitting a tile's keys. The workspace is not known."
)
SHAREDKV = (
    "This is SparseFlashMla's tiling. Published times of vllm-ascend's SparseAttnSharedkv are 1.5 to 6 times "
    "longer than predicted where a tile has several tokens, and shorter than with query_tile=1."
)
LEFT_OUT = "The caches have 16 bits. The compressor and the metadata call are not included."


@dataclass(frozen=True)
class CompressedTiling:
    cores: int = knob(CORE_COUNTS)
    query_tile: int = knob(range(1, ROWS_ON_A2_A3 + 1))


def plan_compressed(case: CompressedAttention, variant: Variant, chip: Chip, arguments: Arguments) -> Plan:
    on_950 = chip.family is Family.ASCEND_950
    query_tile = 1 if on_950 or case.mode == "csa" else ROWS_ON_A2_A3 // case.heads
    default = CompressedTiling(chip.cube_cores, query_tile)
    tiling = overridden(default, variant, case.op, chip, chip.cube_cores)
    if tiling.query_tile > query_tile:
        reason = f"expected at most the vendor's {query_tile}, since the kernel's buffers are not known"
        raise ContractError(case.op, "query_tile", tiling.query_tile, reason)
    cores_per_token = ceil_div(case.heads, HEADS_ON_950) if on_950 else 1
    if cores_per_token > tiling.cores:
        reason = (
            f"{case.heads} heads need {cores_per_token} cores for a token, and {tiling.cores} are available"
        )
        raise ContractError(case.op, "cores", tiling.cores, reason)
    sizes = {"key_tile": KEY_TILES[chip.family], "cores_per_token": cores_per_token}
    cores = _split_over_cores(case, tiling, chip, **sizes)
    tokens, window_keys, compressed_keys = tiles_of(case, tiling.query_tile)
    most_keys = int(np.maximum(window_keys, compressed_keys).max(initial=0))
    return Plan(
        case=case,
        variant=variant,
        chip=chip,
        is_assumed=True,
        steps=full_steps(cores["keys"], sizes["key_tile"], most_keys),
        block_dim=tiling.cores,
        tiling_key=None,
        workspace_bytes=0,
        fields=asdict(tiling) | sizes | {"template": case.mode.upper()},
        tiling=asdict(tiling),
        vendors_tiling=default,
        cores=cores,
        work_column="load",
        notes=(READ[chip.family], ASSUMED, LEFT_OUT, *([SHAREDKV] if (tokens > 1).any() else [])),
    )


def tiles_of(case: CompressedAttention, query_tile: int) -> tuple[Counts, Counts, Counts]:
    """Return, for each tile: its query tokens, the keys in all their windows, and their compressed keys."""
    tokens, visible, _ = query_tiles(case, query_tile)
    longest = case.longest_kv_len
    window_keys = np.minimum(visible, min(case.window or longest, longest) + tokens - 1)
    most = {"csa": min(case.topk, longest), "hca": longest, "swa": 0}[case.mode]
    return tokens, window_keys, np.minimum(visible // case.ratio, most)


def _split_over_cores(
    case: CompressedAttention,
    tiling: CompressedTiling,
    chip: Chip,
    key_tile: int,
    cores_per_token: int,
) -> pd.DataFrame:
    """Return each core's work. A unit is a tile with all its keys, and `load` is what is balanced."""
    tokens, window_keys, compressed_keys = tiles_of(case, tiling.query_tile)
    rows, keys = tokens * ceil_div(case.heads, cores_per_token), window_keys + compressed_keys
    steps = ceil_div(window_keys, key_tile) + ceil_div(compressed_keys, key_tile)
    of_tiles = {
        "units": np.ones_like(keys),
        "steps": steps,
        "keys": keys,
        "gathered_keys": compressed_keys * (case.mode == "csa"),
        "scores": rows * keys,
        "cube_scores": round_up(rows, 16) * keys,
        "step_rows": rows * steps,
    }
    of_tiles["load"] = of_tiles["cube_scores"] + np.maximum(1, steps) * key_tile * FIXED_ROWS
    bounds = _balanced_bounds(of_tiles["load"], tiling.cores // cores_per_token)
    of_cores = {name: np.diff(np.append(0, work.cumsum())[bounds]) for name, work in of_tiles.items()}
    columns = {name: work.repeat(cores_per_token) for name, work in of_cores.items()}
    return core_table(chip.cube_cores, **columns)


def _balanced_bounds(work: Counts, cores: int) -> Counts:
    """Return each core's first unit, and then the total. A core takes an equal share of the work left."""
    ends = work.cumsum(dtype=float)
    middles = ends - work / 2
    bounds = [0]
    for cores_left in range(cores, 0, -1):
        if (first := bounds[-1]) == len(work):
            break
        done = ends[first] - work[first]
        share_end = done + (ends[-1] - done) / cores_left
        bounds.append(max(first + 1, int(np.searchsorted(middles, share_end, "right"))))
    return np.array(bounds)
