"""Comparing two runs. Their samples are not paired, and the machine may have drifted between them."""

import math
from typing import Any

import numpy as np
import pandas as pd

from perfkit.core.results import ReasonCode, Row, Status, conditions_among, require_columns, with_reason_code
from perfkit.display import printable
from perfkit.errors import Refused, require_real
from perfkit.plain import plain
from perfkit.privacy import masked
from perfkit.stats.codes import VerdictCode, why_withheld, with_verdict_reason
from perfkit.stats.contenders import cell_text
from perfkit.stats.judging import Judgement, judge_unpaired, judgements_table, with_host_time
from perfkit.stats.samples import require_samples, samples_in
from perfkit.store.file import StorePath, load

# Wall times drift more, because the CPU shares its cores, caches and memory with other programs.
WALL_DRIFT, DEVICE_DRIFT = 0.2, 0.1
ABSENT = "absent"

_BROKEN = (Status.WRONG, Status.REJECTED, Status.FAILED)
_LEADING = ("case", "op", "variant", "old_status", "new_status", "old_time_us", "new_time_us")
_TRAILING = (
    *("differences", "origin", "device", "chip", "timer", "cache"),
    *("definition", "function", "case_json", "env_names", "tolerance", "settings_json", "regression"),
)


def compare_runs(
    old: pd.DataFrame | StorePath,
    new: pd.DataFrame | StorePath,
    min_effect: float = 0.02,
    drift: float | None = None,
) -> pd.DataFrame:
    """Return each case and variant's speed-up from one run to another, with an interval and a verdict.

    `regression` marks a row that is slower, or that was timed and is now broken or too slow to time.
    `differences` names what else changed: the device, timer, cache mode, versions or tiling.
    A row that cannot be judged, such as one that both runs took from the same store, says why in `reason`.

    Args:
        old: A results table or a store. Of several rows of one case and label, the last counts.
        new: The same for the later run.
        min_effect: The smallest relative difference that counts.
        drift: The share by which the same code's time may move between runs, which widens the interval.
            Unset, it is 20% for wall times and 10% for times that the device measures.
    """
    margin = 1 + require_real("compare_runs", "min_effect", min_effect, 0)
    tables = _table(old, "old"), _table(new, "new")
    if drift is None:
        is_wall = any("wall" in set(table.get("timer", ())) for table in tables)
        drift = WALL_DRIFT if is_wall else DEVICE_DRIFT
    allowance = 1 + require_real("compare_runs", "drift", drift, 0)
    # If a condition varies within a run, as with cold and warm caches, rows must match in it too.
    keys = ["case", "variant"]
    for name in ("chip", "timer", "cache", "origin"):
        if any(_varies(table, name) for table in tables):
            keys.append(name)
    old_rows, new_rows = (_last_rows(table, keys) for table in tables)
    if not old_rows.keys() & new_rows.keys():
        reason = f"the two runs have no row in common; rows are matched by {', '.join(keys)}"
        raise Refused("compare_runs", reason)

    pairs = [(old_rows.get(point, {}), new_rows.get(point, {})) for point in old_rows | new_rows]
    described = pd.DataFrame([_describe(*pair) for pair in pairs], columns=[*_LEADING, *_TRAILING])
    judged = judgements_table([_judge(*pair, margin, allowance) for pair in pairs]).drop(columns="pairs")
    judged["reason"] = [
        with_verdict_reason(new_row.get("reason"), code)
        for (_, new_row), code in zip(pairs, judged["verdict_code"], strict=True)
    ]
    judged = judged.assign(min_effect=float(min_effect), drift=float(drift))
    described["regression"] |= judged["verdict"] == "slower"
    return pd.concat([described[list(_LEADING)], judged, described[list(_TRAILING)]], axis="columns")


def summary(comparison: pd.DataFrame) -> str:
    """Return the table of `compare_runs` as text for a terminal."""
    lines = []
    for row in comparison.to_dict("records"):
        change = f"{row['old_status']} -> {row['new_status']}"
        if not math.isnan(row["speedup"]):
            change = (
                f"{row['old_time_us']:,.1f} -> {row['new_time_us']:,.1f} us, speed-up {row['speedup']:.2f} "
                f"({row['speedup_lo']:.2f} to {row['speedup_hi']:.2f})"
            )
        verdict = ABSENT if row["new_status"] == ABSENT else row["verdict"]
        verdict = "REGRESSION" if row["regression"] else verdict
        lines.append(f"{verdict:<10}  {row['variant']} on {row['case']}: {change}")
    lines += [f"The runs differ in {difference}" for difference in differences_in(comparison)]
    regressed = f"{comparison['regression'].sum()} of {len(comparison)} rows regressed."
    lines.append(" ".join([regressed, *not_judged(comparison)]))
    # A label from someone else's file must not control the terminal, nor add a line.
    return "\n".join(map(printable, lines))


def differences_in(comparison: pd.DataFrame) -> list[str]:
    """Return each distinct entry of the column `differences`."""
    return list(
        dict.fromkeys(part for text in comparison["differences"] for part in text.split("; ") if part)
    )


def not_judged(comparison: pd.DataFrame) -> list[str]:
    """Return sentences that count the rows which are absent from a run, or have no verdict for a reason."""
    sentences = []
    for side in ("new", "old"):
        if absent := (comparison[f"{side}_status"] == ABSENT).sum():
            sentences.append(f"Rows absent from the {side} run: {absent:,}.")
    return [*sentences, *why_withheld(comparison)]


def _table(run: pd.DataFrame | StorePath, argument: str) -> pd.DataFrame:
    table = run if isinstance(run, pd.DataFrame) else load(run)
    require_columns("compare_runs", table, ("case", "variant", "status", "samples_us"))
    require_samples("compare_runs", argument, table[table["status"] == Status.OK])
    return table


def _varies(table: pd.DataFrame, name: str) -> bool:
    return name in table and table.groupby(["case", "variant"])[name].nunique().max() > 1


def _last_rows(table: pd.DataFrame, keys: list[str]) -> dict[tuple[str, ...], Row]:
    """Return the last row for each value of the keys. Keys are masked, so that they match a store's."""
    rows = table.to_dict("records")
    if "reason_code" not in table:
        rows = [with_reason_code(row) for row in rows]
    return {tuple(masked(cell_text(row.get(key))) for key in keys): row for row in rows}


def _describe(old: Row, new: Row) -> Row:
    """Return the columns that need no statistics. A row that a run lacks is empty."""
    described = old | new
    for side, row in (("old", old), ("new", new)):
        described[f"{side}_status"] = row.get("status", ABSENT)
        is_timed = row.get("status") == Status.OK and len(row["samples_us"]) > 0
        described[f"{side}_time_us"] = np.median(row["samples_us"]) if is_timed else math.nan
    is_broken = new.get("status") in _BROKEN or new.get("reason_code") == ReasonCode.TOO_SLOW
    described["regression"] = old.get("status") == Status.OK and is_broken
    described["differences"] = _differences(old, new) if old and new else ""
    return described


def _judge(old: Row, new: Row, margin: float, allowance: float) -> Judgement:
    if not old.get("status") == new.get("status") == Status.OK:
        return Judgement()
    judgement = judge_unpaired(samples_in(old), samples_in(new), margin, allowance)
    # Predictions also share a `run`, but they have no samples.
    if _shown(old.get("run")) == _shown(new.get("run")) != "none" and len(new["samples_us"]):
        return judgement.withheld(VerdictCode.SAME_RUN)
    # A change that is slower on the device stays a regression, whatever it saves on the host.
    return judgement if judgement.verdict == "slower" else with_host_time(judgement, old, new)


def _differences(old: Row, new: Row) -> str:
    names = conditions_among(old | new)
    if old["status"] == new["status"] == Status.OK:
        # The work of one case differs if its operator was edited.
        names += ["tiling", "flops", "bytes"]
    has_same_work = all(_shown(old.get(name)) == _shown(new.get(name)) for name in ("flops", "bytes"))
    if has_same_work and all(isinstance(row.get("operator_digest"), str) for row in (old, new)):
        names.append("operator_digest")
    pairs = {name: (_shown(old.get(name)), _shown(new.get(name))) for name in names}
    return "; ".join(
        f"{name}: {before} -> {after}" for name, (before, after) in pairs.items() if before != after
    )


def _shown(value: Any) -> str:
    if value is None or value != value or value == "":
        return "none"
    # A column of integers turns to floats when some rows lack it.
    return f"{value:.15g}" if isinstance(value, float) else str(plain(value, masked))
