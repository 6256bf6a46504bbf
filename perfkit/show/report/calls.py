"""Find the calls of `pk.sweep` that measure a table's rows again, with the same rows in the same rounds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from perfkit.core.results import Row
from perfkit.errors import as_list, is_real
from perfkit.measure.repeating import recorded_settings
from perfkit.show.report.recorded import case_of
from perfkit.stats.contenders import cell_text
from perfkit.workers.settings import Effort

Key = tuple[str, ...]


@dataclass
class Call:
    """Each of these variants on each of these cases. A case or a variant is given by a row that has it.

    `reported` has the pairs that are in the table. Any other pair is a baseline, or shared their rounds.
    """

    options: dict[str, Any]
    baselines: set[str] = field(default_factory=set)
    cases: dict[Key, Row] = field(default_factory=dict)
    variants: dict[Key, Row] = field(default_factory=dict)
    reported: set[tuple[Key, Key]] = field(default_factory=set)

    def groups(self) -> set[Key]:
        return {_group_of(row, self.options.get("interleave")) for row in self.cases.values()}


def calls_of(rows: Sequence[Row]) -> list[Call]:
    """Return a call for each run. Runs share one if it would still sample them apart."""
    runs: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        options = options_of(row)
        # All the predictions for a chip have one id, and the table of `pk.compare_runs` has none.
        has_run = row.get("origin") == "measured" and row.get("run")
        runs[repr(options), has_run or _group_of(row, options.get("interleave"))].append(row)
    calls: dict[object, list[tuple[Call, set[Key]]]] = defaultdict(list)
    ordered = []
    for run in map(_call_of, runs.values()):
        alike = calls[repr(run.options), frozenset(run.baselines), frozenset(run.variants)]
        for call, groups in alike:
            if groups.isdisjoint(run.groups()):
                call.cases |= run.cases
                call.reported |= run.reported
                groups |= run.groups()
                break
        else:
            alike.append((run, run.groups()))
            ordered.append(run)
    return ordered


def options_of(row: Row) -> dict[str, Any]:
    """Return the arguments of `pk.sweep` that a row records, without those that were not set."""
    if row.get("origin") == "predicted":
        return {}
    options: dict[str, Any] = {
        name: row[name].partition(":")[0]
        for name in ("device", "cache", "timer")
        if isinstance(row.get(name), str) and row[name]
    }
    if is_real(row.get("tolerance")) and math.isfinite(row["tolerance"]):
        options["tolerance"] = float(row["tolerance"])
    settings = recorded_settings(row)
    settings.pop("isolate", None)
    return options | {name: value for name, value in settings.items() if value or name == "seed"}


def arguments(options: dict[str, Any]) -> str:
    """Return options as the end of a call, such as `, device='cpu', seed=0`."""
    return "".join(f", {name}={_code(value)}" for name, value in options.items())


def _code(value: Any) -> str:
    if isinstance(value, Effort):
        changed = {name: given for name, given in asdict(value).items() if given != getattr(Effort, name)}
        return f"pk.Effort({arguments(changed).removeprefix(', ')})"
    return "float('inf')" if value == math.inf else repr(value)


def _call_of(run: Sequence[Row]) -> Call:
    call = Call(options_of(run[0]))
    for row in run:
        baseline_row = row.get("baseline_row")
        if isinstance(baseline_row, dict) and baseline_row:
            call.baselines.add(row["baseline"])
            call.cases.setdefault(_case_key(baseline_row), baseline_row)
            call.variants.setdefault(_variant_key(baseline_row), baseline_row | {"origin": row["origin"]})
        elif row.get("baseline") == row.get("contender", row["variant"]):
            call.baselines.add(row["baseline"])
    # The table's own rows come last, so that they keep their order.
    for row in run:
        call.cases.pop(_case_key(row), None)
        call.variants.pop(_variant_key(row), None)
    for row in run:
        call.cases[_case_key(row)] = call.variants[_variant_key(row)] = row
        call.reported.add((_case_key(row), _variant_key(row)))
    if len(call.groups()) > 1:
        call.options["interleave"] = True
    return call


def _case_key(row: Row) -> Key:
    return cell_text(row["case"]), cell_text(row.get("case_json"))


def _variant_key(row: Row) -> Key:
    return tuple(cell_text(row.get(name)) for name in ("variant", "definition", "function", "kernel_digest"))


def _group_of(row: Row, interleave: Any) -> Key:
    """Return what is equal for the cases that a sweep with this `interleave` samples in the same rounds."""
    if interleave is True:
        return ()
    if not (interleave and (case := case_of(row))):
        return _case_key(row)
    fixed = (repr(value) for name, value in case.fields.items() if name not in as_list(interleave))
    return case.type_name, *fixed
