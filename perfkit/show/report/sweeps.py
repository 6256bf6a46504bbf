"""The report of a results table: one part for each operator and way of measuring."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations

import pandas as pd

from perfkit.core.results import LEADING_COLUMNS, TRAILING_COLUMNS, Status, require_columns
from perfkit.display import text
from perfkit.errors import is_real
from perfkit.show import findings
from perfkit.show.report import parts, reproduce
from perfkit.show.report.contenders import contenders_part
from perfkit.show.report.figures import MOST_VARIANTS, figures, rows_by_variant
from perfkit.show.report.parts import MOST_ROWS, Block, Part, Table, count
from perfkit.show.report.recorded import case_columns_in, variants_in
from perfkit.show.series import mention, origin_of, title
from perfkit.stats.codes import why_withheld
from perfkit.stats.contenders import cell_text
from perfkit.stats.draws import ASSUMED_RANGES
from perfkit.stats.host_time import is_faster_only_on_the_device
from perfkit.stats.verdicts import compare

_WORDS = ("op", "reason", "device", "chip", "origin", "timer", "cache", "run")
_ROUNDS = ["case", "device", "origin", "cache", "run"]
# With the space, no field of a case can have this name.
_RANK = "time rank"


def sweep_parts(results: pd.DataFrame, baseline: str | None = None) -> list[Part]:
    require_columns("report", results, (*LEADING_COLUMNS, "samples_us", "origin", "device"))
    if results.empty:
        return [Part("An empty table", ["Nothing was timed."])]
    rows = results.reindex(columns=list(dict.fromkeys([*results, *TRAILING_COLUMNS])))
    rows = rows.assign(**{name: rows[name].astype(object).fillna("") for name in _WORDS})
    rows = rows.drop_duplicates([*_WORDS, "case", "variant", "status", "time_us"], ignore_index=True)
    # A label that comes twice in a run cannot be paired, so each repeat counts as another run.
    repeat = rows.groupby([*_ROUNDS, "variant"]).cumcount()
    rows["run"] = rows["run"].where(repeat == 0, rows["run"].map(str) + "+" + repeat.map(str))
    if baseline or "verdict" not in rows or rows["verdict"].isna().any():
        rows = compare(rows, baseline)
    if "contender" in rows:
        is_by_case = rows["contender"].notna()
        compared = rows[is_by_case]
        others = rows[~is_by_case].drop(columns=["contender", "compared_by"])
        case_names = pd.concat(
            _case_names(group, _varying_fields(group)) for _, group in compared.groupby("contender")
        )
        return [
            contenders_part(compared.assign(at=case_names)),
            *(sweep_parts(others) if len(others) else []),
        ]
    part_keys = [
        rows["op"],
        rows["origin"],
        rows["device"].str.partition(":")[0],
        rows["chip"],
        rows["cache"],
    ]
    # A store may hold a sweep and a tuning, whose rows were never compared.
    if "stage" in rows:
        part_keys.append(rows["stage"].notna())
    # A prediction that was refused has no timer.
    timers = rows["timer"].where(rows["timer"] != "", rows.groupby(part_keys)["timer"].transform("max"))
    return [_part(group) for _, group in rows.groupby([*part_keys, timers], sort=False)]


def _part(rows: pd.DataFrame) -> Part:
    fields = _varying_fields(rows)
    rows = rows.assign(at=_case_names(rows, fields))
    timed = rows[rows["status"] == Status.OK]
    lost = rows["status"][rows["status"] != Status.OK].value_counts()
    # A tuning's other stages choose the winner, so their samples make it look too fast.
    confirming = timed[timed["stage"] == "confirm"] if "stage" in timed else timed
    judged = confirming if len(confirming) else timed
    finding = [" ".join(_winners(judged, fields)), *_against_baselines(judged)] if len(timed) else []
    if len(wrong := rows.loc[rows["status"] == Status.WRONG, "variant"].unique()):
        named = ", ".join(wrong[:MOST_VARIANTS]) + (", ..." if len(wrong) > MOST_VARIANTS else "")
        finding.append(f"Wrong results, which are neither timed nor compared, came from {named}.")
    summary, *causes = findings.status(rows).splitlines()
    finding.append(summary)
    if len(lost):
        finding[-1] += f" Rows with no time: {', '.join(f'{n:,} {state}' for state, n in lost.items())}."
    if timed.empty and len(causes) == 1:
        finding[-1] += f" {causes[0]}"
    subject = rows["case"].iloc[0] if rows["case"].nunique() == 1 else rows["op"].iloc[0]
    return Part(
        f"{subject or 'Other operators'}, {origin_of(rows)}",
        finding,
        list(figures(judged, fields)) if len(timed) else [],
        _tables(rows) if len(timed) else [],
        parts.accuracy(rows),
        parts.untimed(rows),
        parts.environment(rows),
        _code(rows),
    )


def _varying_fields(rows: pd.DataFrame) -> list[str]:
    return [name for name in case_columns_in(rows) if rows[name].map(cell_text).nunique() > 1]


def _case_names(rows: pd.DataFrame, fields: list[str]) -> pd.Series:
    """Return a short name for each row's case and run, with only the fields that tell the cases apart."""
    cases = rows.drop_duplicates("case").set_index("case")
    words = {name: cases[name].map(partial(mention, name)) for name in fields}
    choices = [*combinations(fields, 1), *combinations(fields, 2), *combinations(fields, 3), fields]
    named = (
        words[first].str.cat([words[name] for name in rest], ", ") if rest else words[first]
        for first, *rest in filter(None, choices)
    )
    names = min(
        (labels.str.strip(", ") for labels in named if labels.is_unique and labels.ne("").all()),
        key=lambda labels: labels.str.len().sum(),
        default=cases.index.to_series(),
    )
    case_names = rows["case"].map(names)
    case_names = case_names if len(cases) > 1 else pd.Series("this case", rows.index)
    rounds = rows.groupby(_ROUNDS, sort=False).ngroup().groupby(rows["case"])
    repeats = ", run " + rounds.rank(method="dense").astype(int).map(str)
    return case_names + repeats.where(rounds.transform("nunique") > 1, "")


def _winners(timed: pd.DataFrame, fields: list[str]) -> Iterator[str]:
    """Yield sentences on which variant is fastest where. It must be clearly faster than the next one."""
    ordered = timed[~is_faster_only_on_the_device(timed)].sort_values("time_us", kind="stable")
    rank = ordered.groupby("at").cumcount()
    pairs = ordered[(rank < 2) & ordered.duplicated("at", keep=False)]
    if pairs.empty:
        ends = ordered.iloc[[0, -1]].drop_duplicates("at").to_dict("records")
        times = (f"{text(end['time_us'])} µs ({end['variant']} at {end['at']})" for end in ends)
        unranked = (
            "No two variants were timed in one run, so none is ranked." if len(ordered) == len(timed) else ""
        )
        yield f"The time is {' to '.join(times)}. {unranked}".strip()
        return
    best_two = compare(pairs.assign(**{_RANK: rank[pairs.index]}), by=_RANK, baseline=1, at="at")
    second_best = best_two[best_two[_RANK] == 1].set_index("at")["variant"]
    best_two = best_two[best_two[_RANK] == 0]
    won = best_two[best_two["verdict"] == "faster"]
    is_predicted = (timed["origin"] == "predicted").any()
    total = count(len(best_two), "case" if best_two["case"].is_unique else "comparison")
    counts = won["variant"].value_counts()
    for label in counts.index[:MOST_VARIANTS]:
        chosen = won[won["variant"] == label]
        largest = chosen.loc[chosen["speedup"].idxmax()]
        where = _where(chosen, best_two.drop(chosen.index), fields)
        factors = " to ".join(dict.fromkeys(f"{end:.2f}×" for end in chosen["speedup"].agg(["min", "max"])))
        verb, interval = ("is predicted to be", "interval") if is_predicted else ("is", "95% interval")
        lead = (
            f"{largest['speedup']:.2f}× over {second_best[largest['at']]} "
            f"({interval} {largest['speedup_lo']:.2f} to {largest['speedup_hi']:.2f})"
        )
        if len(best_two) == 1:
            yield f"{label} {verb} the fastest at {largest['at']}, by {lead}."
        else:
            yield (
                f"{label} {verb} the fastest in {len(chosen):,} of {total}{where}, at {factors} the speed of "
                f"the next. Its largest lead is at {largest['at']}: {lead}."
            )
    if len(counts) > MOST_VARIANTS:
        yield f"Other variants are the fastest in {counts.iloc[MOST_VARIANTS:].sum():,} of {total}."
    # The lower median can be `slower`, because a verdict leaves out the rounds that waited for a core.
    for verdicts, wording in (
        (["same"], "are equally fast"),
        (["unclear", "slower"], "cannot be told apart"),
    ):
        if len(chosen := best_two[best_two["verdict"].isin(verdicts)]):
            names = sorted({*chosen["variant"], *second_best[chosen["at"]]})
            subject = "The best two" + (f", {' and '.join(names)}," if len(names) == 2 else "")
            yield f"{subject} {wording} in {len(chosen):,} of {total}."
    yield from why_withheld(best_two)
    if is_predicted:
        yield ASSUMED_RANGES


def _where(chosen: pd.DataFrame, others: pd.DataFrame, fields: list[str]) -> str:
    """Return a phrase that tells these rows from the others by one field, or "" if no field does."""
    if len(chosen) < 2 or others.empty:
        return ""
    numbers_first = sorted(fields, key=lambda name: not is_real(chosen[name].iloc[0]))
    for name in numbers_first:
        if all(is_real(value) and pd.notna(value) for value in [*chosen[name], *others[name]]):
            if chosen[name].min() > others[name].max():
                return f" (those with {title(name)} of {text(chosen[name].min())} or more)"
            if chosen[name].max() < others[name].min():
                return f" (those with {title(name)} of {text(chosen[name].max())} or less)"
        values = chosen[name].map(_field_text).unique()
        if len(values) <= 3 and not others[name].map(_field_text).isin(values).any():
            return f" (those whose {title(name)} is {' or '.join(values)})"
    return ""


def _field_text(value: object) -> str:
    return "None" if pd.isna(value) is True else text(value)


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
        return [Table("results", rows, shown[[*names, "gb_per_s", "tflops"]], MOST_ROWS)]
    names += ["speedup", "speedup_lo", "speedup_hi"]
    names += ["baseline", "verdict"] if shown["baseline"].nunique() > 1 else ["verdict"]
    shown = shown.assign(verdict=shown["verdict"].mask(is_baseline, "baseline"))
    note = (
        "Faster or slower means that the whole interval, from lo to hi, is beyond min_effect (2% by default)."
    )
    return [note, Table("results", rows, shown[names], MOST_ROWS)]


def _code(rows: pd.DataFrame) -> list[Block]:
    origin = rows["origin"].iloc[0]
    baselines = rows["baseline"].dropna().unique()
    known = variants_in(rows)
    baseline = f", baseline={baselines[0]!r}" if len(baselines) == 1 and known.get(baselines[0]) else ""
    last = f"print(pk.compare(results{baseline})[['case', 'variant', 'time_us', 'speedup', 'verdict']])"
    if origin == "measured":
        sweep = f"results = pk.sweep(cases, variants{reproduce.settings_of(rows)})"
        return reproduce.rerun(rows, sweep, last)
    if origin == "predicted" and (soc := reproduce.chip_code(rows["chip"].iloc[0])):
        call = f"results = pk.predictions(cases, variants, {soc}, timer={rows['timer'].max() or None!r})"
        return ["Pass calibration= too, if you used your chosen.", *reproduce.rerun(rows, call, last)]
    return [f"No script can rebuild these {origin} times from the table."]
