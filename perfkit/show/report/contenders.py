"""The report of a table of `pk.compare(by=...)`, which compares cases and not variants."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from perfkit.core.results import Status
from perfkit.show import findings
from perfkit.show.report import parts, scripts
from perfkit.show.report.figures import MOST_INTERVALS, MOST_VARIANTS, shortened, speedups
from perfkit.show.report.parts import Block, Figure, Part, count
from perfkit.show.report.privacy import Mask
from perfkit.show.report.recorded import case_columns_in, comparison_options
from perfkit.show.series import listed, origin_of
from perfkit.stats.contenders import compared_by

_SHOWN = (
    "at",
    "variant",
    "contender",
    "time_us",
    "baseline",
    "speedup",
    "speedup_lo",
    "speedup_hi",
    "verdict",
)


def contenders_part(rows: pd.DataFrame, mask: Mask, redefined: Sequence[str]) -> Part:
    """Return the part for these rows, which have each case's short name in `at`."""
    by = compared_by(rows)
    timed = rows[rows["status"] == Status.OK]
    is_baseline = timed["contender"] == timed["baseline"]
    groups = list(timed[~is_baseline].groupby(["contender", "baseline"], sort=False, dropna=False))
    finding: list[str] = [findings.verdicts(group, name, "at") for (name, _), group in groups[:MOST_VARIANTS]]
    if len(groups) > MOST_VARIANTS:
        finding.append(f"The table has {count(len(groups) - MOST_VARIANTS, 'more pairing')}.")
    # `at` leaves out what is compared, which may be the very reason why a row has no time.
    located = rows.assign(at=rows["at"] + " with " + rows["contender"])
    finding += parts.status(located)
    shown = timed.assign(verdict=timed["verdict"].mask(is_baseline, "baseline"))[list(_SHOWN)]
    note = parts.about_speedups(timed, comparison_options(rows)["min_effect"])
    return Part(
        f"A comparison by {' and '.join(by)}, {origin_of(rows)}",
        finding,
        _figures(timed[~is_baseline].dropna(subset="speedup")),
        [note, parts.results(rows, shown)] if len(timed) else [],
        parts.accuracy(rows),
        parts.untimed(located),
        parts.environment(rows),
        _code(mask.for_script(rows), by, redefined),
    )


def _figures(judged: pd.DataFrame) -> list[Figure]:
    if judged.empty:
        return []
    rows = shortened(judged.head(MOST_INTERVALS), "at", "variant", "contender", "baseline")
    labels = rows["contender"] + "\n" + rows["at"]
    if rows["variant"].nunique() > 1 and "variant" not in compared_by(rows):
        labels += ": " + rows["variant"]
    over = f"over {rows['baseline'].iloc[0]}" if rows["baseline"].nunique() == 1 else "over its baseline"
    caption = f"Speed-up over {listed(rows['baseline'])}, with its interval."
    if len(judged) > len(rows):
        caption += f" These are the first {len(rows)} rows."
    return [Figure(caption, partial(speedups, rows, labels, origin_of(rows), f"speed-up {over}"))]


def _code(rows: pd.DataFrame, by: list[str], redefined: Sequence[str]) -> list[Block]:
    known = {"case", "op", "variant", *case_columns_in(rows)}
    if set(rows["origin"]) != {"measured"} or not known.issuperset(by):
        return ["No script can rebuild this comparison from the table."]
    return scripts.of_comparison(rows, redefined)
