"""Find the runs whose operator or kernels were defined again before a later run of the same table."""

from collections import defaultdict

import pandas as pd

from perfkit.core.results import Row, Status
from perfkit.show.report.recorded import case_of
from perfkit.stats.contenders import cell_text

Versions = tuple[tuple[str, int], ...]
"""Names, each with the number of the earlier version that a run used."""


def earlier_versions(rows: pd.DataFrame) -> list[Versions]:
    """Return, for each row, the code of its run that is not the table's latest.

    Runs for which this is equal used the same code.
    """
    records = rows.to_dict("records")
    by_time = sorted(records, key=lambda row: row["measured_at"])
    facts = [(row["run"], *fact) for row in by_time for fact in _facts(row)]
    values: dict[object, list[object]] = defaultdict(list)
    latest = {}
    for _, _, subject, value in facts:
        latest[subject] = value
        if value not in values[subject]:
            values[subject].append(value)
    earlier: dict[object, dict[str, int]] = defaultdict(dict)
    for run, name, subject, value in facts:
        if value != latest[subject]:
            earlier[run].setdefault(name, values[subject].index(value) + 1)
    return [tuple(sorted(earlier[row["run"]].items())) for row in records]


def _facts(row: Row) -> list[tuple[str, object, object]]:
    """Return the name of some code, a subject, and a value that changes only if that code does."""
    facts: list[tuple[str, object, object]] = []
    op = row["op"]
    if isinstance(row.get("operator_digest"), str):
        facts.append((op, op, row["operator_digest"]))
    elif (case := case_of(row)) and case.module and not case.module.startswith("perfkit."):
        # An older row has no digest, so a change shows only in its fields or its work.
        facts.append((op, (op, "fields"), list(case.fields)))
        if row["status"] == Status.OK:
            facts.append((op, (op, row["case"]), [cell_text(row[name]) for name in ("flops", "bytes")]))
    if isinstance(row.get("kernel_digest"), str):
        path = cell_text(row["function"])
        # Lambdas and closures share their names, and only their labels tell them apart.
        name = row["variant"] if path and "." not in path else str(row.get("definition")).partition("(")[0]
        facts.append((name, (op, path, name), (row["kernel_digest"], cell_text(row.get("build_revision")))))
    return facts
