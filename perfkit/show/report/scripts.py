"""The last section of a report: a script that measures and compares its rows again, and notes on it."""

from collections.abc import Sequence

import pandas as pd

from perfkit.core.results import Row
from perfkit.measure.repeating import recorded_settings
from perfkit.show.report import reproduce
from perfkit.show.report.calls import Call, arguments, calls_of
from perfkit.show.report.parts import Block, Code, count
from perfkit.show.report.recorded import comparison_options
from perfkit.stats.verdicts import MIN_EFFECT

BEFORE_A_CHANGE = (
    "# Run this before the change, and again after it.",
    "store = 'after.jsonl' if os.path.exists('before.jsonl') else 'before.jsonl'",
)
AFTER_A_CHANGE = (
    "if store == 'after.jsonl':",
    "    pk.report(pk.compare_runs('before.jsonl', store{options}), 'change.html')",
)


def of_comparison(
    rows: pd.DataFrame, redefined: Sequence[str] = (), last_lines: Sequence[str] = ()
) -> list[Block]:
    """Return the script for rows of one origin and one comparison. It leaves them in `results`."""
    origin = rows["origin"].iloc[0]
    records = rows.to_dict("records")
    calls = calls_of(records)
    if origin == "measured":
        notes = _notes(records)
        statements = [f"pk.sweep(cases, variants{arguments(call.options)})" for call in calls]
    elif origin == "predicted" and (soc := reproduce.chip_code(rows["chip"].iloc[0])):
        notes = ["A table does not record a calibration. If you used your own, pass calibration= too."]
        timer = rows["timer"].max() or None
        statements = [f"pk.predictions(cases, variants, {soc}, timer={timer!r})" for _ in calls]
    else:
        return [f"No script can rebuild these {origin} times from the table."]
    options = comparison_options(rows)
    if options["min_effect"] == MIN_EFFECT:
        del options["min_effect"]

    def compared(table: str, baselines: set[str]) -> str:
        # The cases of one run have several baselines only if `pk.compare` chose them.
        chosen = {"baseline": min(baselines)} if len(baselines) == 1 else {}
        return f"pk.compare({table}{arguments(chosen | options)})"

    baselines = {name for call in calls for name in call.baselines}
    if len(baselines) > 1:
        statements = [compared(code, call.baselines) for code, call in zip(statements, calls, strict=True)]
    if len(calls) == 1:
        before, statements, after = [], [f"results = {statements[0]}"], []
    else:
        before, statements = ["tables = []"], [f"tables.append({code})" for code in statements]
        after = ["results = pd.concat(tables, ignore_index=True)"]
    shown = ["case", "variant", "status", "time_us"]
    # With no baseline to time, `pk.compare` would choose another one than the table has.
    if baselines:
        shown += ["speedup", "verdict"]
    if len(baselines) == 1:
        after.append(f"results = {compared('results', baselines)}")
    if filtering := _filtering(calls):
        after += [
            "# The report leaves these out. They are baselines, or shared the rounds of its rows.",
            filtering,
        ]
    after += [f"print(results[{shown!r}].to_string())", *last_lines]
    imports = ["import pandas as pd"] if len(calls) > 1 else []
    return [*notes, _script(calls, before, statements, after, imports, redefined)]


def of_two_runs(rows: pd.DataFrame) -> list[Block]:
    """Return the script for the table of `pk.compare_runs`."""
    if "origin" in rows and (rows["origin"] != "measured").any():
        return ["No script can rebuild these times from the table, since they were not all measured."]
    records = rows.to_dict("records")
    calls = calls_of(records)
    statements = [f"pk.sweep(cases, variants{arguments(call.options)}, store=store)" for call in calls]
    options = {name: float(records[0][name]) for name in ("min_effect", "drift") if name in rows}
    after = [line.format(options=arguments(options)) for line in AFTER_A_CHANGE]
    return [*_notes(records), _script(calls, BEFORE_A_CHANGE, statements, after, ["import os"])]


def _script(
    calls: Sequence[Call],
    before: Sequence[str],
    statements: Sequence[str],
    after: Sequence[str],
    imports: Sequence[str],
    redefined: Sequence[str] = (),
) -> Code:
    writer = reproduce.RowWriter(
        [row for call in calls for row in call.cases.values()],
        [row for call in calls for row in call.variants.values()],
        redefined,
    )
    body = [*before]
    for call, statement in zip(calls, statements, strict=True):
        body.append(reproduce.listing("cases", map(writer.case, call.cases.values())))
        body.append(reproduce.listing("variants", map(writer.variant, call.variants.values())))
        body += [statement, ""] if len(calls) > 1 else [statement]
    return writer.script([*body, *after], imports)


def _filtering(calls: Sequence[Call]) -> str:
    """Return the line that removes the rows which are measured and not reported, or "" if there are none."""
    rows = [
        (row["variant"], (case, variant) in call.reported)
        for call in calls
        for case in call.cases
        for variant, row in call.variants.items()
    ]
    left_out = sorted({label for label, is_reported in rows if not is_reported})
    if not left_out:
        return ""
    if not any(is_reported and label in left_out for label, is_reported in rows):
        return f"results = results[~results['variant'].isin({left_out!r})]"
    return (
        f"results = results.drop(index={[n for n, (_, is_reported) in enumerate(rows) if not is_reported]})"
    )


def _notes(rows: Sequence[Row]) -> list[str]:
    settings = list(map(recorded_settings, rows))
    notes = []
    if unknown := settings.count({}):
        notes.append(
            f"The table does not record the effort, seed, soc or counters of {count(unknown, 'row')}. "
            "The script uses the defaults there."
        )
    if any(recorded.get("isolate") is False for recorded in settings):
        notes.append(
            "Rows were measured with isolate=False, which is for debugging. The script uses workers."
        )
    return notes
