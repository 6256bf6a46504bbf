"""Sentences computed from a results table, so that a notebook's conclusions follow its measurements."""

import html

import pandas as pd

from perfkit.profiles.profile import Profile
from perfkit.results import Status, provenance, require_columns
from perfkit.show.series import Columns, mention, points, require_numbers, rows_of, text, title

_NOTHING = "Nothing was timed."
_WORDING = {"faster": "faster", "slower": "slower", "same": "the same", "unclear": "unclear"}
_STYLE = "border-left: 3px solid #0072B2; padding-left: 1em"


class Finding(str):
    """Text that a notebook shows as prose, one paragraph to a line."""

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in self.splitlines())
        # The classes keep MathJax from reading a label's dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{_STYLE}">{paragraphs}</div>'


def together(*findings: str) -> Finding:
    return Finding("\n".join(findings))


def status(results: pd.DataFrame) -> Finding:
    """Where the numbers came from, the largest error, and each row that has no time."""
    require_columns("findings.status", results, ("status", "reason", "max_error"))
    timed = results[results["status"] == Status.OK]
    lines = [_NOTHING]
    if len(timed):
        lines = [
            f"{len(timed)} of {len(results)} rows passed the result check, with a largest scaled error of "
            f"{timed['max_error'].max():.1e}. They were {provenance(timed)}."
        ]
    if not timed["device"].str.startswith("npu").all():
        lines[0] += " These times are not evidence of how an NPU ranks the variants."
    for (state, reason), rows in results[results["status"] != Status.OK].groupby(["status", "reason"]):
        lines.append(f"{len(rows)} {state} ({', '.join(rows['variant'].unique())}): {reason}.")
    return together(*lines)


def verdicts(comparison: pd.DataFrame, variant: str, where: Columns = "case") -> Finding:
    """How often `variant` wins and loses in `pk.compare`'s table, and by how much. `where` names a case."""
    rows = points("findings.verdicts", rows_of("findings.verdicts", comparison, variant), "speedup", by=where)
    variant = getattr(variant, "label", variant)
    if rows.empty:
        return Finding(f"{variant} was not timed beside a baseline.")
    parts = []
    for verdict, wording in _WORDING.items():
        own = rows[rows["verdict"] == verdict]
        factors = own["speedup"] ** (-1 if verdict == "slower" else 1)
        if own.empty:
            continue
        ends = dict.fromkeys([factors.idxmin(), factors.idxmax()])
        if verdict in ("faster", "slower"):
            size = "by " + " to ".join(f"{factors[end]:.2f}× ({own['series'][end]})" for end in ends)
        else:
            size = "at a speed-up of " + " to ".join(f"{factors[end]:.2f}×" for end in ends)
        parts.append(f"{wording} in {len(own)} of {len(rows)}, {size}")
    return Finding(f"Against {', '.join(rows['baseline'].unique())}, {variant} is {'; '.join(parts)}.")


def growth(results: pd.DataFrame, x: str, by: Columns = "variant") -> Finding:
    """By what factor each series' time changes from its smallest `x` to its largest."""
    rows = points("findings.growth", results, "time_us", x, by=by)
    require_numbers("findings.growth", rows, x)
    spans: dict[str, list[str]] = {}
    for label, own in rows.groupby("series", sort=False):
        first, last = own.loc[own[x].idxmin()], own.loc[own[x].idxmax()]
        span = f"From {title(x)} {text(first[x])} to {text(last[x])}, time is multiplied by"
        spans.setdefault(span, []).append(f"{last['time_us'] / first['time_us']:.2f} for {label}")
    return Finding(" ".join(f"{span} {', '.join(parts)}." for span, parts in spans.items()) or _NOTHING)


def extremes(results: pd.DataFrame, x: str, y: str = "time_us", by: Columns = "variant") -> Finding:
    """Each series' lowest and highest `y`, and the `x` at which they fall."""
    lines = []
    for label, own in points("findings.extremes", results, y, x, by=by).groupby("series", sort=False):
        ends = (
            f"{text(own[y][row])} ({mention(x, own[x][row])})" for row in (own[y].idxmin(), own[y].idxmax())
        )
        lines.append(f"{f'For {label}' if label else 'Overall'}, {title(y)} runs from {' to '.join(ends)}.")
    return Finding(" ".join(lines) or _NOTHING)


def diagnosis(profile: Profile, top: int = 5) -> Finding:
    """The costliest findings of `profile.diagnose()`, each with its evidence and what to try."""
    lines = []
    for row in profile.diagnose().head(top).to_dict("records"):
        cost = f" ({text(row['total_us'])} µs)" if pd.notna(row["total_us"]) else ""
        subject = f"{row['op']}: " if pd.notna(row["op"]) else ""
        marked = "" if row["origin"] == "profile" else f"[{row['origin']}] "
        lines.append(f"{marked}{subject}{row['limit']}{cost}. Evidence: {row['evidence']}. {row['advice']}")
    return together(*lines)
