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
    full_steps,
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
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.attention.vendor import form_beyond_cann
from perfkit.operators.batch.plan import (
    layout_key,
    padded_keys,
    padded_tokens,
    query_tiles,
    short_context_notes,
)
from perfkit.operators.batch.quant import LATENT_DIM

ADDRESS_BUFFER_BYTES = 248 * 1024


@dataclass(frozen=True)
class AttentionTiling:
    cores: int = knob(CORE_COUNTS)
    head_tile: int = knob(range(1, 129))
    key_tile: int = knob(ALIGNED_SIZES)
    kv_splits: int = knob(range(1, 257), 1)


def plan_attention(case: SparseAttention, variant: Variant, chip: Chip, arguments: Arguments) -> Plan:
    on_950 = chip.family is Family.ASCEND_950
    row_bytes = 2 * case.key_dim
    head_tile = min(64, case.heads) if on_950 else case.heads
    key_tile = 128 if on_950 else min(512, padded_keys(arguments))
    default = AttentionTiling(chip.cube_cores, head_tile, key_tile)
    tiling = overridden(default, variant, case.op, chip, chip.cube_cores)
    cores_per_token = ceil_div(case.heads, tiling.head_tile)
    if cores_per_token > tiling.cores:
        argument = "head_tile" if "head_tile" in variant.tiling else "cores"
        reason = (
            f"{case.heads} heads need {cores_per_token} cores for a token, and {tiling.cores} are available"
        )
        raise ContractError(case.op, argument, getattr(tiling, argument), reason)
    buffers = fitted_buffers(
        _buffer_bytes(tiling, row_bytes, on_950), ("key_tile", "head_tile"), variant, chip, case.op
    )
    gathers = bool(case.quant) or case.block_size <= 4
    vectorised = on_950 and _vectorises_addresses(case, arguments)
    if on_950:
        workspace_bytes = 0
        # The quantised kernel gathers straight into L1, unless another core needs the same keys.
        if cores_per_token > 1 or not case.quant:
            workspace_bytes += 3 * tiling.key_tile * row_bytes * (tiling.cores // cores_per_token)
        if vectorised:
            workspace_bytes += 8 * case.topk * padded_tokens(arguments)
    else:
        workspace_bytes = tiling.cores * _core_workspace_bytes(case, tiling, arguments)
    if tiling.kv_splits > 1:
        # Each split leaves a float32 output, a maximum and a sum for every head.
        workspace_bytes += padded_tokens(arguments) * tiling.kv_splits * case.heads * (LATENT_DIM + 2) * 4
    fields = {"template": "V" if gathers else "C", "cores_per_token": cores_per_token}
    keys = selected_keys(case)
    cores = _split_over_cores(case, keys, tiling, cores_per_token, chip)
    most_keys = ceil_div(int(keys.max(initial=0)), tiling.kv_splits)
    notes = () if case.given else short_context_notes(case, case.topk * case.block_size)
    if missing := form_beyond_cann(arguments, chip.family):
        notes += (
            f"CANN's kernel has no {missing.name}. The plan assumes that vllm-ascend's is tiled like it.",
        )
    return Plan(
        case=case,
        variant=variant,
        chip=chip,
        # It is another kernel, so timings with a rope part do not calibrate it.
        build=None if case.rope else "no rope",
        is_assumed=not case.rope,
        block_dim=tiling.cores,
        tiling_key=(
            *(int(tiling.kv_splits > 1), *layout_key(case), int(gathers), int(case.heads > 64)),
            *([int(vectorised)] if case.quant else []),
        ),
        workspace_bytes=int(workspace_bytes),
        fields=asdict(tiling) | fields | {"padded_keys": padded_keys(arguments)},
        tiling=asdict(tiling),
        vendors_tiling=default,
        cores=cores,
        work_column="keys",
        buffers=buffers,
        steps=full_steps(cores["keys"], tiling.key_tile, most_keys),
        notes=notes,
    )


def selected_keys(case: SparseAttention) -> Counts:
    """Return how many keys each query token attends to, in order."""
    if case.given:
        return np.array([count for counts, _ in case.given_counts for count in counts], np.int64)
    return np.minimum(query_tiles(case, 1)[1], min(case.topk * case.block_size, case.longest_kv_len))


def _buffer_bytes(tiling: AttentionTiling, row_bytes: int, on_950: bool) -> dict[str, int]:
    """Return the least bytes that a step needs in each buffer. A vector core takes half of the heads."""
    heads, keys = tiling.head_tile, tiling.key_tile
    probabilities = 2 * heads * keys
    vector_heads = ceil_div(heads, 2)
    if not on_950:
        # Keys and outputs pass through the workspace, so L1 takes the keys 128 at a time.
        return {"L1": (heads + min(keys, 128)) * row_bytes + probabilities, "UB": 4 * vector_heads * keys}
    return {
        "L1": (heads + keys) * row_bytes + probabilities,
        "L0C": 4 * heads * max(keys, LATENT_DIM),
        "UB": 4 * vector_heads * (keys + LATENT_DIM),
    }


def _vectorises_addresses(case: SparseAttention, arguments: Arguments) -> bool:
    if not (case.quant and case.causal and case.layout_kv == "PA_BSND"):
        return False
    needed_bytes = round_up(4 * arguments["block_table"].shape[1], 512) + 12 * case.topk
    return case.page_size.bit_count() == 1 and case.topk % 128 == 0 and needed_bytes <= ADDRESS_BUFFER_BYTES


def _core_workspace_bytes(case: SparseAttention, tiling: AttentionTiling, arguments: Arguments) -> int:
    """Return one A2/A3 core's bytes for scores, outputs, and four buffers of gathered keys."""
    rows = round_up(min(case.heads * arguments["query"].shape[-3], 128), 16)
    scores = 12 * rows * round_up(tiling.key_tile, 32)
    gathered = 4 * max(512, tiling.key_tile) * 2 * case.key_dim
    return int(
        scores + gathered + (16 * case.key_dim * rows + 5120 if case.quant else 8 * LATENT_DIM * rows + 6144)
    )


def _split_over_cores(
    case: SparseAttention, keys: Counts, tiling: AttentionTiling, cores_per_token: int, chip: Chip
) -> pd.DataFrame:
    """Return each core's work. Upstream splits by tokens, and ignores how many keys a token selects."""
    core_groups = tiling.cores // cores_per_token
    units = len(keys) * tiling.kv_splits
    bounds = greedy_bounds(units, core_groups, ceil_div(units, core_groups))
    shares = Shares(np.full_like(keys, tiling.kv_splits), bounds)
    keys_per_split = ceil_div(keys, tiling.kv_splits)
    steps = ceil_div(keys_per_split, tiling.key_tile)
    columns = {
        "units": np.diff(bounds),
        "steps": shares.of(steps * tiling.kv_splits, steps),
        "keys": shares.of(keys, keys_per_split),
    }
    columns = {name: counts.repeat(cores_per_token) for name, counts in columns.items()}
    heads = np.tile(np.diff(greedy_bounds(case.heads, cores_per_token, tiling.head_tile)), core_groups)
    return core_table(chip.cube_cores, **columns, heads=np.where(columns["units"] > 0, heads, 0))
