"""Sparse attention's tiling: hicann/ops-transformer `0d8830c3`, and its kernels' core split."""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from perfkit.ascend.model.base import (
    ALIGNED_SIZES,
    CORE_COUNTS,
    Counts,
    Plan,
    Shares,
    core_table,
    fitted_buffers,
    greedy_bounds,
    overridden,
    round_up,
)
from perfkit.chips import Chip, Family
from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import knob
from perfkit.core.variant import Variant
from perfkit.errors import ContractError
from perfkit.operators.attention.case import KEY_DIM, SparseAttention
from perfkit.operators.batch.plan import layout_key, padded_keys, padded_tokens, query_tiles
from perfkit.operators.batch.quant import LATENT_DIM

ROW_BYTES = 2 * KEY_DIM
ADDRESS_BUFFER_BYTES = 248 * 1024


@dataclass(frozen=True)
class AttentionTiling:
    cores: int = knob(CORE_COUNTS)
    head_tile: int = knob(range(1, 129))
    key_tile: int = knob(ALIGNED_SIZES)
    kv_splits: int = knob(range(1, 257), 1)


def plan_attention(case: SparseAttention, variant: Variant, chip: Chip, arguments: Arguments) -> Plan:
    on_950 = chip.family is Family.ASCEND_950
    head_tile, key_tile = (
        (min(64, case.heads), 128) if on_950 else (case.heads, min(512, padded_keys(arguments)))
    )
    vendors = AttentionTiling(chip.cube_cores, head_tile, key_tile)
    tiling = overridden(vendors, variant, case.op, chip, chip.cube_cores)
    sharers = ceil_div(case.heads, tiling.head_tile)
    if sharers > tiling.cores:
        argument = "head_tile" if "head_tile" in variant.tiling else "cores"
        reason = f"a token's {case.heads} heads need {sharers} cores, and {tiling.cores} are available"
        raise ContractError(case.op, argument, getattr(tiling, argument), reason)
    buffers = fitted_buffers(_needs(tiling, on_950), ("key_tile", "head_tile"), variant, chip, case.op)
    gathers = bool(case.quant) or case.block_size <= 4
    vectorised = on_950 and _vectorises_addresses(case, arguments)
    if on_950:
        # The quantised kernel gathers straight into L1, unless another core needs the same keys.
        workspace = (
            3 * tiling.key_tile * ROW_BYTES * (tiling.cores // sharers) * (sharers > 1 or not case.quant)
        )
        workspace += vectorised * 8 * case.topk * padded_tokens(arguments)
    else:
        workspace = tiling.cores * _core_workspace(case, tiling, arguments)
    if tiling.kv_splits > 1:
        # Each split leaves a float32 output, a maximum and a sum for every head.
        workspace += padded_tokens(arguments) * tiling.kv_splits * case.heads * (LATENT_DIM + 2) * 4
    fields = {"template": "V" if gathers else "C", "cores_per_token": sharers}
    return Plan(
        case=case,
        variant=variant,
        chip=chip,
        block_dim=tiling.cores,
        tiling_key=(
            *(int(tiling.kv_splits > 1), *layout_key(case), int(gathers), int(case.heads > 64)),
            *([int(vectorised)] if case.quant else []),
        ),
        workspace_bytes=int(workspace),
        fields=asdict(tiling) | fields | {"padded_keys": padded_keys(arguments)},
        tiling=asdict(tiling),
        vendors_tiling=vendors,
        cores=_deal(case, tiling, sharers, chip),
        work_column="keys",
        buffers=buffers,
    )


def selected_keys(case: SparseAttention) -> Counts:
    """How many keys each query token attends to, in order."""
    if case.given:
        return np.array([count for counts, _ in case.given_counts for count in counts], np.int64)
    return np.minimum(query_tiles(case, 1)[1], min(case.topk * case.block_size, case.longest_kv_len))


def _needs(tiling: AttentionTiling, on_950: bool) -> dict[str, int]:
    """The least that a step holds at once. Each of a cube core's two vector cores takes half the heads."""
    heads, keys = tiling.head_tile, tiling.key_tile
    probabilities, own_heads = 2 * heads * keys, ceil_div(heads, 2)
    if not on_950:
        # Keys and outputs pass through the workspace, so L1 takes the keys 128 at a time.
        return {"L1": (heads + min(keys, 128)) * ROW_BYTES + probabilities, "UB": 4 * own_heads * keys}
    return {
        "L1": (heads + keys) * ROW_BYTES + probabilities,
        "L0C": 4 * heads * max(keys, LATENT_DIM),
        "UB": 4 * own_heads * (keys + LATENT_DIM),
    }


def _vectorises_addresses(case: SparseAttention, arguments: Arguments) -> bool:
    if not (case.quant and case.causal and case.layout_kv == "PA_BSND"):
        return False
    needed_bytes = round_up(4 * arguments["block_table"].shape[1], 512) + 12 * case.topk
    return case.page_size.bit_count() == 1 and case.topk % 128 == 0 and needed_bytes <= ADDRESS_BUFFER_BYTES


def _core_workspace(case: SparseAttention, tiling: AttentionTiling, arguments: Arguments) -> int:
    """On A2/A3: scores, outputs, and four buffers of gathered keys."""
    rows = round_up(min(case.heads * arguments["query"].shape[-3], 128), 16)
    scores = 12 * rows * round_up(tiling.key_tile, 32)
    gathered = 4 * max(512, tiling.key_tile) * ROW_BYTES
    return int(
        scores + gathered + (16 * KEY_DIM * rows + 5120 if case.quant else 8 * LATENT_DIM * rows + 6144)
    )


def _deal(case: SparseAttention, tiling: AttentionTiling, sharers: int, chip: Chip) -> pd.DataFrame:
    """Each core's work. The split counts tokens, however few keys each selects."""
    keys, teams = selected_keys(case), tiling.cores // sharers
    units = len(keys) * tiling.kv_splits
    bounds = greedy_bounds(units, teams, ceil_div(units, teams))
    shares, in_split = Shares(np.full_like(keys, tiling.kv_splits), bounds), ceil_div(keys, tiling.kv_splits)
    steps = ceil_div(in_split, tiling.key_tile)
    columns = {
        "units": np.diff(bounds),
        "steps": shares.of(steps * tiling.kv_splits, steps),
        "keys": shares.of(keys, in_split),
    }
    columns = {name: own.repeat(sharers) for name, own in columns.items()}
    heads = np.tile(np.diff(greedy_bounds(case.heads, sharers, tiling.head_tile)), teams)
    return core_table(chip.cube_cores, **columns, heads=heads * (columns["units"] > 0))
