"""Sentences computed from a results table, so that a notebook's conclusions follow its measurements."""

import html
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from perfkit.core.results import CHECKED, NOT_AN_NPU, Status, require_columns, scaled_errors
from perfkit.display import text, without_maths
from perfkit.errors import as_list
from perfkit.profiles.profile import Profile
from perfkit.show.series import (
    SERIES,
    Columns,
    is_predicted,
    listed,
    mention,
    missing_flops,
    origin_of,
    points,
    require_numbers,
    require_prediction,
    rows_of,
    title,
)
from perfkit.stats.codes import why_withheld
from perfkit.stats.contenders import cell_text
from perfkit.stats.draws import ASSUMED_RANGES
from perfkit.stats.host_time import host_time_note

if TYPE_CHECKING:
    from perfkit.ascend.model.predict import Prediction

_NOTHING = "Nothing was timed."
_WORDING = {"faster": "faster", "slower": "slower", "same": "the same", "unclear": "unclear"}
# A fit to total times cannot order two pipes whose ratio is above this.
_CLOSE = 0.85
_STEP_COLUMNS = ["name", "tensor_parallel", "batch", "kv_len", "q_len", "chip"]
_STYLE = "border-left: 3px solid #0072B2; padding-left: 1em"


class Finding(str):
    """Text that a notebook shows as prose, one paragraph to a line."""

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in self.splitlines())
        return without_maths(paragraphs, _STYLE)


def together(*findings: str) -> Finding:
    """Join several findings into one.

    Args:
        findings: Findings or other text. Each starts a new paragraph.
    """
    return Finding("\n".join(findings))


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
    lines = [" ".join(sentences) or _NOTHING]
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
    for verdict, wording in _WORDING.items():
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
    return Finding(" ".join([sentence, *why_withheld(chosen), *_about_predictions(rows)]))


def _about_predictions(rows: pd.DataFrame) -> list[str]:
    """Return which constants decide the close calls, and where the intervals come from."""
    if not is_predicted(rows).any():
        return []
    sentences = []
    if "deciding_constant" in rows:
        counts = rows.loc[rows["verdict"] == "unclear", "deciding_constant"].value_counts()
        if named := ", ".join(f"{name} ({count})" for name, count in counts.items()):
            sentences.append(f"The unclear ones depend most on {named}.")
    return [*sentences, ASSUMED_RANGES]


def crossover(comparison: pd.DataFrame, variant: Any, x: str, by: Columns = ()) -> Finding:
    """Say from which `x` on `variant` is faster than its baseline, with the range that its intervals allow.

    Args:
        comparison: The table of `pk.compare`, `pk.compare_predictions` or `pk.decode_attention`.
        variant: A variant, its function or its label. For a table made with `by`, a value of that column.
        x: A column of numbers. Speed-ups are interpolated between its values.
        by: The column or columns that name a series.
    """
    chosen = rows_of("findings.crossover", comparison, variant)
    subject = listed(chosen["contender"]) or cell_text(variant)
    judged = chosen[chosen["verdict"].isin(list(_WORDING))].dropna(subset=["speedup_lo", "speedup_hi"])
    rows = points("findings.crossover", judged, "speedup", x, by=by)
    if rows.empty:
        return Finding(" ".join([f"{subject} has no verdict against a baseline.", *why_withheld(chosen)]))
    require_numbers("findings.crossover", rows, x)
    lines = [
        f"{f'For {label}' if label else 'Overall'}, {_crossover(series.sort_values(x), subject, x)}"
        for label, series in rows.groupby(SERIES, sort=False)
    ]
    remarks = [f"This is {origin_of(rows)}.", *why_withheld(chosen), *_about_predictions(rows)]
    return together(*lines, " ".join(remarks))


def _crossover(series: pd.DataFrame, subject: str, x: str) -> str:
    sizes, speedups, baseline = series[x].to_numpy(float), series["speedup"], listed(series["baseline"])
    first, last = text(series[x].iloc[0]), text(series[x].iloc[-1])

    def start(speedups: pd.Series) -> str:
        size = _faster_from(sizes, speedups.to_numpy(float))
        return {-math.inf: f"{first} or less", math.inf: f"beyond {last}"}.get(size) or text(size)

    def span(highest: pd.Series, lowest: pd.Series) -> str:
        return " to ".join(dict.fromkeys([start(highest), start(lowest)]))

    if (speedups > 1).all():
        answer = f"is faster than {baseline} at every {title(x)} from {first} to {last}"
    elif speedups.iloc[-1] > 1:
        answer = f"is faster than {baseline} from {title(x)} {start(speedups)} on"
    elif (speedups > 1).any():
        answer = f"is faster than {baseline} at some values of {title(x)}, but not at the largest"
    else:
        answer = f"is not faster than {baseline} at any {title(x)} from {first} to {last}"
    sentences = [f"{subject} {answer}.", f"Its speed-up at {last} is {speedups.iloc[-1]:.2f}×."]
    # A crossover that is out of range at both ends of an interval has no range to give.
    is_inside = speedups.iloc[-1] > 1 >= speedups.min()
    paired = span(series["speedup_hi"], series["speedup_lo"])
    if is_inside or paired != start(speedups):
        sentences.append(f"The crossover's range is {paired}.")
    # What the model gets wrong about one kernel alone does not cancel in a pair.
    if {"baseline_lo_us", "baseline_hi_us"} <= set(series):
        alone = span(*(series[f"baseline_{end}_us"] / series["time_us"] for end in ("hi", "lo")))
        if alone != paired:
            sentences.append(f"If {baseline} alone is off by its whole interval, the range is {alone}.")
    return " ".join(sentences)


def _faster_from(sizes: np.ndarray, speedups: np.ndarray) -> float:
    """Return the size after which the speed-up stays above 1, to 2 digits. It is infinite if out of range."""
    (not_faster,) = np.nonzero(speedups <= 1)
    if not len(not_faster):
        return -math.inf
    if (last := not_faster[-1]) == len(sizes) - 1:
        return math.inf
    size = float(np.interp(1, speedups[last : last + 2], sizes[last : last + 2]))
    return float(np.clip(_two_digits(size), sizes[last], sizes[last + 1]))


def _two_digits(number: float) -> float:
    return float(f"{number:.2g}")


def decode_step(decode: pd.DataFrame) -> Finding:
    """Say each variant's attention time over all layers, and what it saves in time and cache.

    Args:
        decode: The table of `pk.decode_attention`. Each model, batch and context gives two paragraphs.
    """
    require_columns("findings.decode_step", decode, ("layers", "step_us", "cache_bytes", "memory_share"))
    lines = []
    for (name, ranks, batch, kv_len, *_), table in decode.groupby(_STEP_COLUMNS, sort=False):
        rows = table.to_dict("records")
        step = f"{name} at TP{ranks}, {mention('batch', batch)} and {mention('kv_len', kv_len)}"
        times = ", ".join(map(_step_time, rows))
        speedups = (
            f"Against {row['baseline']}, {row['variant']} has a speed-up of {row['speedup']:.2f}× "
            f"({row['speedup_lo']:.2f} to {row['speedup_hi']:.2f}; {_WORDING[row['verdict']]})."
            for row in rows
            if row["variant"] != row["baseline"]
        )
        lines.append(
            " ".join([f"For {step}, attention over all {rows[0]['layers']} layers takes {times}.", *speedups])
        )
        lines.append(_caches(rows))
    return together(*lines, f"This is {origin_of(decode)}.") if lines else Finding(_NOTHING)


def _step_time(row: dict[Any, Any]) -> str:
    step_ms, lo_ms, hi_ms = (text(row[f"time_{end}us"] * row["layers"] / 1e3) for end in ("", "lo_", "hi_"))
    return f"{step_ms} ms ({lo_ms} to {hi_ms}) for {row['variant']}"


def _caches(rows: list[dict[Any, Any]]) -> str:
    sizes = ", ".join(f"{text(row['cache_bytes'] / 1e9)} GB for {row['variant']}" for row in rows)
    if pd.isna(rows[0]["memory_share"]):
        return f"A rank's cache takes {sizes}."
    limits = ", ".join(
        f"{text(_two_digits(row['kv_len'] / row['memory_share']))} for {row['variant']}" for row in rows
    )
    return f"A rank's cache takes {sizes}. With no weights, it fills the chip's memory at context {limits}."


def growth(results: pd.DataFrame, x: str, by: Columns = "variant") -> Finding:
    """Say by what factor each series' time changes from its smallest `x` to its largest.

    Args:
        results: A results table.
        x: A column of numbers, or a tiling field.
        by: The column or columns that name a series.
    """
    rows = points("findings.growth", results, "time_us", x, by=by)
    require_numbers("findings.growth", rows, x)
    spans: dict[str, list[str]] = {}
    for label, series in rows.groupby(SERIES, sort=False):
        first, last = series.loc[series[x].idxmin()], series.loc[series[x].idxmax()]
        span = f"From {title(x)} {text(first[x])} to {text(last[x])}, time is multiplied by"
        spans.setdefault(span, []).append(f"{last['time_us'] / first['time_us']:.2f} for {label}")
    # A series of several columns has commas in its label.
    separator = "; " if len(as_list(by)) > 1 or any(", " in label for label in rows[SERIES]) else ", "
    return Finding(" ".join(f"{span} {separator.join(parts)}." for span, parts in spans.items()) or _NOTHING)


def extremes(results: pd.DataFrame, x: str, y: str = "time_us", by: Columns = "variant") -> Finding:
    """Say each series' lowest and highest `y`, and at which `x` they are.

    Args:
        results: A results table.
        x: Any column, or a tiling field.
        y: The column of values.
        by: The column or columns that name a series.
    """
    lines = []
    for label, series in points("findings.extremes", results, y, x, by=by).groupby(SERIES, sort=False):
        ends = (
            f"{text(series[y][row])} ({mention(x, series[x][row])})"
            for row in (series[y].idxmin(), series[y].idxmax())
        )
        lines.append(f"{f'For {label}' if label else 'Overall'}, {title(y)} runs from {' to '.join(ends)}.")
    if note := missing_flops(results, x, y):
        lines.append(note)
    return Finding(" ".join(lines) or _NOTHING)


def steps(results: pd.DataFrame, x: str, by: Columns = "variant") -> Finding:
    """Say where each series' time rises most from one `x` to the next.

    Args:
        results: A results table.
        x: A column of numbers, or a tiling field.
        by: The column or columns that name a series.
    """
    rows = points("findings.steps", results, "time_us", x, by=by)
    require_numbers("findings.steps", rows, x)
    lines = []
    for label, series in rows.sort_values(x).groupby(SERIES, sort=False):
        if len(series) > 1:
            rises = series["time_us"] / series["time_us"].shift()
            at = rises.idxmax()
            span = f"{title(x)} {text(series[x].shift()[at])} to {text(series[x][at])}"
            lines.append(
                f"For {label}, the largest step is {rises[at]:.2f}×, from {span} ({origin_of(series)})."
            )
    return Finding(" ".join(lines) or _NOTHING)


def limit(prediction: "Prediction") -> Finding:
    """Say a prediction's time, which pipe limits it, and how evenly the cores are used.

    Args:
        prediction: What `pk.predict` returns.
    """
    require_prediction("findings.limit", prediction)
    plan = prediction.plan
    bound = prediction.bound
    if not prediction.time_us:
        return Finding("No kernel is launched.")
    if bound == "none":
        return Finding(f"No core has work, so the predicted {text(prediction.time_us)} µs is all fixed cost.")
    _, largest = max((us, name) for (pipe, name), us in prediction.parts.items() if pipe == bound)
    close = [
        pipe for pipe, us in prediction.pipes.items() if _CLOSE < us / (prediction.pipes[bound] or 1) < 1
    ]
    close_note = (
        f" The model cannot tell it from {' or '.join(close)}, which is nearly as long." if close else ""
    )
    return Finding(
        f"On {plan.chip.label}, {plan.kernel} is predicted to take {text(prediction.time_us)} µs "
        f"({text(prediction.lo_us)} to {text(prediction.hi_us)}, {prediction.timer} timer), of which "
        f"{prediction.fixed_us / prediction.time_us:.0%} is fixed cost. The longest pipe is {bound}, at "
        f"{text(prediction.pipes[bound])} µs, and its largest part is {largest}.{close_note} "
        f"{plan.idle_cores} of {len(plan.cores)} cores are idle, and the mean core has {plan.balance:.0%} of "
        f"the busiest one's work. {prediction.caveat}".strip()
    )


def model_error(accuracy: pd.DataFrame, least_rows: int = 10) -> Finding:
    """Say the model's error on timings that its fit did not use, for each row of the table.

    Args:
        accuracy: The table of `pk.published.accuracy`.
        least_rows: Leave out a row with fewer published timings than this.
    """
    require_columns("findings.model_error", accuracy, ("rows", "median_error", "roofline_median_error"))
    lines = [
        f"For {_timings_of(group, row)}, the error is {row['median_error']:.0%} at the median and "
        f"{row['p90_error']:.0%} at the 90th percentile, where a plain roofline's median is "
        f"{row['roofline_median_error']:.0%}. The interval holds {row['covered']:.0%} of "
        f"{row['rows']} timings"
        + (f", and {row['modified']} of them are from modified kernels." if row["modified"] else ".")
        for group, row in accuracy[accuracy["rows"] >= least_rows].to_dict("index").items()
    ]
    return together(*lines or [f"No group has {least_rows} published timings."])


def _timings_of(group: Any, row: dict[Any, Any]) -> str:
    if group == "all":
        return f"all timings of {row['publishers']} publishers"
    return " on ".join(map(str, as_list(group)))


def diagnosis(profile: Profile, top: int = 5) -> Finding:
    """Say what limits the costliest kernels, with the evidence and what to try.

    Args:
        profile: A profile, or a finished capture.
        top: How many rows of `profile.diagnose()` to use.
    """
    lines = []
    for row in profile.diagnose().head(top).to_dict("records"):
        cost = f" ({text(row['total_us'])} µs)" if pd.notna(row["total_us"]) else ""
        subject = f"{row['op']}: " if pd.notna(row["op"]) else ""
        marked = "" if row["origin"] == "profile" else f"[{row['origin']}] "
        lines.append(f"{marked}{subject}{row['limit']}{cost}. Evidence: {row['evidence']}. {row['advice']}")
    return together(*lines)
