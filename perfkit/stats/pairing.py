"""Finding the baseline row of each row in a results table."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from perfkit.core.results import LEADING_COLUMNS, TRAILING_COLUMNS, Row, Status, conditions_among
from perfkit.errors import ContractError
from perfkit.stats.contenders import BY_VARIANT, cell_text, contender_name

_MEASURED_ALIKE = ("device", "cache", "origin")
_NOT_FIELDS = (*LEADING_COLUMNS, *TRAILING_COLUMNS, "name", "definition")
_COMPARISON_COLUMNS = (
    *("baseline", "speedup", "speedup_lo", "speedup_hi", "pairs", "q_value"),
    *("verdict", "verdict_code", "contender", "compared_by"),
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
    # Rows of one place can be compared. They can be paired only if they are also of one run.
    places: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        places[_cells(row, [*(at or ()), *(name for name in _MEASURED_ALIKE if name not in by)])].append(row)
    defaults = _DefaultBaselines(by, [run for place in places.values() for run in _runs(place)])
    pairing_of = {}
    for place in places.values():
        timed = _timed(place)
        matcher = _Matcher(by, place if at is None else [])
        for run in _runs(place):
            if by == BY_VARIANT and len(_names(_timed(run))) < len(_timed(run)):
                point = {name: run[0][name] for name in at or ()}
                raise ContractError(
                    "compare", "results", point, "expected each variant label once at this point"
                )
            name = baseline or defaults.choose(run, place)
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
    """Chooses baselines so that one which failed or was filtered out is not replaced by its rival."""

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

    def choose(self, run: Sequence[Row], place: Sequence[Row]) -> str | None:
        """Return the baseline of a run's rows. `place` has the rows that differ from them only in the run."""
        op, in_run = cell_text(run[0].get("op")), set(_names(run))
        names = max((names for names in self._lists[op] if in_run <= set(names)), key=len)
        if len(names) == 1:
            names = _names(place)
        ordered = [*(name for name in self._preferred if name in names), *names]
        timed = [name for name in dict.fromkeys(ordered) if name in self._timed[op]]
        if len(timed) > 1 or timed == self._preferred[:1]:
            return timed[0]
        # The only name with a time would read as `same` against itself.
        return next((name for name in ordered if name not in timed), None)


class _Matcher:
    """Finds the rows whose case is a row's own, apart from `by`. Given no rows, it matches all."""

    def __init__(self, by: Sequence[str], rows: Sequence[Row]) -> None:
        fields = _case_fields(rows)
        self._columns = [name for name in (*fields, "variant") if rows and name not in by]
        self._is_by_fields = set(by) <= {*fields, "variant"} and all("(" in str(row["case"]) for row in rows)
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
            ours, theirs = row["contender"], candidates[0]["contender"]
            columns = [
                name for name in self._columns if self._values[ours, name] & self._values[theirs, name]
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
    others = (*_NOT_FIELDS, *_COMPARISON_COLUMNS, *conditions_among(columns))
    fields = [name for name in columns if name not in others]
    # A case's text has the arguments that are not at their defaults. In a table made by hand it may not.
    written = {name for row in rows for name in re.findall(r"[(,] ?(\w+)=", str(row["case"]))}
    return [name for name in fields if name in written or not written]


def _case_class(row: Row) -> str:
    return str(row["case"]).partition("(")[0]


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
