"""What limits a profile's kernels."""

from typing import Any

import pandas as pd

from perfkit.display import text
from perfkit.profiles.diagnosis_table import CONVERSIONS_LIMIT, place_of, subject_of
from perfkit.profiles.profile import Profile
from perfkit.show.findings.prose import Finding, together

# The limits that are about time outside the compute kernels.
_OUTSIDE = {
    "launch gaps": "gaps between launches take",
    "communication": "communication in {subject} takes",
    "scheduling": "scheduling in {subject} takes",
    CONVERSIONS_LIMIT: "casts and transposes around {op} take",
}
_CAUSES = {
    **{pipe: f"is limited by the {pipe} pipe" for pipe in ("cube", "vector", "scalar")},
    "memory in": "is limited by copying data in",
    "memory out": "is limited by copying data out",
    "latency": "is limited by latency",
    "core imbalance": "is limited by uneven work on its cores",
    "AI CPU fallback": "falls back to the AI CPU",
    "unknown": "has no pipe counters to show its limit",
}


def diagnosis(profile: Profile, top: int = 5) -> Finding:
    """Say what limits the costliest kernels, with the evidence and what to try.

    Args:
        profile: A profile, or a finished capture.
        top: How many rows of `profile.diagnose()` to use.
    """
    table = profile.diagnose()
    has_several_places = len(table[["capture", "device"]].drop_duplicates()) > 1
    lines = []
    for row in table.head(top).to_dict("records"):
        cost = f" ({text(row['total_us'])} µs)" if pd.notna(row["total_us"]) else ""
        names = [subject_of(row, table), place_of(row) if has_several_places else ""]
        subject = f"{' in '.join(filter(None, names))}: " if any(names) else ""
        marked = "" if row["origin"] == "profile" else f"[{row['origin']}] "
        lines.append(f"{marked}{subject}{row['limit']}{cost}. Evidence: {row['evidence']}. {row['advice']}")
    return together(*lines)


def profile_answer(profile: Profile, baseline: Profile | None = None) -> Finding:
    """Say in at most five sentences what limits the two costliest kernels, and what else takes time.

    It describes one capture and device: the one with the most compute time.

    Args:
        profile: A profile, or a finished capture.
        baseline: An earlier profile. The last sentence then gives the largest change since.
    """
    table = profile.diagnose()
    is_outside = table["limit"].isin(list(_OUTSIDE))
    timed = table.dropna(subset="total_us")
    if timed.empty:
        first = table.iloc[0]
        return together(f"This profile has no kernel times: {first['evidence']}.", first["advice"])
    places = pd.Series([place_of(row) for row in timed.to_dict("records")], timed.index)
    place = timed["total_us"].mask(is_outside, 0).groupby(places).sum().idxmax()
    rows = timed[places == place]
    kernels, outside = rows[~is_outside[rows.index]], rows[is_outside[rows.index]]
    lines = [_scope(rows, str(place), kernels["total_us"].sum(), places.nunique() > 1)]
    lines += [_kernel_sentence(row, subject_of(row, table)) for row in kernels.head(2).to_dict("records")]
    for row in outside.head(1).to_dict("records"):
        cost = _OUTSIDE[row["limit"]].format(subject=subject_of(row, table), op=row["op"])
        lines.append(f"Besides, {cost} {text(row['total_us'])} µs{_advice(row)}.")
    if baseline is not None:
        lines.append(largest_change(profile.compare(baseline), places.nunique() > 1))
    return together(*lines)


def _scope(rows: pd.DataFrame, place: str, compute_us: float, has_others: bool) -> str:
    rank = ", the busiest of this profile's captures and devices" if has_others else ""
    total = f"{place}{rank}, compute kernels take {text(compute_us)} µs."
    if (rows["origin"] == "synthetic").any():
        return f"This is a synthetic example with made-up numbers: in {total}"
    if not rows["device"].iloc[0].startswith("npu"):
        return f"These times are not from an NPU: in {total}"
    return f"In {total}"


def _kernel_sentence(row: dict[Any, Any], subject: str) -> str:
    share = f" ({row['share']:.0%} of that)" if pd.notna(row["share"]) else ""
    return f"{subject} takes {text(row['total_us'])} µs{share} and {_CAUSES[row['limit']]}{_advice(row)}."


def _advice(row: dict[Any, Any]) -> str:
    """Return the first sentence of a row's advice, as a clause."""
    if row["limit"] == "unknown":
        return ""
    first = row["advice"].partition(". ")[0].removesuffix(".")
    return f"; {first[0].lower()}{first[1:]}"


def largest_change(changes: pd.DataFrame, has_several_places: bool) -> str:
    against = "Against the baseline" + (", over all captures and devices" if has_several_places else "")
    changed = changes[changes["status"].isin(["changed", "new", "gone"])].dropna(subset="change_us")
    if changed.empty:
        return f"{against}, no kernel is known to have changed."
    row = changed.to_dict("records")[0]
    change = {
        "new": f"is new and takes {text(row['total_us'])} µs",
        "gone": f"is gone and took {text(row['baseline_total_us'])} µs",
        "changed": f"went from {text(row['baseline_total_us'])} to {text(row['total_us'])} µs in total",
    }[row["status"]]
    return f"{against}, the largest change is {subject_of(row, changes)}, which {change}."
