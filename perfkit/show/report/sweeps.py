"""The report of a results table: one part for each operator and way of measuring."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import pandas as pd

from perfkit.core.results import LEADING_COLUMNS, TRAILING_COLUMNS, Status, require_columns
from perfkit.display import short
from perfkit.errors import as_list
from perfkit.measure.repeating import recorded_settings
from perfkit.show import findings
from perfkit.show.report import parts, scripts
from perfkit.show.report.contenders import contenders_part
from perfkit.show.report.figures import MOST_VARIANTS, figures, rows_by_variant
from perfkit.show.report.parts import Block, Part, count
from perfkit.show.report.privacy import Mask
from perfkit.show.report.recorded import case_columns_in, comparison_options
from perfkit.show.report.versions import earlier_versions
from perfkit.show.report.winners import winners
from perfkit.show.series import listed, mention, origin_of
from perfkit.stats.contenders import cell_text
from perfkit.stats.verdicts import compare

_WORDS = ("op", "reason", "device", "chip", "origin", "timer", "cache", "run", "measured_at")
_ROUNDS = ["case", "device", "origin", "cache", "run"]
_COMPARISON = ["min_effect", "compared_by", "compared_at"]


def sweep_parts(results: pd.DataFrame, mask: Mask, baseline: str | None = None) -> list[Part]:
    """Return the parts of a masked table. Runs of earlier code get parts of their own, after the others."""
    require_columns("report", results, (*LEADING_COLUMNS, "samples_us", "origin", "device"))
    if results.empty:
        return [Part("An empty table", ["Nothing was timed."])]
    rows = results.reindex(columns=list(dict.fromkeys([*results, *TRAILING_COLUMNS])))
    rows = rows.assign(**{name: rows[name].astype(object).fillna("") for name in _WORDS})
    versions = earlier_versions(rows)
    listed_parts = []
    for version in sorted(set(versions)):
        redefined = [name for name, _ in version]
        for comparison in _comparisons(rows[[other == version for other in versions]], baseline):
            listed_parts += [_marked(part, version) for part in _parts(comparison, mask, redefined)]
    return listed_parts


def _marked(part: Part, version: Sequence[tuple[str, int]]) -> Part:
    if not version:
        return part
    earlier = " and ".join(f"version {number} of {name}" for name, number in version)
    note = f"These runs used {earlier}. The code was redefined before later runs, which have their own part."
    return replace(part, title=f"{part.title}, with {earlier}", finding=[*part.finding, note])


def _comparisons(table: pd.DataFrame, baseline: str | None) -> Iterator[pd.DataFrame]:
    """Yield the rows of each comparison. Rows that have verdicts keep them, unless there is a `baseline`."""
    keys = table.reindex(columns=_COMPARISON).map(cell_text)
    keys["is_judged"] = table.reindex(columns=["verdict"])["verdict"].notna()
    for _, rows in table.groupby([keys[name] for name in keys], sort=False):
        is_judged = keys["is_judged"][rows.index[0]]
        options = comparison_options(rows)
        rows = rows.drop(columns=[] if "by" in options else ["contender", "compared_by"], errors="ignore")
        measurement = [*_WORDS, "case", "variant", "status", "time_us", *(["baseline"] if is_judged else [])]
        rows = rows.drop_duplicates(measurement, ignore_index=True)
        # A label that comes twice in a run cannot be paired, so each repeat counts as another run.
        repeat = rows.groupby([*_ROUNDS, "variant"]).cumcount()
        rows["run"] = rows["run"].where(repeat == 0, rows["run"].map(str) + "+" + repeat.map(str))
        if baseline in set(rows["variant"]):
            yield compare(
                rows, baseline, options["min_effect"], at=None if "by" in options else options.get("at")
            )
        elif is_judged:
            yield rows
        else:
            by = _interleaved_fields(rows)
            yield from (compare(group, by=name.split(", ")) for name, group in rows.groupby(by, sort=False))


def _interleaved_fields(rows: pd.DataFrame) -> pd.Series:
    """Return what to compare in each row's run: its variants, or if it has one, its interleaved fields."""
    texts = rows.reindex(columns=["settings_json"])["settings_json"].map(str)
    fields = {text: recorded_settings({"settings_json": text}).get("interleave") for text in texts.unique()}
    by = texts.map(
        {
            text: ", ".join(names)
            for text, given in fields.items()
            if (names := as_list(given)) and all(isinstance(name, str) and name in rows for name in names)
        }
    )
    runs = rows.groupby("run")
    has_only_cases = (runs["variant"].transform("nunique") == 1) & (runs["case"].transform("nunique") > 1)
    return by.astype(object).where(has_only_cases & by.notna(), "variant")


def _parts(rows: pd.DataFrame, mask: Mask, redefined: Sequence[str]) -> list[Part]:
    by = comparison_options(rows).get("by", ())
    keys = [rows["origin"], rows["device"].str.partition(":")[0], rows["chip"], rows["cache"]]
    if by:
        keys = [
            key
            for name, key in zip(("origin", "device", "chip", "cache"), keys, strict=True)
            if name not in by
        ]
        groups = [group for _, group in rows.groupby([rows["compared_by"], *keys], sort=False)]
        return [
            contenders_part(group.assign(at=_names_by_contender(group)), mask, redefined) for group in groups
        ]
    # Operators whose cases were interleaved stay together, so that the script can interleave them.
    together = rows.groupby("run")["op"].transform(lambda ops: ", ".join(sorted(set(ops))))
    keys.append(together.where((rows["origin"] == "measured") & (rows["run"] != ""), rows["op"]))
    # A store may hold a sweep and a tuning, whose rows were never compared.
    if "stage" in rows:
        keys.append(rows["stage"].notna())
    # A prediction that was refused has no timer.
    timers = rows["timer"].where(rows["timer"] != "", rows.groupby(keys)["timer"].transform("max"))
    return [_part(group, mask, redefined) for _, group in rows.groupby([*keys, timers], sort=False)]


def _part(rows: pd.DataFrame, mask: Mask, redefined: Sequence[str]) -> Part:
    fields = _varying_fields(rows)
    rows = rows.assign(at=_case_names(rows, fields))
    timed = rows[rows["status"] == Status.OK]
    # A tuning's other stages choose the winner, so their samples make it look too fast.
    confirming = timed[timed["stage"] == "confirm"] if "stage" in timed else timed.head(0)
    judged = confirming if len(confirming) else timed
    finding = [" ".join(winners(judged, fields)), *_against_baselines(judged)] if len(timed) else []
    code = scripts.of_comparison(mask.for_script(confirming if len(confirming) else rows), redefined)
    if len(confirming):
        code.insert(0, "The script times the tuning's last stage again, which the finding is from.")
    subject = rows["case"].iloc[0] if rows["case"].nunique() == 1 else listed(rows["op"])
    return Part(
        f"{subject or 'Other operators'}, {origin_of(rows)}",
        [*filter(None, finding), *parts.status(rows)],
        list(figures(judged, fields)) if len(timed) else [],
        _tables(rows) if len(timed) else [],
        parts.accuracy(rows),
        parts.untimed(rows),
        parts.environment(rows),
        code,
    )


def _names_by_contender(rows: pd.DataFrame) -> pd.Series:
    return pd.concat(_case_names(group, _varying_fields(group)) for _, group in rows.groupby("contender"))


def _varying_fields(rows: pd.DataFrame) -> list[str]:
    return [name for name in case_columns_in(rows) if rows[name].map(cell_text).nunique() > 1]


def _case_names(rows: pd.DataFrame, fields: list[str]) -> pd.Series:
    """Return a short name for each row's case and run: its own, or the fields that tell the cases apart."""
    cases = rows.drop_duplicates("case").set_index("case")
    own = cases.reindex(columns=["name"])["name"].astype(object).fillna("").map(str).map(short)
    is_named = own.ne("") & ~own.duplicated(keep=False)
    start = own if "name" in fields else own.str[:0]
    fields = [name for name in fields if name != "name"]
    words = {name: cases[name].map(partial(mention, name)) for name in fields}
    choices = [*combinations(fields, 1), *combinations(fields, 2), *combinations(fields, 3), fields]
    named = (
        own.where(is_named, start.str.cat([words[name] for name in chosen], ", ").str.strip(", "))
        for chosen in filter(None, choices)
    )
    names = min(
        (labels for labels in named if labels.is_unique and labels.ne("").all()),
        key=lambda labels: labels.str.len().sum(),
        default=own.where(is_named, cases.index.to_series()),
    )
    case_names = rows["case"].map(names)
    case_names = case_names if len(cases) > 1 else pd.Series("this case", rows.index)
    rounds = rows.groupby(_ROUNDS, sort=False).ngroup().groupby(rows["case"])
    repeats = ", run " + rounds.rank(method="dense").astype(int).map(str)
    return case_names + repeats.where(rounds.transform("nunique") > 1, "")


def _against_baselines(timed: pd.DataFrame) -> Iterator[str]:
    pairings = rows_by_variant(timed)
    for label, chosen in pairings[:MOST_VARIANTS]:
        yield findings.verdicts(chosen, label, "at")
    if len(pairings) > MOST_VARIANTS:
        yield f"The table has {count(len(pairings) - MOST_VARIANTS, 'more pairing')}."


def _tables(rows: pd.DataFrame) -> list[Block]:
    shown = rows[rows["status"] == Status.OK]
    is_baseline = shown["variant"] == shown["baseline"]
    names = ["variant", "time_us", "time_lo_us", "time_hi_us"]
    if (shown.get("end_to_end_us", 0) > shown["time_us"]).any():
        names.append("end_to_end_us")
    if rows["at"].nunique() > 1:
        names.insert(0, "at")
    if shown["speedup"][~is_baseline].isna().all():
        return [parts.results(rows, shown[[*names, "gb_per_s", "tflops"]])]
    names += ["speedup", "speedup_lo", "speedup_hi"]
    names += ["baseline", "verdict"] if shown["baseline"].nunique() > 1 else ["verdict"]
    shown = shown.assign(verdict=shown["verdict"].mask(is_baseline, "baseline"))
    note = parts.about_speedups(shown, comparison_options(rows)["min_effect"])
    return [note, parts.results(rows, shown[names])]
