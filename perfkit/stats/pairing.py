"""Finding the baseline row of each row in a results table."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from perfkit.core.results import JOB_COLUMNS, LEADING_COLUMNS, TRAILING_COLUMNS, Row, Status, conditions_among
from perfkit.errors import ContractError
from perfkit.plain import json_object
from perfkit.stats.contenders import BY_VARIANT, cell_text, contender_name

_MEASURED_ALIKE = ("device", "cache", "origin")
_NOT_FIELDS = (*LEADING_COLUMNS, *TRAILING_COLUMNS, "name", "definition", "settings_json", *JOB_COLUMNS)
_COMPARISON_COLUMNS = (
    *("baseline", "speedup", "speedup_lo", "speedup_hi", "pairs", "q_value"),
    *("verdict", "verdict_code", "contender", "compared_by", "compared_at", "min_effect", "baseline_row"),
)


class Pairing(NamedTuple):
    """A row's baseline: its name, its row in the same rounds, and whether it was timed in other rounds."""

    baseline: str | None
    partner: Row | None
    is_in_other_run: bool


def pairings(
    rows: Sequence[Row], by: Sequence[str], at: Sequence[str] | None, baseline: str | None
) -> list[Pairing]:
    """Return each row's pairing.

    Args:
        rows: The rows of a results table, each with its name in `contender`.
        by: The columns that the names come from.
        at: The columns in which a row equals its baseline. None finds them from the cases' fields.
        baseline: The baseline's name, or None to choose one.
    """
    # Rows of one group can be compared. They can be paired only if they are also of one run.
    shared = [*(at or ()), *(name for name in _MEASURED_ALIKE if name not in by)]
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        groups[_cells(row, shared)].append(row)
    defaults = _DefaultBaselines(by, [run for group in groups.values() for run in _runs(group)])
    pairing_of = {}
    for group in groups.values():
        timed = _timed(group)
        matcher = _Matcher(by, group if at is None else [])
        for run in _runs(group):
            if by == BY_VARIANT and len(_names(_timed(run))) < len(_timed(run)):
                point = {name: run[0][name] for name in at or ()}
                raise ContractError(
                    "compare", "results", point, "expected each variant label once at this point"
                )
            name = baseline or defaults.choose(run, group)
            in_run = [row for row in run if row["contender"] == name]
            elsewhere = [row for row in timed if row["contender"] == name and not _is_same_run(row, run[0])]
            for row in run:
                if row["contender"] == name or row["status"] != Status.OK:
                    pairing = Pairing(name, row if row["contender"] == name else None, False)
                elif matches := matcher.matches(row, in_run):
                    pairing = Pairing(name, _timed_match(matches, row), False)
                else:
                    pairing = Pairing(name, None, bool(matcher.matches(row, elsewhere)))
                pairing_of[id(row)] = pairing
    return [pairing_of[id(row)] for row in rows]


class _DefaultBaselines:
    """Chooses default baselines. A baseline that failed or was filtered out is not replaced by another."""

    def __init__(self, by: Sequence[str], runs: Sequence[Sequence[Row]]) -> None:
        self._preferred = (
            ["vendor", "reference"] if by == BY_VARIANT else [contender_name(by, [None] * len(by))]
        )
        # For each operator: the lists of names that ran together, and the names that were ever timed.
        self._lists: dict[object, dict[tuple[str, ...], None]] = defaultdict(dict)
        self._timed: dict[object, set[str]] = defaultdict(set)
        for run in runs:
            self._lists[cell_text(run[0].get("op"))][_names(run)] = None
            self._timed[cell_text(run[0].get("op"))].update(_names(_timed(run)))

    def choose(self, run: Sequence[Row], group: Sequence[Row]) -> str | None:
        """Return the baseline of a run's rows. `group` has the rows that differ from them only in the run."""
        op = cell_text(run[0].get("op"))
        in_run = set(_names(run))
        names = max((names for names in self._lists[op] if in_run <= set(names)), key=len)
        if len(names) == 1:
            names = _names(group)
        ordered = [*(name for name in self._preferred if name in names), *names]
        timed = [name for name in dict.fromkeys(ordered) if name in self._timed[op]]
        if len(timed) > 1 or timed == self._preferred[:1]:
            return timed[0]
        # If only one name was timed, it must not be its own baseline, which would give `same`.
        # A later name that failed is no baseline either: that would reverse the comparison.
        return None if ordered[0] in timed else ordered[0]


class _Matcher:
    """Finds the rows that have the same case as a row, apart from `by`. Given no rows, it matches all."""

    def __init__(self, by: Sequence[str], rows: Sequence[Row]) -> None:
        fields = _case_fields(rows)
        self._columns = [name for name in (*fields, "variant") if rows and name not in by]
        self._is_by_fields = set(by) <= {*fields, "variant"} and all(map(_case_class, rows))
        self._values: dict[tuple[str, str], set[str]] = defaultdict(set)
        for row in rows:
            for column in self._columns:
                self._values[row["contender"], column].add(cell_text(row.get(column)))

    def matches(self, row: Row, candidates: Sequence[Row]) -> list[Row]:
        """Return those of the candidates, which all have one name, that can be the row's baseline."""
        if not candidates:
            return []
        if self._columns and self._is_by_fields:
            columns = self._columns
            candidates = [other for other in candidates if _case_class(other) == _case_class(row)]
        else:
            # A field in which the two names never agree is part of what `by` says, as `quant` is of `op`.
            columns = [
                name
                for name in self._columns
                if self._values[row["contender"], name] & self._values[candidates[0]["contender"], name]
            ]
        cells = _cells(row, columns)
        return [other for other in candidates if _cells(other, columns) == cells]


def _timed_match(matches: Sequence[Row], row: Row) -> Row | None:
    """Return the match if it was timed. Of several, it is the one with the row's variant and case name."""
    for column in ("variant", "name"):
        alike = [other for other in matches if _cells(other, [column]) == _cells(row, [column])]
        matches = alike or matches
    matches = _timed(matches)
    if len(matches) > 1:
        reason = (
            f"expected one baseline row for it, got {len(matches)}; filter the table, "
            "or name more columns in by= or at="
        )
        raise ContractError("compare", "results", f"{row['variant']} on {row.get('case')}", reason)
    return matches[0] if matches else None


def _case_fields(rows: Sequence[Row]) -> list[str]:
    """Return the columns that are arguments of the cases. Derived ones, such as `elements`, are left out."""
    columns = rows[0] if rows else {}
    fields = {name for row in rows for name in _class_and_fields(row)[1]}
    if not fields:
        # A table that was made by hand may not say which columns are fields.
        fields = set(columns) - set(conditions_among(columns))
    return [name for name in columns if name in fields and name not in (*_NOT_FIELDS, *_COMPARISON_COLUMNS)]


def _case_class(row: Row) -> str:
    return _class_and_fields(row)[0]


def _class_and_fields(row: Row) -> tuple[str, list[str]]:
    """Return the name of a row's case class, or "" if it is not known, and the names of its fields."""
    return _parse_case(str(row.get("case_json")), str(row["case"]))


@lru_cache(maxsize=4096)
def _parse_case(case_json: str, text: str) -> tuple[str, list[str]]:
    data = json_object(case_json)
    if isinstance(data.get("fields"), dict):
        return str(data.get("type")), list(data["fields"])
    # A version 1 row has only the case's text, with the fields that are not at their defaults.
    name, bracket, _ = text.partition("(")
    return name if bracket else "", re.findall(r"[(,] ?(\w+)=", text)


def _runs(rows: Iterable[Row]) -> list[list[Row]]:
    runs = defaultdict(list)
    for row in rows:
        runs[cell_text(row.get("run"))].append(row)
    return list(runs.values())


def _is_same_run(row: Row, other: Row) -> bool:
    return cell_text(row.get("run")) == cell_text(other.get("run"))


def _timed(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["status"] == Status.OK]


def _names(rows: Iterable[Row]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(row["contender"] for row in rows))


def _cells(row: Row, columns: Iterable[str]) -> tuple[str, ...]:
    return tuple(cell_text(row.get(column)) for column in columns)
