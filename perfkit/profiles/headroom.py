"""How near each kernel is to the chip's roofs, and the most that reaching them would gain."""

import functools
import importlib.util
import math
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from perfkit import chips
from perfkit.chips import Chip, Family
from perfkit.errors import ContractError, require_among
from perfkit.profiles import chip_inference
from perfkit.profiles.columns import TEXT
from perfkit.profiles.steps import step_times, timed_tasks
from perfkit.profiles.summary import PLACE_KEYS, compute_launches
from perfkit.profiles.work import Work, work_by_counters, work_of

if TYPE_CHECKING:
    from perfkit.profiles.cases import GivenLengths, GivenRatio

OP = "Profile.headroom"
COLUMNS = [
    *("calls", "total_us", "known_us", "flops", "bytes", "bound", "roof_share", "gain_us"),
    *("step_share", "steps_total_us", "chip", "chip_evidence", "assumed", "why_unknown", "origin"),
]
# The roofs are not exact, so a kernel may seem to be this much faster than they allow.
ROOF_ERROR = 1.1

_TENSORS = [f"{side}_{detail}" for side in ("input", "output") for detail in ("shapes", "dtypes", "formats")]
_RATIOS = ["aiv_vec_ratio", "aiv_mte2_ratio", "aiv_mte3_ratio"]
_LAUNCH_KEYS = ["op", "type", "core", *_TENSORS, "hf32_eligible"]
_KEYS = {"op": ["op"], "shape": ["op", "input_shapes", "input_dtypes"]}


def headroom(
    tasks: pd.DataFrame,
    soc: str | Chip | None,
    by: str,
    kv_len: "GivenLengths",
    q_len: "GivenLengths",
    ratio: "GivenRatio",
) -> pd.DataFrame:
    require_among(OP, "by", by, list(_KEYS))
    given_chip = None if soc is None else chips.chip(soc, OP)
    kernels = compute_launches(tasks, [*_LAUNCH_KEYS, *_RATIOS, *chip_inference.COLUMNS])
    # A share of the steps must not count what ran outside them.
    is_outside = tasks["start_ns"].notna() & tasks["duration_us"].notna()
    is_outside[timed_tasks(tasks).index] = False
    kernels = kernels[~is_outside[kernels.index]]
    keys = ["capture", "device", *_KEYS[by]]
    if kernels.empty:
        return pd.DataFrame(columns=[*keys, *COLUMNS]).astype(
            dict.fromkeys(COLUMNS[:5] + COLUMNS[6:10], float)
        )
    works: dict[tuple[Any, ...], Work] = {}
    given = {"kv_len": kv_len, "q_len": q_len, "ratio": ratio}
    parts = [_against_roofs(rows, given_chip, works, given) for _, rows in kernels.groupby(PLACE_KEYS)]
    table = _grouped(pd.concat(parts, ignore_index=True), [*keys, "origin"])
    steps = step_times(tasks).groupby(PLACE_KEYS)[["total_us", "compute_us"]].sum()
    table = table.join(steps.add_prefix("steps_"), on=PLACE_KEYS)
    # Kernels on several streams overlap, so their summed gain can exceed the time in which any of them ran.
    table["gain_us"] = table["gain_us"].clip(upper=table["steps_compute_us"])
    table["step_share"] = table["gain_us"] / table["steps_total_us"]
    table = table.sort_values(["gain_us", "total_us"], ascending=False, kind="stable", ignore_index=True)
    return table[[*keys, *COLUMNS]]


def _against_roofs(
    kernels: pd.DataFrame,
    chip: Chip | None,
    works: dict[tuple[Any, ...], Work],
    given: dict[str, Any],
) -> pd.DataFrame:
    """Return a row for each distinct launch of one device. `works` keeps the counts for other devices."""
    keys = [name for name in _LAUNCH_KEYS if name in kernels]
    groups = kernels.groupby([*PLACE_KEYS, *keys], dropna=False, sort=False)
    numbers = groups.ngroup().to_numpy()
    durations = kernels["duration_us"].groupby(numbers)
    table = (
        kernels[[*PLACE_KEYS, *keys]].iloc[np.unique(numbers, return_index=True)[1]].reset_index(drop=True)
    )
    table = table.join(kernels.filter(_RATIOS).groupby(numbers).median().fillna(0))
    table = table.assign(calls=durations.size(), total_us=durations.sum(min_count=1))
    is_npu = table["device"].iloc[0].startswith("npu")
    if is_npu:
        work = pd.DataFrame(_counted(table, keys, works, given))
    else:
        work = pd.DataFrame([Work(note="it did not run on an NPU")] * len(table))
    median_us = durations.median()

    chip_evidence = ""
    if chip is None and is_npu:
        # Bytes that rest on an assumption may be too many, so they are no evidence of a faster memory.
        chip, chip_evidence = _inferred_chip(kernels, work["bytes"].where(work["note"] == ""), median_us)
    why_unknown = work["note"].where(work["bytes"].isna(), "")
    cube_us = memory_us = pd.Series(math.nan, table.index)
    if chip is None:
        why_unknown = why_unknown.replace("", "the counters do not show the chip (give soc)")
    else:
        is_hf32 = table.reindex(columns=["hf32_eligible"])["hf32_eligible"].isin(["YES"])
        speeds = work["cube_dtype"].map(_cube_speeds(chip)).astype(float)
        speeds = speeds.mask(is_hf32 & (work["cube_dtype"] == "float32"), 2 * speeds)
        cube_us = (work["flops"] / (chip.cube_tflops * speeds) / 1e6).mask(work["cube_dtype"] == "", 0)
        memory_us = work["bytes"] / chip.hbm_gb_per_s / 1e3
        is_impossible = np.maximum(cube_us, _uncached_us(work["bytes"], chip)) > ROOF_ERROR * median_us
        for is_unknown, why in (
            (cube_us.isna(), "the cube's peak for its dtype is not known"),
            (is_impossible, "it is faster than the roof allows, so the chip or its assumed work is wrong"),
            (~(median_us > 0), "it has no duration"),
        ):
            why_unknown = why_unknown.mask(is_unknown & (why_unknown == ""), why)
    is_known = why_unknown == ""
    roof_us = pd.Series(np.maximum(cube_us, memory_us)).where(is_known)
    gains_us = (kernels["duration_us"] - roof_us.to_numpy()[numbers]).clip(lower=0)
    known_us = table["total_us"].where(is_known, 0)
    return table.assign(
        known_us=known_us,
        cube_bound_us=known_us.where(cube_us > memory_us, 0),
        flops=work["flops"] * durations.count(),
        bytes=work["bytes"] * durations.count(),
        is_known=is_known,
        gain_us=gains_us.groupby(numbers).sum(min_count=1),
        chip=chip.label if chip else None,
        assumed=work["note"].where(work["bytes"].notna(), ""),
        chip_evidence=chip_evidence,
        why_unknown=why_unknown,
    )


def _counted(
    table: pd.DataFrame,
    keys: list[str],
    works: dict[tuple[Any, ...], Work],
    given: dict[str, Any],
) -> list[Work]:
    """Return each row's work, and add those that are new to `works`."""
    names = [*keys, *table.filter(_RATIOS)]
    counted = []
    for values in table[names].to_numpy(object).tolist():
        key = tuple(values[: len(keys)])
        if key not in works:
            row = dict(zip(names, values, strict=True))
            works[key] = work_of(row, given["kv_len"]) or _built_in_work(row, given) or work_by_counters(row)
        counted.append(works[key])
    return counted


def _cube_speeds(chip: Chip) -> dict[str, float]:
    """Return the cube's peak for each dtype, as a multiple of its 16-bit peak."""
    speeds = {"float16": 1.0, "bfloat16": 1.0, "int8": 2.0}
    if chip.family == Family.A2_A3:
        return speeds | {"float32": 0.25}
    return speeds | dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "hifloat8"), 2.0)


def _uncached_us(moved_bytes: pd.Series, chip: Chip) -> pd.Series:
    """Return the least time of the bytes that cannot have been in the L2 cache."""
    # The cache may hold inputs at the start, and outputs at the end.
    return (moved_bytes - 2 * chip.l2_bytes) / chip.hbm_gb_per_s / 1e3


def _inferred_chip(
    kernels: pd.DataFrame, moved_bytes: pd.Series, median_us: pd.Series
) -> tuple[Chip | None, str]:
    """Return a device's chip, and what was assumed to choose it."""
    possible = chip_inference.possible_chips(kernels)
    if not possible:
        return None, ""
    fast_enough = [
        chip for chip in possible if not (_uncached_us(moved_bytes, chip) > ROOF_ERROR * median_us).any()
    ]
    # The slowest memory gives the smallest gains, so they hold on the other chips too.
    possible = fast_enough or possible
    chip, most_gb_per_s = possible[0], possible[-1].hbm_gb_per_s
    note = f"{chip.name}, inferred from {chip.cube_cores} cube cores at {chip.clock_mhz:.0f} MHz"
    if most_gb_per_s > chip.hbm_gb_per_s:
        note += f" ({chip.hbm_gb_per_s:,.0f} GB/s is assumed, but such chips have up to {most_gb_per_s:,.0f})"
    return chip, note


def _built_in_work(row: dict[str, Any], given: dict[str, Any]) -> Work | None:
    """Return the work of a launch of a built-in operator, or None if it is not one."""
    if not may_be_built_in(row["type"]) or pd.isna(row["input_dtypes"]):
        return None
    if importlib.util.find_spec("torch") is None:
        return Work(note="counting its work needs torch")
    from perfkit.profiles.cases import built_in_launches

    cells = {name: row[name] for name in ("type", *_TENSORS)} | {"name": row["op"], "role": "compute"}
    try:
        with warnings.catch_warnings(record=True) as left_out:
            warnings.simplefilter("always")
            found = list(built_in_launches(pd.DataFrame([cells], dtype=TEXT), **given))
    except ContractError as error:
        if error.argument in given and any(value is not None for value in given.values()):
            raise
        return Work(note=f"its shapes give no case: {error.reason}")
    except ValueError:
        return Work(note="its shapes are not numbers")
    if not found:
        reasons = [str(warning.message).removeprefix("Profile.cases: ") for warning in left_out]
        return Work(note=reasons[0].partition(". ")[0]) if reasons else None
    case, assumed, _ = found[0]
    dtype = (
        row["input_dtypes"].partition(";")[0]
        if row["core"] is pd.NA or "AI_VECTOR" not in row["core"]
        else ""
    )
    note = f"its requests fill its tensors evenly (give {' and '.join(assumed)})" if assumed else ""
    return Work(case.flops, case.stated_bytes, dtype, note)


@functools.cache
def may_be_built_in(kernel_type: str) -> bool:
    """Return whether a type has the words of an operator's name in it. Asking the registry loads torch."""
    return any(all(word in kernel_type.lower() for word in words) for words in _operators_words())


@functools.cache
def _operators_words() -> list[list[str]]:
    """Return the words of each type in a folder's `kernel_types.py`, or else the folder's name."""
    names = []
    for file in (Path(__file__).parents[1] / "operators").glob("*/registration.py"):
        if file.with_name("kernel_types.py").exists():
            names += importlib.import_module(
                f"perfkit.operators.{file.parent.name}.kernel_types"
            ).KERNEL_TYPES
        else:
            names.append(file.parent.name)
    return [[word.lower() for word in re.findall("[A-Z]?[^A-Z]+", name)] for name in names]


def _grouped(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Add up distinct launches. If only some of a group have a roof, its figures are of those."""
    numbers = rows.groupby(keys, dropna=False, sort=False).ngroup()
    is_counted = rows["is_known"] | ~rows["is_known"].groupby(numbers).transform("any")
    rows = rows.assign(flops=rows["flops"].where(is_counted), bytes=rows["bytes"].where(is_counted))
    sums = ["calls", "total_us", "known_us", "cube_bound_us", "flops", "bytes", "gain_us"]
    table = rows[[*keys, "chip", "chip_evidence"]].set_axis(numbers).loc[~numbers.duplicated().to_numpy()]
    table = table.join(rows[sums].groupby(numbers).sum(min_count=1))
    for name in ("assumed", "why_unknown"):
        notes: dict[int, dict[str, None]] = {number: {} for number in table.index}
        for number, note in zip(numbers.tolist(), rows[name].tolist(), strict=True):
            notes[number][note] = None
        table[name] = ["; ".join(filter(None, distinct)) for distinct in notes.values()]
    has_roof = table["gain_us"].notna()
    table["roof_share"] = 1 - table["gain_us"] / table["known_us"]
    is_cube_bound = table["cube_bound_us"] > table["known_us"] / 2
    table["bound"] = is_cube_bound.map({True: "cube", False: "memory"}).where(has_roof)
    return table
