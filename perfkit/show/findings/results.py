"""What ran in a results table, and the verdicts of a comparison."""

from typing import Any

import pandas as pd

from perfkit.core.results import CHECKED, NOT_AN_NPU, Status, require_columns, scaled_errors
from perfkit.errors import as_list
from perfkit.show.findings.prose import NOTHING, WORDING, Finding, together
from perfkit.show.series import (
    SERIES,
    Columns,
    is_predicted,
    listed,
    origin_of,
    points,
    rows_of,
)
from perfkit.stats.codes import why_withheld
from perfkit.stats.contenders import cell_text
from perfkit.stats.draws import ASSUMED_RANGES
from perfkit.stats.host_time import host_time_note


def status(results: pd.DataFrame) -> Finding:
    """Say where the numbers came from, what the largest error is, and why a row has no time.

    Args:
        results: A results table.
    """
    require_columns("findings.status", results, ("status", "reason", "max_error"), needs_times=False)
    timed = results[results["status"] == Status.OK]
    was_run = ~timed["origin"].isin(["predicted", "published"])
    run = timed[was_run]
    quoted = timed[~was_run]
    wrong = results[results["status"] == Status.WRONG]
    sentences = []
    if len(run):
        largest = run["max_error"].max()
        error = f", with a largest scaled error of {largest:.1e}" if pd.notna(largest) and wrong.empty else ""
        sentences.append(
            f"{len(run)} of {len(results)} rows passed the result check{error}. They were {origin_of(run)}."
        )
    if len(run) and pd.notna(largest := scaled_errors(wrong).max()):
        sentences.append(f"The largest scaled error is {largest:.1e}, in a wrong row.")
    if note := host_time_note(run):
        sentences.append(note)
    if (results["origin"] == CHECKED).any():
        sentences.append("A check gives no times.")
    elif not run["device"].str.startswith("npu").all():
        sentences.append(NOT_AN_NPU)
    if len(quoted):
        sentences.append(
            f"{len(quoted)} of {len(results)} rows have a time {origin_of(quoted)}. None ran here."
        )
    lines = [" ".join(sentences) or NOTHING]
    for (state, reason), rows in results[results["status"] != Status.OK].groupby(["status", "reason"]):
        lines.append(f"{len(rows)} {state} ({', '.join(rows['variant'].unique())}): {reason}.")
    return together(*lines)


def verdicts(comparison: pd.DataFrame, variant: Any, where: Columns = "case") -> Finding:
    """Say how often `variant` wins and loses, by how much, and why a row has no verdict.

    Args:
        comparison: The table of `pk.compare`.
        variant: A variant, its function or its label. For a table made with `by`, a value of that column.
        where: The column or columns that name a case.
    """
    chosen = rows_of("findings.verdicts", comparison, variant)
    subject = listed(chosen["contender"]) or cell_text(variant)
    where = as_list(where)
    where += [name for name in ("contender", "variant") if chosen[name].nunique() > 1 and name not in where]
    rows = points("findings.verdicts", chosen, "speedup", by=where)
    if rows.empty:
        return Finding(" ".join([f"{subject} was not timed beside a baseline.", *why_withheld(chosen)]))
    parts = []
    for verdict, wording in WORDING.items():
        matching = rows[rows["verdict"] == verdict]
        if matching.empty:
            continue
        factors = 1 / matching["speedup"] if verdict == "slower" else matching["speedup"]
        ends = dict.fromkeys([factors.idxmin(), factors.idxmax()])
        if verdict in ("faster", "slower"):
            size = "by " + " to ".join(f"{factors[end]:.2f}× ({matching[SERIES][end]})" for end in ends)
        else:
            size = "at a speed-up of " + " to ".join(f"{factors[end]:.2f}×" for end in ends)
        parts.append(f"{wording} in {len(matching)} of {len(rows)}, {size}")
    against = "Against"
    if is_predicted(rows).any():
        against = f"As {origin_of(rows)}: against"
    sentence = f"{against} {listed(rows['baseline'])}, {subject} is {'; '.join(parts)}."
    return Finding(" ".join([sentence, *why_withheld(chosen), *about_predictions(rows)]))


def about_predictions(rows: pd.DataFrame) -> list[str]:
    """Return which constants decide the close calls, and where the intervals come from."""
    if not is_predicted(rows).any():
        return []
    sentences = []
    if "deciding_constant" in rows:
        counts = rows.loc[rows["verdict"] == "unclear", "deciding_constant"].value_counts()
        if named := ", ".join(f"{name} ({count})" for name, count in counts.items()):
            sentences.append(f"The unclear ones depend most on {named}.")
    return [*sentences, ASSUMED_RANGES]
