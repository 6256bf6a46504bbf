"""Timings that others have published, and how well the model predicts those that it was not fitted to."""

import csv
import math
import os
from collections.abc import Sequence
from typing import Any

import pandas as pd

from perfkit.ascend.model.calibration import Calibration, fitted
from perfkit.ascend.model.costs import roofline_us
from perfkit.ascend.model.fitting import Timing
from perfkit.ascend.model.plan import plan
from perfkit.ascend.model.predict import prediction_of, timed_row, untimed_row
from perfkit.core.results import ReasonCode, Status, require_columns, results_table
from perfkit.core.text import case_from_text
from perfkit.errors import ContractError, require_among
from perfkit.files import expanded
from perfkit.headers import NOT_UTF8, find_header

OP = "read_published"
COLUMNS = ("case", "soc", "timer", "time_us", "code", "source", "left_out")
# A source that names no timer is taken to have used events, the usual way to time from Python.
_TIMERS = {"kernel": "kernel", "event": "event", "unstated": "event"}


def read_published(path: str | os.PathLike[str]) -> pd.DataFrame:
    """A results table with `origin="published"`. A row that is left out of the fit is `skipped`."""
    try:
        lines = expanded(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ContractError(OP, "path", str(path), NOT_UTF8) from error
    if not (header := find_header(lines, lambda names: all(names.count(name) == 1 for name in COLUMNS))):
        raise ContractError(
            OP, "path", str(path), f"expected a header with each of {', '.join(COLUMNS)} once"
        )
    rows = []
    for number, line in enumerate(lines[header.line :], header.line + 1):
        try:
            cells = next(csv.reader([line], delimiter=header.separator, skipinitialspace=True, strict=True))
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(_row(header.names, cells))
        except (ValueError, csv.Error) as error:
            raise ContractError(OP, "path", str(path), f"line {number}: {error}") from error
    if not rows:
        raise ContractError(OP, "path", str(path), "expected at least one row under the header")
    return results_table(rows)


def fit_published(published: pd.DataFrame) -> Calibration:
    timings = _timings(_usable(published))
    return fitted(timings, f"{len(timings)} published timings")


def left_out(published: pd.DataFrame, by: str = "case") -> pd.DataFrame:
    """Each usable row beside what is predicted for it by a fit without its `case`, or without its `source`.

    The interval comes from that fit too. Reruns of one case leave together, or each would vouch for the rest.
    """
    require_among("left_out", "by", by, ("case", "source"))
    rows = _usable(published)
    timings, folds = (
        _timings(rows),
        list(zip(rows[by], rows["chip"] if by == "case" else rows[by], strict=True)),
    )
    judged: dict[int, dict[str, Any]] = {}
    for fold in dict.fromkeys(folds):
        out = {place: timings[place] for place, own in enumerate(folds) if own == fold}
        families = {timing.plan.chip.family for timing in out.values()}
        kept = [own for own in timings if own.plan.chip.family in families and own not in out.values()]
        calibration = fitted(kept, "the other timings")
        judged |= {place: _judged(timing, calibration) for place, timing in out.items()}
    return rows.join(pd.DataFrame.from_dict(judged, orient="index"))


def accuracy(judged: pd.DataFrame) -> pd.DataFrame:
    """The errors in `left_out`'s table for each operator and product, as shares of the published time.

    `covered` is for the interval that `pk.predict` gives, and `covered_by_fit` for the same without the term
    for another source's machine. `priors_median_error` is the model's with no constant fitted.
    """
    require_columns("accuracy", judged, ("op", "product", "predicted_us", "roofline_us"))
    errors = judged.assign(
        error=(judged["predicted_us"] / judged["time_us"] - 1).abs(),
        roofline_error=(judged["roofline_us"] / judged["time_us"] - 1).abs(),
        inside=judged["time_us"].between(judged["predicted_lo_us"], judged["predicted_hi_us"]),
        inside_fit=judged["time_us"].between(judged["fit_lo_us"], judged["fit_hi_us"]),
        priors_error=(judged["priors_us"] / judged["time_us"] - 1).abs(),
        modified=judged["code"] == "modified",
    )
    return errors.groupby(["op", "product"]).agg(
        rows=("error", "size"),
        modified=("modified", "sum"),
        sources=("source", "nunique"),
        median_error=("error", "median"),
        p90_error=("error", lambda own: own.quantile(0.9)),
        covered=("inside", "mean"),
        covered_by_fit=("inside_fit", "mean"),
        priors_median_error=("priors_error", "median"),
        priors_p90_error=("priors_error", lambda own: own.quantile(0.9)),
        roofline_median_error=("roofline_error", "median"),
        roofline_p90_error=("roofline_error", lambda own: own.quantile(0.9)),
    )


def _row(names: Sequence[str], cells: Sequence[str]) -> dict[str, Any]:
    if len(cells) <= max(map(names.index, COLUMNS)) or any(cells[len(names) :]):
        raise ValueError(f"expected {len(names)} cells, got {len(cells)}")
    own = dict(zip(names, cells, strict=False))
    timer, code, time_us = own["timer"].lower(), own["code"].lower(), float(own["time_us"])
    require_among(OP, "timer", timer, _TIMERS)
    require_among(OP, "code", code, ("stock", "modified"))
    if not 0 < time_us < math.inf:
        raise ValueError(f"expected a time above 0, got {time_us}")
    known = {"device": "npu", "origin": "published", "timer": _TIMERS[timer], "source": own["source"]}
    known |= {"code": code, "cache": "", "run": own["source"]}
    if own["left_out"]:
        row = {"case": own["case"], "variant": "vendor", "status": Status.SKIPPED.value}
        row["reason_code"] = ReasonCode.NOT_TRIED.value
        return row | known | {"reason": own["left_out"], "chip": own["soc"], "samples_us": []}
    made = plan(case_from_text(own["case"], OP), soc=own["soc"])
    return untimed_row(made.case, made.variant, made.chip) | timed_row(made, *[time_us] * 3) | known


def _usable(published: pd.DataFrame) -> pd.DataFrame:
    require_columns("published", published, ("case", "chip", "status", "timer", "time_us", "source"))
    return published[published["status"] == Status.OK].reset_index(drop=True)


def _timings(rows: pd.DataFrame) -> list[Timing]:
    return [
        Timing(plan(case_from_text(row.case, OP), soc=row.chip), row.timer, row.time_us)
        for row in rows.itertuples()
    ]


def _judged(timing: Timing, calibration: Calibration) -> dict[str, Any]:
    found = prediction_of(timing.plan, timing.timer, calibration)
    same_source = prediction_of(timing.plan, timing.timer, calibration, between_sources=0)
    return {
        "product": timing.plan.chip.product,
        "predicted_us": found.time_us,
        "predicted_lo_us": found.lo_us,
        "predicted_hi_us": found.hi_us,
        "calibrated": found.calibrated,
        "fit_lo_us": same_source.lo_us,
        "fit_hi_us": same_source.hi_us,
        "priors_us": prediction_of(
            timing.plan, timing.timer, Calibration("no timings", None, {}, {})
        ).time_us,
        "roofline_us": roofline_us(timing.plan),
    }
