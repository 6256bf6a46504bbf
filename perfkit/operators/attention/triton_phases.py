"""Launching attention's phases in a bounded workspace: pack, attend and merge. It knows no operator."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from perfkit.chips import Family
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import knob
from perfkit.kernels.triton.target import Step, Target, target_of
from perfkit.kernels.triton.tiling import CubeOptions, padded, powers_of_two
from perfkit.operators.batch.quant import LATENT_DIM, ROPE_DIM

_KERNELS = f"{__package__}.triton_kernel"
WORKSPACE_BYTES = 2**28
# A query with more keys takes several passes. It is a multiple of every tile.
PASS_KEYS = 2**16
# One head's partial result: its output, largest logit and sum of weights.
PART_BYTES = 4 * (LATENT_DIM + 2)
MAX_SPLITS = 64
# With this many units of work for each core, the cores are evenly loaded without splitting the keys.
ENOUGH_UNITS_PER_CORE = 3
# The assumed cost of loading a unit's queries and writing its result, in keys.
UNIT_COST_KEYS = 128
# Heads and keys. 64 heads overflow the unified buffer, and 256 keys leave no room in L1 for the next tile.
NPU_TILE = 32, 128
MERGE_HEADS = 8
# The keys that a program packs at once, on an NPU and on a GPU.
PACK_TILES = 32, 16
HOPPER_SHARED_BYTES = 227 * 1024

Statistics = Literal["none", "log_sum_exp", "max_and_sum"]


class Queries(NamedTuple):
    """`latent` is `[rows, heads, 512]`. If it is wider, `rope` is a view of its last 64 elements."""

    latent: Tensor
    rope: Tensor | None
    sinks: Tensor | None
    scale: float


class Source(NamedTuple):
    """`attention_pack`'s arguments for a cache, from which each query takes at most `max_keys` keys."""

    max_keys: int
    arguments: dict[str, Any]


class Workspace(NamedTuple):
    """What one row of queries needs: room for packed keys, and for partial results in float32."""

    keys: int
    parts: int
    row_bytes: int

    @classmethod
    def of(cls, heads: int, packed_keys: int, key_tile: int, splits: int, has_rope: bool = True) -> Self:
        keys = ceil_div(min(packed_keys, PASS_KEYS), key_tile) * key_tile
        parts = splits if splits > 1 else 0
        if packed_keys > PASS_KEYS:
            # Two more hold the result of the earlier passes, in turn.
            parts = splits + 2
        key_bytes = 2 * (LATENT_DIM + ROPE_DIM * has_rope) + 4
        count_bytes = 2 * 4 if keys else 0
        return cls(keys, parts, keys * key_bytes + count_bytes + parts * heads * PART_BYTES)

    def fitting_rows(self, rows: int) -> int:
        return min(rows, max(1, WORKSPACE_BYTES // self.row_bytes)) if self.row_bytes else rows


@dataclass(frozen=True)
class PhaseTiling(CubeOptions):
    head_tile: int = knob(powers_of_two(16, 128))
    key_tile: int = knob(powers_of_two(16, 1024))
    kv_splits: int = knob(range(1, MAX_SPLITS + 1))

    def for_sizes(
        self, op: str, target: Target, rows: int, heads: int, keys: int, packs: bool = True
    ) -> Self:
        """Return the tiling for `rows` queries that each attend to at most `keys` keys."""
        max_heads, max_keys = largest_tile(target)
        head_tile = self.head_tile or min(max(16, padded(heads)), max_heads)
        key_tile = self.key_tile or max_keys
        workspace = Workspace.of(heads, keys if packs else 0, key_tile, splits=1)
        group_rows, most_splits = workspace.fitting_rows(rows), MAX_SPLITS
        if group_rows == rows:
            # Splitting must not cost a second group of launches.
            most_splits = min(
                most_splits, (WORKSPACE_BYTES // rows - workspace.row_bytes) // (heads * PART_BYTES)
            )
        units = group_rows * ceil_div(heads, head_tile)
        splits = self.kv_splits or _best_splits(
            units, workspace.keys or keys, key_tile, self.cores or target.cube_cores, most_splits
        )
        cores = min(target.cube_cores, units * splits)
        shared = {"cores": cores, "head_tile": head_tile, "key_tile": key_tile, "kv_splits": splits}
        # On a 950 the default tile does not fit in L1 twice.
        on_npu = shared | {"multibuffer": target.family != Family.ASCEND_950}
        return self.filled(op, target, on_npu, shared | {"warps": 8, "stages": 2})

    def most_bytes(self, rows: int, heads: int, keys: int, packs: bool = True, has_rope: bool = True) -> int:
        """Return the workspace of `attend`. An unset field counts with its largest default on any device."""
        splits = self.kv_splits or min(MAX_SPLITS, ceil_div(max(1, keys), self.key_tile or 16))
        workspace = Workspace.of(heads, keys if packs else 0, self.key_tile or NPU_TILE[1], splits, has_rope)
        return min(rows * workspace.row_bytes, WORKSPACE_BYTES)


def largest_tile(target: Target) -> tuple[int, int]:
    """Return the heads and keys that fit on chip."""
    if target.is_npu:
        return NPU_TILE
    return (64, 32) if target.shared_bytes >= HOPPER_SHARED_BYTES else (16, 16)


def attend(
    queries: Queries, keys: Sequence[Source] | dict[str, Any], tiling: PhaseTiling, statistics: Statistics
) -> list[Tensor]:
    """Return the output by row and head, and then the statistics.

    `keys` are the caches to pack, or `attention_tiles`' arguments for a cache that it can read in place.
    """
    query, splits = queries.latent, tiling.kv_splits
    rows, heads, _ = query.shape
    sources = [] if isinstance(keys, dict) else keys
    packed_keys = sum(source.max_keys for source in sources)
    workspace = Workspace.of(heads, packed_keys, tiling.key_tile, splits, queries.rope is not None)
    if (group_rows := workspace.fitting_rows(rows)) < rows:
        group_rows = _best_group_rows(group_rows, ceil_div(heads, tiling.head_tile) * splits, tiling.cores)

    outputs = _new_results(query, rows, query.dtype, statistics)
    parts = []
    if workspace.parts:
        parts = _new_results(query, workspace.parts * group_rows, torch.float32, "max_and_sum")
    packer = _Packer(queries, group_rows, workspace.keys, tiling) if sources else None
    passes = _passes(sources)
    for first_row in range(0, rows, group_rows):
        group = range(first_row, min(first_row + group_rows, rows))
        results = _from_row(outputs, first_row)
        # With several passes, the splits lie between two spare parts. A merge reads one and writes the other.
        split_parts = _from_row(parts, len(group) if len(passes) > 1 else 0)
        spare_parts = parts, _from_row(parts, (1 + splits) * len(group))
        for number, pieces in enumerate(passes):
            arguments = packer.pack(group, pieces) if packer else _in_place(keys, first_row)
            arguments["earlier_sums"] = spare_parts[(number - 1) % 2][2] if number else None
            _attend_tiles(queries, group, arguments, split_parts or results, tiling)
            if parts:
                read = parts if number % 2 else split_parts
                written = results if pieces is passes[-1] else spare_parts[number % 2]
                _merge(read, splits + (number > 0), written, len(group), tiling)
    return [output for output in outputs if output is not None]


class _Packer:
    """The packed keys of one group of rows."""

    def __init__(self, queries: Queries, rows: int, capacity: int, tiling: PhaseTiling) -> None:
        new = queries.latent.new_empty
        self._target, self._tiling, self._capacity = target_of(queries.latent), tiling, capacity
        self._latent = new((rows, capacity, LATENT_DIM))
        self._rope = None if queries.rope is None else new((rows, capacity, ROPE_DIM))
        self._is_selected = new((rows, capacity), dtype=torch.float32)
        self._counts = [new(rows, dtype=torch.int32) for _ in range(2)]

    def pack(self, group: range, pieces: list[Source]) -> dict[str, Any]:
        """Pack the pieces one after another, and return `attention_tiles`' arguments for them."""
        programs, counts = self._target.vector_programs(self._tiling.cores), None
        tile = PACK_TILES[0 if self._target.is_npu else 1]
        for number, piece in enumerate(pieces):
            earlier_counts, counts = counts, self._counts[number % 2]
            splits = _best_splits(len(group), piece.max_keys, tile, programs)
            arguments = piece.arguments | {
                "packed": self._latent,
                "packed_rope": self._rope,
                "is_selected": self._is_selected,
                "earlier_counts": earlier_counts,
                "counts": counts,
                "capacity": self._capacity,
                "first_row": group.start,
                "rows": len(group),
                "max_keys": piece.max_keys,
                "splits": splits,
                "PACK_TILE": tile,
            }
            _run(self._target, "pack", min(programs, len(group) * splits), self._tiling, arguments)
        return {
            "key": self._latent,
            "key_rope": self._rope,
            "is_selected": self._is_selected,
            "counts": counts,
            "page_stride": self._capacity * LATENT_DIM,
            "rope_page_stride": self._capacity * ROPE_DIM,
        }


def _passes(sources: Sequence[Source]) -> list[list[Source]]:
    """Return the pieces of the sources that each pass packs."""
    pieces = [
        Source(min(PASS_KEYS, max_keys - first_key), arguments | {"first_key": first_key})
        for max_keys, arguments in sources
        for first_key in range(0, max_keys, PASS_KEYS)
    ]
    return [pieces] if sum(piece.max_keys for piece in pieces) <= PASS_KEYS else [[piece] for piece in pieces]


def _in_place(arguments: Any, first_row: int) -> dict[str, Any]:
    return arguments | {name: arguments[name][first_row:] for name in ("counts", "row_requests")}


def _attend_tiles(
    queries: Queries, group: range, keys: dict[str, Any], results: list[Any], tiling: PhaseTiling
) -> None:
    latent, rope = _from_row([queries.latent, queries.rope], group.start)
    arguments = dict(zip(("out", "maxima", "sums"), results, strict=True)) | {
        "query": latent,
        "query_rope": rope,
        "sinks": queries.sinks,
        "scale": queries.scale,
        "rows": len(group),
        "splits": tiling.kv_splits,
        "head_count": latent.shape[1],
        "QUERY_STRIDE": latent.shape[2],
        "QUERY_ROPE_STRIDE": ROPE_DIM if latent.shape[2] == LATENT_DIM else latent.shape[2],
        "HEAD_TILE": tiling.head_tile,
        "KEY_TILE": tiling.key_tile,
    }
    _run(target_of(latent), "tiles", tiling.cores, tiling, keys | arguments)


def _merge(parts: list[Any], splits: int, results: list[Any], rows: int, tiling: PhaseTiling) -> None:
    names = ("part_out", "part_maxima", "part_sums", "out", "maxima", "sums")
    target, heads = target_of(parts[0]), parts[0].shape[1]
    arguments = dict(zip(names, [*parts, *results], strict=True))
    arguments |= {"rows": rows, "splits": splits, "head_count": heads, "HEAD_TILE": MERGE_HEADS}
    programs = min(rows * ceil_div(heads, MERGE_HEADS), target.vector_programs(tiling.cores))
    _run(target, "merge", programs, tiling, arguments)


def _run(target: Target, phase: str, programs: int, tiling: PhaseTiling, arguments: dict[str, Any]) -> None:
    target.run(Step(f"{_KERNELS}.attention_{phase}", programs, tiling.launch_options(target), arguments))


def _new_results(query: Tensor, rows: int, dtype: torch.dtype, statistics: Statistics) -> list[Any]:
    """Return the kernels' `out`, `maxima` and `sums`."""
    dims = rows, query.shape[1]
    maxima = None if statistics == "none" else query.new_empty(dims, dtype=torch.float32)
    sums = query.new_empty(dims, dtype=torch.float32) if statistics == "max_and_sum" else None
    return [query.new_empty((*dims, LATENT_DIM), dtype=dtype), maxima, sums]


def _from_row(tensors: list[Any], row: int) -> list[Any]:
    return [tensor[row:] if row and tensor is not None else tensor for tensor in tensors]


@lru_cache(maxsize=256)
def _best_group_rows(fitting_rows: int, row_units: int, cores: int) -> int:
    """Return the group size that does the most rows for each wave of work. Launching counts as a wave."""
    return max(range(1, fitting_rows + 1), key=lambda rows: rows / (ceil_div(rows * row_units, cores) + 1))


@lru_cache(maxsize=256)
def _best_splits(units: int, keys: int, key_tile: int, cores: int, most: int = MAX_SPLITS) -> int:
    """Return the number of key splits that gives the busiest core the least work."""
    if units >= ENOUGH_UNITS_PER_CORE * cores:
        return 1
    tiles = ceil_div(keys, key_tile)

    def busiest_core_keys(splits: int) -> int:
        return ceil_div(units * splits, cores) * (ceil_div(tiles, splits) * key_tile + UNIT_COST_KEYS)

    return min(range(1, 1 + min(tiles, most)), key=busiest_core_keys, default=1)
