"""Polar's tilings: hicann/ops-math `c4193324` (SIMT), and `4a522bf2` on hicann/opbase `aa3cd74b` (SIMD)."""

import math
import struct
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from perfkit.ascend.model.base import (
    CORE_COUNTS,
    SWITCH,
    Counts,
    Plan,
    core_table,
    even_bounds,
    fitted_buffers,
    greedy_bounds,
    overridden,
    require_at_most,
)
from perfkit.chips import Chip, Family
from perfkit.core.case import MAX_ELEMENTS
from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.core.tiling import knob, require_fields
from perfkit.core.variant import Variant
from perfkit.errors import Unavailable
from perfkit.operators.polar.broadcast import aligned_shapes, merged_shapes
from perfkit.operators.polar.case import COMPOSITE_KERNELS, Polar
from perfkit.operators.polar.contract import MAX_RANK, Shape, broadcast_shape
from perfkit.operators.polar.interleave import FAULT_NOTE

BUILDS = ("simd", "simt")
SIMD_WORKSPACE_BYTES = 16 * 2**20
# A schedule's tiling key is the index of its mode in this list.
MODES = (1, 2, 101, 102, 103, 104, 109, 201, 202)
WIDE_ROW = 1024
ELEMENT_BYTES = 8


@dataclass(frozen=True)
class SimtTiling:
    cores: int = knob(CORE_COUNTS)
    threads: int = knob(range(32, 2049, 32), 1024)
    merge_axes: bool = knob(SWITCH, False)


@dataclass(frozen=True)
class SimdTiling:
    cores: int = knob(CORE_COUNTS)
    tile: int = knob(range(64, 2**31, 64))
    reuse_trig: bool = knob(SWITCH, False)
    prefer_multi_core: bool = knob(SWITCH, False)


def require_plannable(case: Polar) -> None:
    require_at_most(case, "abs", case.elements, MAX_ELEMENTS, "output elements")


def plan_polar(case: Polar, variant: Variant, chip: Chip, _: Arguments) -> Plan:
    if chip.family is Family.A2_A3 and variant.build:
        reason = f"both builds are for Ascend 950; {chip.label} runs {', '.join(COMPOSITE_KERNELS)}"
        raise Unavailable(case.op, "build", variant.build, reason)
    build = "composite" if chip.family is Family.A2_A3 else variant.build or "simt"
    # aclnnPolar returns before tiling if there is no element. We tile one element, to check the overrides.
    tiled = case if case.elements else Polar((1,), (1,))
    parts = {"composite": _composite, "simt": _simt, "simd": _simd}[build](tiled, variant, chip)
    if not case.elements:
        parts = {"block_dim": 0, "tiling_key": None, "workspace_bytes": 0, "fields": {}, "tiling": {}}
        parts |= _cores(chip, np.zeros(1, np.int64), np.zeros(1, np.int64))
        parts["notes"] = ("The output is empty, so no kernel is launched.",)
    if build in BUILDS:
        parts["other_builds"] = tuple(other for other in BUILDS if other != build)
    return Plan(case=case, variant=variant, chip=chip, build=build, work_column="elements", **parts)


def _composite(case: Polar, variant: Variant, chip: Chip) -> dict[str, Any]:
    require_fields([], variant, case.op)
    bounds = even_bounds(case.elements, chip.vector_cores)
    return _cores(chip, bounds, bounds) | {
        "block_dim": min(case.elements, chip.vector_cores),
        "tiling_key": None,
        "workspace_bytes": 0,
        "fields": {"kernels": COMPOSITE_KERNELS},
        "tiling": {},
        "pipes_overlap": False,
        "notes": (
            "This chip runs five general kernels. Their tilings and the tensors between them are not "
            "reproduced: the even split is an assumption.",
        ),
    }


def _simt(case: Polar, variant: Variant, chip: Chip) -> dict[str, Any]:
    default = SimtTiling(chip.vector_cores)
    tiling = overridden(default, variant, case.op, chip, chip.vector_cores)
    abs, angle = (merged_shapes if tiling.merge_axes else aligned_shapes)(case.abs, case.angle)
    shape = broadcast_shape(abs, angle)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    unused = MAX_RANK - len(shape)
    fields: dict[str, Any] = {
        "totalElements": case.elements,
        "elementsPerCore": case.elements // tiling.cores,
        "coreNum": tiling.cores,
        "formerCore": case.elements % tiling.cores,
        "dimNum": len(shape),
        "mergedStride": [*strides, *[1] * unused],
        "absStride": _strides(abs) + [0] * unused,
        "angleStride": _strides(angle) + [0] * unused,
        "yStride": [*strides, *[0] * unused],
    }
    bounds = even_bounds(case.elements, tiling.cores)
    return _cores(chip, bounds, bounds) | {
        "block_dim": min(case.elements, tiling.cores),
        "tiling_key": 0,
        "workspace_bytes": 0,
        "fields": fields,
        "tiling": asdict(tiling),
        "vendors_tiling": default,
        "tiling_bytes": np.hstack(list(fields.values())).astype("<i8").tobytes(),
    }


def _simd(case: Polar, variant: Variant, chip: Chip) -> dict[str, Any]:
    abs, angle = merged_shapes(case.abs, case.angle)
    dims = broadcast_shape(abs, angle)
    is_wide = dims[-1] >= WIDE_ROW and any(1 in shape[:-1] and shape[-1] > 1 for shape in (abs, angle))
    # Two inputs and the output are double-buffered. Broadcasting inside UB takes one more for each input.
    bytes_per_element = (8 if is_wide else 6) * ELEMENT_BYTES
    cores = overridden(SimdTiling(chip.vector_cores), variant, case.op, chip, chip.vector_cores).cores
    tile = max(64, chip.ub_bytes // bytes_per_element // 64 * 64)
    tile_for_all_cores = max(128, case.elements // cores // 64 * 64)
    if len(dims) == 1 and case.elements < cores * max(tile, 128):
        tile = tile_for_all_cores
    default = SimdTiling(chip.vector_cores, tile)
    tiling = overridden(default, variant, case.op, chip, chip.vector_cores)
    buffers = fitted_buffers({"UB": tiling.tile * bytes_per_element}, ("tile",), variant, chip, case.op)
    notes = [FAULT_NOTE, "The number of buffers, and so the tile, is derived; no upstream test asserts it."]
    used = tiling
    if tiling.prefer_multi_core and len(dims) > 1 and tile_for_all_cores < tiling.tile:
        used = replace(tiling, tile=tile_for_all_cores)
        notes.append(f"prefer_multi_core is assumed to shrink the tile as for one axis, to {used.tile}.")
    parts = _one_axis(case, used, chip) if len(dims) == 1 else _several_axes(dims, is_wide, used, chip)
    axes = {"dims": list(dims), "absStride": _strides(abs), "angleStride": _strides(angle)}
    return parts | {
        "block_dim": parts["fields"]["blockNum"],
        "tiling_key": MODES.index(parts["fields"]["mode"]),
        "workspace_bytes": SIMD_WORKSPACE_BYTES,
        "fields": axes | parts["fields"],
        "tiling": asdict(tiling),
        "vendors_tiling": default,
        "buffers": buffers,
        "steps": int(parts["cores"]["units"].max()),
        "notes": tuple(notes),
    }


def _one_axis(case: Polar, tiling: SimdTiling, chip: Chip) -> dict[str, Any]:
    tiles = ceil_div(case.elements, tiling.tile)
    per_core = max(2, ceil_div(tiles, tiling.cores))
    fields = {"dimLen": case.elements, "tileNum": tiling.tile, "blockNum": ceil_div(tiles, per_core)}
    fields["scalarFlag"] = (math.prod(case.abs) == 1) + 2 * (math.prod(case.angle) == 1)
    bounds = greedy_bounds(tiles, tiling.cores, per_core)
    return _cores(chip, bounds, np.minimum(bounds * tiling.tile, case.elements)) | {
        "fields": {"schedule": "one-dimensional", "mode": 202, **fields},
        "tiling_bytes": struct.pack("<qihh", *fields.values()),
    }


def _several_axes(dims: Shape, is_wide: bool, tiling: SimdTiling, chip: Chip) -> dict[str, Any]:
    axis = max((axis for axis in range(len(dims)) if math.prod(dims[axis:]) > tiling.tile), default=0)
    inner = math.prod(dims[axis + 1 :])
    rank = len(dims) - axis
    former = tiling.tile // inner
    outer = ceil_div(dims[axis], former)
    tiles = outer * math.prod(dims[:axis])
    per_core = ceil_div(tiles, tiling.cores)
    blocks = ceil_div(tiles, per_core)
    if is_wide:
        schedule, mode = "broadcast inside UB", 100 + rank if rank <= 4 else 109
    else:
        schedule, mode = ("NDDMA", 1) if rank <= 5 else ("NDDMA with an outer loop", 2)
    fields = {"schedule": schedule, "mode": mode, "ubSplitAxis": axis, "ubFormer": former, "ubOuter": outer}
    fields |= {"ubTail": dims[axis] - (outer - 1) * former, "tiles": tiles, "blockFormer": per_core}
    fields |= {"blockNum": blocks, "blockTail": tiles - (blocks - 1) * per_core}
    bounds = greedy_bounds(tiles, tiling.cores, per_core)
    starts = (bounds // outer * dims[axis] + bounds % outer * former) * inner
    return _cores(chip, bounds, starts) | {"fields": fields}


def _cores(chip: Chip, units: Counts, elements: Counts) -> dict[str, Any]:
    """Return the core table, from the cores' bounds in units and in elements."""
    starts = np.pad(elements, (0, chip.vector_cores + 1 - len(elements)), "edge")
    columns = {"units": np.diff(units), "start": starts[:-1], "elements": np.diff(starts)}
    return {"cores": core_table(chip.vector_cores, **columns)}


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape)]
