"""Sentences computed from a results table, so that a notebook's conclusions follow its measurements."""

import html
from typing import TYPE_CHECKING, Any

import pandas as pd

from perfkit.core.results import NOT_AN_NPU, Status, require_columns
from perfkit.display import without_maths
from perfkit.errors import as_list
from perfkit.profiles.profile import Profile
from perfkit.show.series import (
    Columns,
    listed,
    mention,
    origin_of,
    points,
    require_numbers,
    require_prediction,
    rows_of,
    text,
    title,
)
from perfkit.stats.codes import why_withheld
from perfkit.stats.contenders import cell_text

if TYPE_CHECKING:
    from perfkit.ascend.model.predict import Prediction

_NOTHING = "Nothing was timed."
_WORDING = {"faster": "faster", "slower": "slower", "same": "the same", "unclear": "unclear"}
# A fit to total times cannot order pipes that are as near as this.
_CLOSE = 0.85
_STYLE = "border-left: 3px solid #0072B2; padding-left: 1em"


class Finding(str):
    """Text that a notebook shows as prose, one paragraph to a line."""

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in self.splitlines())
        return without_maths(paragraphs, _STYLE)


def together(*findings: str) -> Finding:
    return Finding("\n".join(findings))


def status(results: pd.DataFrame) -> Finding:
    """Where the numbers came from, the largest error, and each row that has no time."""
    require_columns("findings.status", results, ("status", "reason", "max_error"))
    timed = results[results["status"] == Status.OK]
    was_run = ~timed["origin"].isin(["predicted", "published"])
    run, quoted, sentences = timed[was_run], timed[~was_run], []
    if len(run):
        sentences.append(
            f"{len(run)} of {len(results)} rows passed the result check, with a largest scaled error of "
            f"{run['max_error'].max():.1e}. They were {origin_of(run)}."
        )
    if not run["device"].str.startswith("npu").all():
        sentences.append(NOT_AN_NPU)
    if len(quoted):
        sentences.append(
            f"{len(quoted)} of {len(results)} rows have a time {origin_of(quoted)}. None ran here."
        )
    lines = [" ".join(sentences) or _NOTHING]
    for (state, reason), rows in results[results["status"] != Status.OK].groupby(["status", "reason"]):
        lines.append(f"{len(rows)} {state} ({', '.join(rows['variant'].unique())}): {reason}.")
    return together(*lines)


def verdicts(comparison: pd.DataFrame, variant: Any, where: Columns = "case") -> Finding:
    """Say how often `variant` wins and loses, by how much, and why a row has no verdict.

    Args:
        comparison: The table of `pk.compare`.
        variant: A variant or its label. For a table made with `by`, a value of that column.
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
    against = "Against"
    if "origin" in rows and (rows["origin"] == "predicted").any():
        against = f"As {origin_of(rows)}: against"
    sentence = f"{against} {listed(rows['baseline'])}, {subject} is {'; '.join(parts)}."
    return Finding(" ".join([sentence, *why_withheld(chosen)]))


def growth(results: pd.DataFrame, x: str, by: Columns = "variant") -> Finding:
    """By what factor each series' time changes from its smallest `x` to its largest."""
    rows = points("findings.growth", results, "time_us", x, by=by)
    require_numbers("findings.growth", rows, x)
    spans: dict[str, list[str]] = {}
    for label, own in rows.groupby("series", sort=False):
        first, last = own.loc[own[x].idxmin()], own.loc[own[x].idxmax()]
        span = f"From {title(x)} {text(first[x])} to {text(last[x])}, time is multiplied by"
        spans.setdefault(span, []).append(f"{last['time_us'] / first['time_us']:.2f} for {label}")
    # A series of several columns has commas in its label.
    separator = "; " if len(as_list(by)) > 1 else ", "
    return Finding(" ".join(f"{span} {separator.join(parts)}." for span, parts in spans.items()) or _NOTHING)


def extremes(results: pd.DataFrame, x: str, y: str = "time_us", by: Columns = "variant") -> Finding:
    """Each series' lowest and highest `y`, and the `x` at which they fall."""
    lines = []
    for label, own in points("findings.extremes", results, y, x, by=by).groupby("series", sort=False):
        ends = (
            f"{text(own[y][row])} ({mention(x, own[x][row])})" for row in (own[y].idxmin(), own[y].idxmax())
        )
        lines.append(f"{f'For {label}' if label else 'Overall'}, {title(y)} runs from {' to '.join(ends)}.")
    return Finding(" ".join(lines) or _NOTHING)


def steps(results: pd.DataFrame, x: str, by: Columns = "variant") -> Finding:
    """Each series' steepest rise in time from one `x` to the next."""
    rows = points("findings.steps", results, "time_us", x, by=by)
    require_numbers("findings.steps", rows, x)
    lines = []
    for label, own in rows.sort_values(x).groupby("series", sort=False):
        if len(own) > 1:
            rises = own["time_us"] / own["time_us"].shift()
            at = rises.idxmax()
            span = f"{title(x)} {text(own[x].shift()[at])} to {text(own[x][at])}"
            lines.append(
                f"For {label}, the largest step is {rises[at]:.2f}×, from {span} ({origin_of(own)})."
            )
    return Finding(" ".join(lines) or _NOTHING)


def limit(prediction: "Prediction") -> Finding:
    """A prediction's time, the pipe that limits it, and how evenly the cores are used."""
    require_prediction("findings.limit", prediction)
    plan, bound = prediction.plan, prediction.bound
    if not prediction.time_us:
        return Finding("No kernel is launched.")
    if bound == "none":
        return Finding(f"No core has work, so the predicted {text(prediction.time_us)} µs is all fixed cost.")
    _, largest = max((us, name) for (pipe, name), us in prediction.parts.items() if pipe == bound)
    close = [
        pipe for pipe, us in prediction.pipes.items() if _CLOSE < us / (prediction.pipes[bound] or 1) < 1
    ]
    rivals = f" The model cannot tell it from {' or '.join(close)}, which is nearly as long." if close else ""
    return Finding(
        f"On {plan.chip.label}, {plan.kernel} is predicted to take {text(prediction.time_us)} µs "
        f"({text(prediction.lo_us)} to {text(prediction.hi_us)}, {prediction.timer} timer), of which "
        f"{prediction.fixed_us / prediction.time_us:.0%} is fixed cost. The longest pipe is {bound}, at "
        f"{text(prediction.pipes[bound])} µs, and its largest part is {largest}.{rivals} "
        f"{plan.idle_cores} of {len(plan.cores)} cores are idle, and the mean core has {plan.balance:.0%} of "
        f"the busiest one's work. {prediction.caveat}".strip()
    )


def model_error(accuracy: pd.DataFrame, least_rows: int = 10) -> Finding:
    """The model's left-out error for each operator and product that has enough published timings."""
    require_columns("findings.model_error", accuracy, ("rows", "median_error", "roofline_median_error"))
    lines = [
        f"For {op} on {product}, the error is {row['median_error']:.0%} at the median and "
        f"{row['p90_error']:.0%} at the 90th percentile, where a plain roofline's median is "
        f"{row['roofline_median_error']:.0%}. The interval holds {row['covered']:.0%} of "
        f"{row['rows']} timings"
        + (f", and {row['modified']} of them are from modified kernels." if row["modified"] else ".")
        for (op, product), row in accuracy[accuracy["rows"] >= least_rows].to_dict("index").items()
    ]
    return together(*lines or [f"No operator has {least_rows} published timings on one product."])


def diagnosis(profile: Profile, top: int = 5) -> Finding:
    """The costliest findings of `profile.diagnose()`, each with its evidence and what to try."""
    lines = []
    for row in profile.diagnose().head(top).to_dict("records"):
        cost = f" ({text(row['total_us'])} µs)" if pd.notna(row["total_us"]) else ""
        subject = f"{row['op']}: " if pd.notna(row["op"]) else ""
        marked = "" if row["origin"] == "profile" else f"[{row['origin']}] "
        lines.append(f"{marked}{subject}{row['limit']}{cost}. Evidence: {row['evidence']}. {row['advice']}")
    return together(*lines)
