"""A results table as a dispatch rule needs it: the values, weight, times and verdicts of each shape."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from perfkit.core.case_data import case_data_of
from perfkit.core.results import Status, conditions_among, require_columns
from perfkit.errors import ContractError, Refused, as_list, is_real
from perfkit.privacy import masked
from perfkit.stats.dispatch_rule import OP, Column, as_value
from perfkit.stats.draws import judge_predicted
from perfkit.stats.host_time import is_faster_only_on_the_device, loses_on_the_host
from perfkit.stats.judging import FALSE_DISCOVERY_RATE, judge_paired, with_host_time
from perfkit.stats.samples import require_samples, samples_in

# A verdict takes about half a millisecond, so only the shapes with the largest gains get one.
_MAX_JUDGED = 64
_TIMES = ["time_us", "time_lo_us", "time_hi_us", "end_to_end_us"]


class Shapes:
    """The shapes of a results table, ordered by their text, so that the order of the rows has no effect.

    Attributes:
        timed: The `ok` rows.
        ratios: For each shape and variant, the time over the shape's best. Infinite if it must not be chosen.
    """

    def __init__(self, results: pd.DataFrame, margin: float) -> None:
        self.timed = timed = _timed_rows(results)
        self._shape_of, self.cases = pd.factorize(timed["case"].map(str), sort=True)
        variant_of, self.labels = pd.factorize(timed["variant"].map(str), sort=True)
        # `_timed_rows` has checked that each shape has one run.
        is_usable = ~is_faster_only_on_the_device(timed.assign(run=0)).to_numpy()
        rows = timed.reindex(columns=[*_TIMES, "origin", "samples_us", "waits_us", "draws_us"]).to_dict(
            "records"
        )
        self._rows = dict(zip(zip(self._shape_of, variant_of, strict=True), rows, strict=True))
        times_us = np.full((len(self.cases), len(self.labels)), np.inf)
        times_us[self._shape_of, variant_of] = np.where(is_usable, timed["time_us"], np.inf)
        self.ratios = times_us / times_us.min(axis=1, keepdims=True)
        # A row that is second on the device may still be far slower than the third, end to end.
        fastest = times_us.argmin(axis=1)
        for (shape, variant), row in self._rows.items():
            if loses_on_the_host(row, best := self._rows[shape, fastest[shape]]):
                in_all = row["end_to_end_us"] / best["end_to_end_us"]
                self.ratios[shape, variant] = max(self.ratios[shape, variant], in_all)
        self._margin = margin
        self._p_values: dict[tuple[int, int, int], float] = {}

    def columns(self, on: Any) -> list[Column]:
        """Return the columns that `on` names, or else the fields and derived columns that vary."""
        if on is not None:
            if not (names := as_list(on)):
                raise ContractError(OP, "on", on, "expected at least one column")
            return list(dict.fromkeys(self._column("on", name) for name in names))
        names = case_data_of(self.timed.iloc[0], OP).column_names()
        fields = [name for name in names if name in self.timed and name != "name"]
        # A test of a whole tuple of sizes says nothing about the shapes that were not measured.
        scalars = [name for name in fields if not any(isinstance(cell, tuple) for cell in self.timed[name])]
        columns = [self._column("on", name) for name in scalars]
        varying = [column for column in columns if len(set(column.values)) > 1]
        if not varying and len(self.cases) > 1:
            reason = "the shapes' fields differ in no number or category; add a column, and name it in on="
            raise ContractError(OP, "on", on, reason)
        return varying

    def weights(self, weights: Any) -> np.ndarray:
        """Return each shape's share of the calls."""
        if weights is None:
            values: list[Any] = [1] * len(self.cases)
        elif isinstance(weights, Mapping):
            # A table that was loaded from a file has masked names.
            by_text = {masked(str(case)): weight for case, weight in weights.items()}
            values = [by_text.get(masked(case)) for case in self.cases]
        elif isinstance(weights, str):
            values = list(self._column("weights", weights).values)
        else:
            raise ContractError(OP, "weights", type(weights), "expected a column's name, or a dict by case")
        for case, value in zip(self.cases, values, strict=True):
            if not (is_real(value) and 0 <= value < math.inf):
                raise ContractError(OP, "weights", value, f"expected a number of at least 0 for {case}")
        if not any(values):
            raise ContractError(OP, "weights", 0, "expected a weight above 0 for at least one shape")
        return np.array(values, float) / math.fsum(values)

    def is_better(self, shapes: np.ndarray, chosen: np.ndarray, rivals: np.ndarray) -> bool:
        """Return whether, on any of the shapes, the chosen variant is `faster` or its rival is unusable."""
        ratios, rival_ratios = self.ratios[shapes, chosen], self.ratios[shapes, rivals]
        ahead = np.flatnonzero(rival_ratios > ratios * self._margin)
        if np.isinf(rival_ratios[ahead]).any():
            return True
        # The search chose these pairs from the whole table, so Benjamini and Hochberg's test counts all rows.
        step = FALSE_DISCOVERY_RATE / max(1, self.ratios.size - len(self.cases))
        p_values = []
        for index in ahead[np.argsort(ratios[ahead] / rival_ratios[ahead])[:_MAX_JUDGED]]:
            if (key := (shapes[index], chosen[index], rivals[index])) not in self._p_values:
                self._p_values[key] = self._p_value(*key)
            p_values.append(self._p_values[key])
            if any(p_value <= rank * step for rank, p_value in enumerate(sorted(p_values), 1)):
                return True
        return False

    def _p_value(self, shape: int, variant: int, rival: int) -> float:
        """Return the p-value of a `faster` verdict, or 1 for any other verdict."""
        row, baseline = self._rows[shape, variant], self._rows[shape, rival]
        if row["origin"] == "predicted":
            return 0 if judge_predicted(baseline, row, self._margin).verdict == "faster" else 1
        judgement = judge_paired(samples_in(baseline), samples_in(row), self._margin)
        return judgement.p_value if with_host_time(judgement, baseline, row).verdict == "faster" else 1

    def _column(self, argument: str, name: Any) -> Column:
        if not (isinstance(name, str) and name in self.timed):
            reason = f"expected one of the columns {', '.join(map(str, self.timed.columns))}"
            raise ContractError(OP, argument, name, reason)
        values: dict[int, Any] = {}
        for shape, value in zip(self._shape_of, map(as_value, self.timed[name]), strict=True):
            if values.setdefault(shape, value) != value:
                reason = (
                    f"expected a column with one value for each shape, but {self.cases[shape]} has several"
                )
                raise ContractError(OP, argument, name, reason)
        return Column.of(name, [value for _, value in sorted(values.items())])


def _timed_rows(results: pd.DataFrame) -> pd.DataFrame:
    """Return the `ok` rows, or raise if one rule cannot be fitted to them."""
    require_columns(OP, results, ("case", "variant", "status", "time_us", "samples_us"))
    results = results.reset_index(drop=True)
    timed = results[results["status"] == Status.OK]
    if timed.empty:
        raise Refused(OP, f"expected `ok` rows, but the table has none among its {len(results)} rows")
    if not all(is_real(time_us) and 0 < time_us < math.inf for time_us in timed["time_us"]):
        raise ContractError(OP, "results", "time_us", "expected a time above 0 in each `ok` row")
    require_samples(OP, "results", timed)
    _require_comparable(timed)
    if len(repeated := results[results.duplicated(["case", "variant"])]):
        point = f"{repeated['variant'].iloc[0]} on {repeated['case'].iloc[0]}"
        raise Refused(OP, f"the table has {point} several times; keep one run of each shape")
    if len(untimed := results["case"][~results["case"].isin(timed["case"])]):
        raise Refused(OP, f"no variant is `ok` on {untimed.iloc[0]}; add one, or filter that shape out")
    return timed.astype({name: float for name in _TIMES if name in timed})


def _require_comparable(timed: pd.DataFrame) -> None:
    """Raise unless the rows have one operator and one kind of time, and each shape has one run."""
    names = ["case", "variant", "op", "origin", "device", "chip", "timer", "cache", "run", "definition"]
    # A field such as `api_version` does not say how a row was measured.
    names += [name for name in conditions_among(timed) if f"{name}=" not in str(timed["case"].iloc[0])]
    table = timed.reindex(columns=list(dict.fromkeys(names)))
    table = table.astype(object).where(table.notna(), "None").astype(str)
    # One case class may have several `op`s, and one sweep may share its shapes among equal devices.
    table["op"] = table["case"].str.extract(r"^(\w+)\(", expand=False).fillna(table["op"])
    table["device"] = table["device"].str.replace(r":\d+$", "", regex=True)
    for name in table.columns[2:]:
        if table[name].nunique() == 1:
            continue
        if name in ("op", "origin", "device", "chip", "timer", "cache"):
            groups = [("the table", table[name])]
        else:
            # Variants may differ in their builds and threads, but each must be the same on all shapes.
            groups = table.groupby("case" if name == "run" else "variant")[name]
        for owner, cells in groups:
            if len(values := cells.unique()) > 1:
                shown = ", ".join(values[:3])
                raise Refused(OP, f"{owner} has more than one {name} ({shown}); filter the table to one")
