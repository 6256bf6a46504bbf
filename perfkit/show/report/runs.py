"""The report of the table of `pk.compare_runs`."""

from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from perfkit.core.results import NOT_AN_NPU, Status, require_columns
from perfkit.show.report import parts, scripts
from perfkit.show.report.causes import causes
from perfkit.show.report.figures import MOST_BARS, shortened, speedups
from perfkit.show.report.parts import Figure, Part, Table, count
from perfkit.show.report.privacy import Mask
from perfkit.show.series import origin_of
from perfkit.stats.runs import differences_in, not_judged

_CHANGE = ("old_time_us", "new_time_us", "speedup", "speedup_lo", "speedup_hi", "verdict")


def runs_part(rows: pd.DataFrame, mask: Mask) -> Part:
    states = ["old_status", "new_status"]
    require_columns("report", rows, ("case", "variant", *states, "speedup", "verdict", "differences"))
    code = scripts.of_two_runs(mask.for_script(rows))
    rows = rows.sort_values(["regression", "speedup"], ascending=[False, True], na_position="first")
    verdict_counts = rows["verdict"][rows["speedup"].notna()].value_counts()
    lost = rows[(rows[states] != Status.OK).any(axis=1)]
    finding = [
        f"{rows['regression'].sum():,} of {count(len(rows), 'row')} regressed. In the new run: "
        + ", ".join(
            [
                *(f"{n:,} {verdict}" for verdict, n in verdict_counts.items()),
                f"{len(lost):,} not timed in both.",
            ]
        )
    ]
    finding[0] = " ".join([finding[0], *not_judged(rows)])
    for verdict, position, noun in (("slower", 0, "loss"), ("faster", -1, "gain")):
        if len(matching := rows[rows["verdict"] == verdict]):
            row = matching.iloc[position]
            finding.append(
                f"The largest {noun} is {row['variant']} on {row['case']}, at a speed-up of "
                f"{row['speedup']:.2f}× ({row['speedup_lo']:.2f} to {row['speedup_hi']:.2f})."
            )
    finding.append("Samples of two runs are not paired, so the intervals allow for drift.")
    differences = differences_in(rows)
    device_changes = [change for change in differences if change.startswith(("device:", "chip:", "origin:"))]
    has_one_device = {"origin", "device"} <= set(rows) and not device_changes
    where = origin_of(rows.fillna({"chip": "", "cache": ""})) if has_one_device else ""
    if device_changes:
        finding[0] += f" The runs were not made in the same place ({'; '.join(device_changes)})."
    elif not where:
        finding[-1] += " The table does not say which device ran them."
    elif not rows["device"].str.startswith("npu").all():
        finding[-1] += f" {NOT_AN_NPU}"
    if names := dict.fromkeys(change.partition(":")[0] for change in differences):
        finding[-1] += f" They differ in {', '.join(names)}."
    timed = rows[rows["speedup"].notna()]
    moved = timed.loc[
        timed["speedup"].map(lambda ratio: max(ratio, 1 / ratio)).nlargest(MOST_BARS // 2).index
    ]
    new_rows = lost.reindex(columns=["case", "variant", "reason", "max_error"]).assign(
        status=lost["new_status"]
    )
    new_causes = [f"In the new run, {cause}" for cause in causes(new_rows)]
    return Part(
        "A new run against an old one" + (f", {where}" if where else ""),
        finding,
        [Figure("The rows that moved most.", partial(_changes, moved, where))] if len(moved) else [],
        [Table("changes", rows, timed.filter(["case", "variant", *_CHANGE]), 40)] if len(timed) else [],
        [f"The new run has {count((rows['new_status'] == Status.WRONG).sum(), 'wrong result')}."],
        [*new_causes, Table("untimed", lost, lost[["case", "variant", *states]])] if len(lost) else ["None."],
        [
            *parts.environment(rows),
            Table("differences", pd.DataFrame({"old -> new": list(differences)}))
            if differences
            else "Both runs had the same device, timer, cache mode, versions and tilings.",
        ],
        code,
    )


def two_runs(settings: str) -> list[str]:
    sweep = f"pk.sweep(cases, variants{settings}, store=store)"
    return [*scripts.BEFORE_A_CHANGE, sweep, *(line.format(options="") for line in scripts.AFTER_A_CHANGE)]


def _changes(rows: pd.DataFrame, where: str) -> Axes:
    rows = shortened(rows.sort_values("speedup"), "variant", "case")
    labels = rows["variant"] + "\n" + rows["case"]
    return speedups(rows, labels, where or "two stored runs", "speed-up of the new run")
