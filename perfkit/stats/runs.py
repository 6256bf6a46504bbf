"""Comparing two runs. Their samples are not paired, and the machine may have drifted between them."""

import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from perfkit.errors import ContractError, require_real
from perfkit.results import Row, Status, conditions_among, require_columns
from perfkit.stats.intervals import Estimate, estimate
from perfkit.stats.verdicts import require_samples, verdict_of, without_false_discoveries
from perfkit.store.file import StorePath, load
from perfkit.workers.limits import TOO_SLOW

# A host shares its cores, caches and memory with whatever else runs on the machine.
WALL_DRIFT, DEVICE_DRIFT = 0.2, 0.1
BEYOND_DOUBT = 1.5

_BROKEN = (Status.WRONG, Status.REJECTED, Status.FAILED)
_COLUMNS = (
    *("case", "op", "variant", "old_status", "new_status", "old_time_us", "new_time_us"),
    *("speedup", "speedup_lo", "speedup_hi", "p_value", "verdict", "differences"),
)


def compare_runs(
    old: pd.DataFrame | StorePath,
    new: pd.DataFrame | StorePath,
    min_effect: float = 0.02,
    drift: float | None = None,
) -> pd.DataFrame:
    """Each case and variant's speed-up from `old` to `new`, which are tables or stores.

    The interval is widened by `drift`, the share by which the same code's time may move between runs.
    Unset, it is 20% for wall times and 10% for a device's own.
    `regression` marks a row that is slower, or that was timed and is now broken or too slow to time.
    `differences` names what else changed: the device, timer, cache mode, versions or tiling.
    """
    margin = 1 + require_real("compare_runs", "min_effect", min_effect, 0)
    tables = _table(old, "old"), _table(new, "new")
    if drift is None:
        is_wall = any("wall" in set(own.get("timer", ())) for own in tables)
        drift = WALL_DRIFT if is_wall else DEVICE_DRIFT
    allowance = 1 + require_real("compare_runs", "drift", drift, 0)
    # A condition that a run varies itself, such as cold and warm, tells its rows apart.
    keys = ["case", "variant"]
    keys += [
        name for name in ("chip", "timer", "cache", "origin") if any(_varies(own, name) for own in tables)
    ]
    before, after = (
        {tuple(row.get(key) for key in keys): row for row in own.to_dict("records")} for own in tables
    )
    if not before.keys() & after.keys():
        reason = f"expected a row with the same {', '.join(keys)} as one of the old run's"
        raise ContractError("compare_runs", "new", "no row in common", reason)
    rows = [_row(before.get(point, {}), after.get(point, {}), margin, allowance) for point in before | after]
    where = ("origin", "device", "chip", "timer", "cache", "definition")
    table = without_false_discoveries(pd.DataFrame(rows, columns=[*_COLUMNS, *where]))
    is_too_slow = np.array([TOO_SLOW in str(row.get("reason")) for row in rows])
    is_broken = (table["old_status"] == Status.OK) & (table["new_status"].isin(_BROKEN) | is_too_slow)
    return table.assign(regression=is_broken | (table["verdict"] == "slower"))


def summary(comparison: pd.DataFrame) -> str:
    """The table of `compare_runs` as text for a terminal."""
    lines = []
    for row in comparison.to_dict("records"):
        change = f"{row['old_status']} -> {row['new_status']}"
        if not math.isnan(row["speedup"]):
            change = (
                f"{row['old_time_us']:,.1f} -> {row['new_time_us']:,.1f} us, speed-up {row['speedup']:.2f} "
                f"({row['speedup_lo']:.2f} to {row['speedup_hi']:.2f})"
            )
        verdict = "REGRESSION" if row["regression"] else row["verdict"]
        lines.append(f"{verdict:<10}  {row['variant']} on {row['case']}: {change}")
    differences = dict.fromkeys(part for own in comparison["differences"] for part in own.split("; ") if part)
    lines += [f"The runs differ in {difference}" for difference in differences]
    lines.append(f"{comparison['regression'].sum()} of {len(comparison)} rows regressed.")
    # A label from someone else's file must not steer the terminal, nor forge a line.
    return "\n".join("".join(char if char.isprintable() else "?" for char in line) for line in lines)


def _table(run: pd.DataFrame | StorePath, argument: str) -> pd.DataFrame:
    table = run if isinstance(run, pd.DataFrame) else load(run)
    require_columns("compare_runs", table, ("case", "variant", "status", "samples_us"))
    require_samples("compare_runs", argument, table[table["status"] == Status.OK])
    return table


def _varies(table: pd.DataFrame, name: str) -> bool:
    return name in table and table.groupby(["case", "variant"])[name].nunique().max() > 1


def _row(old: Row, new: Row, margin: float, allowance: float) -> Row:
    row: Row = (
        old | new | {"verdict": "unclear", "differences": _differences(old, new) if old and new else ""}
    )
    for age, own in (("old", old), ("new", new)):
        row |= {f"{age}_status": own.get("status", "absent"), f"{age}_time_us": math.nan}
        if len(own.get("samples_us", ())):
            row[f"{age}_time_us"] = np.median(own["samples_us"])
    judged = dict.fromkeys(("speedup", "speedup_lo", "speedup_hi", "p_value"), math.nan)
    if not math.isnan(row["old_time_us"] + row["new_time_us"]):
        judged |= _judge(np.asarray(old["samples_us"]), np.asarray(new["samples_us"]), margin, allowance)
    return row | judged


def _judge(old_us: np.ndarray, new_us: np.ndarray, margin: float, allowance: float) -> dict[str, Any]:
    old, new = _span(old_us), _span(new_us)
    speedup, lo, hi = old.median / new.median, old.lo / new.hi, old.hi / new.lo
    judged = {"speedup": speedup, "speedup_lo": lo / allowance, "speedup_hi": hi * allowance}
    reach = margin * allowance
    # A kernel that became far slower gets few samples, and no rank test can be sure of so few.
    if (plain := verdict_of(lo, hi, reach * BEYOND_DOUBT)) in ("faster", "slower"):
        return judged | {"verdict": plain}
    slow_us, fast_us = (old_us, new_us) if speedup >= 1 else (new_us, old_us)
    p_value = min(1.0, 2 * stats.mannwhitneyu(slow_us, fast_us * reach, alternative="greater").pvalue)
    return judged | {"p_value": p_value, "verdict": verdict_of(lo, hi, reach)}


def _span(samples_us: np.ndarray) -> Estimate:
    """A machine that changed pace within a run may spend another run at either pace."""
    median, lo, hi = estimate(samples_us)
    lower, upper = np.quantile(samples_us, [0.25, 0.75])
    return Estimate(median, min(lo, lower), max(hi, upper))


def _differences(old: Row, new: Row) -> str:
    names = [*conditions_among(old | new), "tiling"]
    pairs = {name: (_shown(old.get(name)), _shown(new.get(name))) for name in names}
    if {old["status"], new["status"]} != {Status.OK}:
        del pairs["tiling"]
    return "; ".join(
        f"{name}: {before} -> {after}" for name, (before, after) in pairs.items() if before != after
    )


def _shown(value: Any) -> str:
    if value is None or value != value or value == "":
        return "none"
    # A column of integers turns to floats when some rows lack it.
    return f"{value:g}" if isinstance(value, float) else str(value)
