"""Timings that others have published, and how well the model predicts those that it was not fitted to."""

import math
import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from perfkit.ascend.model.calibration import MIN_ROWS, Calibration, fitted_to_published
from perfkit.ascend.model.costs import roofline_us
from perfkit.ascend.model.fitting import Timing
from perfkit.ascend.model.plan import plan
from perfkit.ascend.model.predict import prediction_of, timed_row, untimed_row
from perfkit.core.case_data import case_data_of
from perfkit.core.results import ReasonCode, Status, require_columns, results_table
from perfkit.core.table_files import ENCODINGS_NOTE, find_tables, only_table
from perfkit.core.text import case_from_text
from perfkit.errors import Refused, as_list, require_among
from perfkit.headers import plain_name

OP = "read_published"
COLUMNS = ("case", "soc", "timer", "time_us", "code", "source", "left_out")
# A source that names no timer is assumed to have used events, the usual way to time from Python.
_TIMERS = {"kernel": "kernel", "event": "event", "unstated": "event"}


def read_published(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Return a results table with `origin="published"`. A row that is left out of the fit is `skipped`.

    Args:
        path: A CSV file in UTF-8, GBK or UTF-16, or an .xlsx file, with the columns in `COLUMNS`.
            It may also have `publisher`. Without it, each source is a publisher of its own.
    """
    if not (tables := find_tables(path, OP, lambda names: all(names.count(name) == 1 for name in COLUMNS))):
        reason = f"there is no header that has each of {', '.join(COLUMNS)} once"
        raise Refused(OP, f"{path}: {reason}. {ENCODINGS_NOTE}")
    table = only_table(tables)
    rows = []
    for line, cells in table.rows():
        try:
            rows.append(_row(table.header.names, cells))
        except ValueError as error:
            raise Refused(OP, f"{path}: line {line}: {str(error).removeprefix(f'{OP}: ')}") from error
    if not rows:
        raise Refused(OP, f"{path}: there must be at least one row under the header")
    return results_table(rows)


def fit_published(published: pd.DataFrame) -> Calibration:
    """Return the model's constants, fitted to the rows that are not skipped.

    Args:
        published: A table from `read_published`.
    """
    timings = _timings(_usable(published))
    return fitted_to_published(timings, f"{len(timings)} published timings")


def left_out(published: pd.DataFrame, by: str = "publisher") -> pd.DataFrame:
    """Return each usable row with its predicted time and interval, from a fit that did not use the row.

    Args:
        published: A table from `read_published`.
        by: What each fit leaves out: all timings of one `"publisher"`, of one `"source"`, or of one `"case"`
            on one chip. The last two leave the same machine in the fit, so they look better than they are.
    """
    require_among("left_out", "by", by, ("publisher", "source", "case"))
    rows = _usable(published)
    timings = _timings(rows)
    predictions = {}
    for indices in rows.groupby(["case", "chip"] if by == "case" else by, dropna=False).indices.values():
        others = [timing for index, timing in enumerate(timings) if index not in indices]
        calibration = fitted_to_published(others, "the other timings")
        for index in indices:
            predictions[index] = _prediction_columns(timings[index], calibration)
    return rows.join(pd.DataFrame.from_dict(predictions, orient="index"))


def accuracy(judged: pd.DataFrame, by: str | Sequence[str] = ("op", "product")) -> pd.DataFrame:
    """Return the model's errors, as shares of the published time.

    `covered` is the share of times inside the interval that `pk.predict` gives. `untimed_kernel` counts the
    rows whose kernel the fit had too few timings of.
    `priors_median_error` is the error with no constant fitted.

    Args:
        judged: A table from `left_out`.
        by: The column or columns to group by. An empty list gives one row for all timings.
    """
    columns = as_list(by)
    require_columns("accuracy", judged, (*columns, "predicted_us", "roofline_us"))
    errors = judged.assign(
        error=(judged["predicted_us"] / judged["time_us"] - 1).abs(),
        roofline_error=(judged["roofline_us"] / judged["time_us"] - 1).abs(),
        inside=judged["time_us"].between(judged["predicted_lo_us"], judged["predicted_hi_us"]),
        priors_error=(judged["priors_us"] / judged["time_us"] - 1).abs(),
        modified=judged["code"] == "modified",
        timings="all",
    )
    return errors.groupby(columns or "timings").agg(
        rows=("error", "size"),
        modified=("modified", "sum"),
        publishers=("publisher", "nunique"),
        sources=("source", "nunique"),
        median_error=("error", "median"),
        p90_error=("error", lambda values: values.quantile(0.9)),
        covered=("inside", "mean"),
        untimed_kernel=("untimed_kernel", "sum"),
        priors_median_error=("priors_error", "median"),
        priors_p90_error=("priors_error", lambda values: values.quantile(0.9)),
        roofline_median_error=("roofline_error", "median"),
        roofline_p90_error=("roofline_error", lambda values: values.quantile(0.9)),
    )


def _row(names: Sequence[str], cells: Sequence[str]) -> dict[str, Any]:
    if len(cells) <= max(map(names.index, COLUMNS)) or any(cells[len(names) :]):
        raise ValueError(f"expected {len(names)} cells, got {len(cells)}")
    record = dict(zip(names, cells, strict=False))
    timer = plain_name(record["timer"])
    code = plain_name(record["code"])
    require_among(OP, "timer", timer, _TIMERS)
    require_among(OP, "code", code, ("stock", "modified"))
    time_us = _time_us(record["time_us"])
    common = {"device": "npu", "origin": "published", "timer": _TIMERS[timer], "source": record["source"]}
    common |= {"code": code, "cache": "", "run": record["source"]}
    common["publisher"] = record.get("publisher") or record["source"]
    if record["left_out"]:
        row = {"case": record["case"], "variant": "vendor", "status": Status.SKIPPED.value}
        row["reason_code"] = ReasonCode.NOT_TRIED.value
        return row | common | {"reason": record["left_out"], "chip": record["soc"], "samples_us": []}
    case_plan = plan(case_from_text(record["case"].replace("\N{NO-BREAK SPACE}", " "), OP), soc=record["soc"])
    row = untimed_row(case_plan.case, case_plan.variant, case_plan.chip)
    return row | timed_row(case_plan, time_us, time_us, time_us) | common


def _time_us(cell: str) -> float:
    with suppress(ValueError):
        if 0 < (time_us := float(unicodedata.normalize("NFKC", cell))) < math.inf:
            return time_us
    raise ValueError(f"expected a time_us above 0, like 1234.5, with no comma or unit, got {cell!r}")


def _usable(published: pd.DataFrame) -> pd.DataFrame:
    require_columns(
        "published", published, ("case", "chip", "status", "timer", "time_us", "source", "publisher")
    )
    return published[published["status"] == Status.OK].reset_index(drop=True)


def _timings(rows: pd.DataFrame) -> list[Timing]:
    return [
        Timing(
            plan(case_data_of(row, OP).build(OP), soc=row["chip"]),
            row["timer"],
            row["time_us"],
            str(row["publisher"]),
        )
        for row in rows.to_dict("records")
    ]


def _prediction_columns(timing: Timing, calibration: Calibration) -> dict[str, Any]:
    prediction = prediction_of(timing.plan, timing.timer, calibration)
    evidence = calibration.evidence_for(timing.plan)
    return {
        "product": timing.plan.chip.product,
        "predicted_us": prediction.time_us,
        "predicted_lo_us": prediction.lo_us,
        "predicted_hi_us": prediction.hi_us,
        "draws_us": prediction.draws_us.tolist(),
        "calibrated": prediction.calibrated,
        "untimed_kernel": evidence is None or evidence.rows < MIN_ROWS,
        "priors_us": prediction_of(
            timing.plan, timing.timer, Calibration("no timings", None, {}, {})
        ).time_us,
        "roofline_us": roofline_us(timing.plan),
    }
