"""What a report says of a results table: one part for each operator and way of measuring."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations

import pandas as pd

from perfkit.core.results import LEADING_COLUMNS, TRAILING_COLUMNS, Status, require_columns
from perfkit.errors import is_real
from perfkit.show import findings
from perfkit.show.report import parts, reproduce
from perfkit.show.report.contenders import contenders_part
from perfkit.show.report.figures import MOST_VARIANTS, challengers, figures
from perfkit.show.report.parts import MOST_ROWS, Block, Part, Table, count
from perfkit.show.series import mention, origin_of, text, title
from perfkit.stats.codes import why_withheld
from perfkit.stats.verdicts import compare

_WORDS = ("op", "reason", "device", "chip", "origin", "timer", "cache", "run")
_ROUNDS = ["case", "device", "origin", "cache", "run"]


def sweep_parts(results: pd.DataFrame, baseline: str | None = None) -> list[Part]:
    require_columns("report", results, (*LEADING_COLUMNS, "samples_us", "origin", "device"))
    if results.empty:
        return [Part("An empty table", ["Nothing was timed."])]
    rows = results.reindex(columns=list(dict.fromkeys([*results, *TRAILING_COLUMNS])))
    rows = rows.assign(**{name: rows[name].astype(object).fillna("") for name in _WORDS})
    rows = rows.drop_duplicates([*_WORDS, "case", "variant", "status", "time_us"], ignore_index=True)
    # A label that comes twice in a run has no one partner, so its repeats form runs of their own.
    repeat = rows.groupby([*_ROUNDS, "variant"]).cumcount()
    rows["run"] = rows["run"].where(repeat == 0, rows["run"].map(str) + "+" + repeat.map(str))
    if baseline or "verdict" not in rows or rows["verdict"].isna().any():
        rows = compare(rows, baseline)
    if "contender" in rows:
        is_by_case = rows["contender"].notna()
        compared, others = rows[is_by_case], rows[~is_by_case].drop(columns=["contender", "compared_by"])
        places = pd.concat(
            _places(group, _varying_fields(group)) for _, group in compared.groupby("contender")
        )
        return [contenders_part(compared.assign(at=places)), *(sweep_parts(others) if len(others) else [])]
    alike = [rows["op"], rows["origin"], rows["device"].str.partition(":")[0], rows["chip"], rows["cache"]]
    # A store may hold a sweep and a tuning, whose rows were never compared.
    alike += [rows["stage"].notna()] if "stage" in rows else []
    # A prediction that was refused has no timer.
    timers = rows["timer"].where(rows["timer"] != "", rows.groupby(alike)["timer"].transform("max"))
    return [_part(own) for _, own in rows.groupby([*alike, timers], sort=False)]


def _part(rows: pd.DataFrame) -> Part:
    fields = _varying_fields(rows)
    rows = rows.assign(at=_places(rows, fields))
    timed = rows[rows["status"] == Status.OK]
    lost = rows["status"][rows["status"] != Status.OK].value_counts()
    # A tuning's other stages choose the winner, so their samples flatter it.
    fresh = timed[timed["stage"] == "confirm"] if "stage" in timed else timed
    judged = fresh if len(fresh) else timed
    finding = [" ".join(_winners(judged, fields)), *_against_baselines(judged)] if len(timed) else []
    if len(wrong := rows.loc[rows["status"] == Status.WRONG, "variant"].unique()):
        named = ", ".join(wrong[:MOST_VARIANTS]) + ", ..." * (len(wrong) > MOST_VARIANTS)
        finding.append(f"Wrong results, which are neither timed nor compared, came from {named}.")
    finding += findings.status(rows).splitlines()[:1]
    if len(lost):
        finding[-1] += f" Rows with no time: {', '.join(f'{n:,} {state}' for state, n in lost.items())}."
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
    case = reproduce.case_of(rows["case"].iloc[0])
    return [name for name in (case.columns() if case else ()) if name in rows and _kinds(rows[name]) > 1]


def _kinds(values: pd.Series) -> int:
    return values.map(str).nunique()


def _places(rows: pd.DataFrame, fields: list[str]) -> pd.Series:
    """A short name for each set of rows that were timed together: only what tells it from the others."""
    cases = rows.drop_duplicates("case").set_index("case")
    words = {name: cases[name].map(partial(mention, name)) for name in fields}
    choices = [*combinations(fields, 1), *combinations(fields, 2), *combinations(fields, 3), fields]
    named = (
        words[first].str.cat([words[name] for name in rest], ", ") if rest else words[first]
        for first, *rest in filter(None, choices)
    )
    names = min(
        (own.str.strip(", ") for own in named if own.is_unique and own.ne("").all()),
        key=lambda own: own.str.len().sum(),
        default=cases.index.to_series(),
    )
    places = rows["case"].map(names)
    places = places if len(cases) > 1 else pd.Series("this case", rows.index)
    rounds = rows.groupby(_ROUNDS, sort=False).ngroup().groupby(rows["case"])
    repeats = ", run " + rounds.rank(method="dense").astype(int).map(str)
    return places + repeats.where(rounds.transform("nunique") > 1, "")


def _winners(timed: pd.DataFrame, fields: list[str]) -> Iterator[str]:
    """A variant wins a case only if it is shown to beat the next fastest."""
    ordered = timed.sort_values("time_us", kind="stable")
    place = ordered.groupby("at").cumcount()
    pairs = ordered[(place < 2) & ordered.duplicated("at", keep=False)]
    if pairs.empty:
        ends = ordered.iloc[[0, -1]].drop_duplicates("at").to_dict("records")
        times = (f"{text(end['time_us'])} µs ({end['variant']} at {end['at']})" for end in ends)
        yield f"The time is {' to '.join(times)}. No two variants were timed in one run, so none is ranked."
        return
    duels = compare(pairs.assign(place=place[pairs.index]), by="place", baseline=1, at="at")
    rivals = duels[duels["place"] == 1].set_index("at")["variant"]
    duels = duels[duels["place"] == 0]
    won, is_predicted = duels[duels["verdict"] == "faster"], (timed["origin"] == "predicted").any()
    total = count(len(duels), "case" if duels["case"].is_unique else "comparison")
    counts = won["variant"].value_counts()
    for label in counts.index[:MOST_VARIANTS]:
        own = won[won["variant"] == label]
        most, where = own.loc[own["speedup"].idxmax()], _where(own, duels.drop(own.index), fields)
        factors = " to ".join(dict.fromkeys(f"{end:.2f}×" for end in own["speedup"].agg(["min", "max"])))
        verb, interval = ("is predicted to be", "interval") if is_predicted else ("is", "95% interval")
        lead = (
            f"{most['speedup']:.2f}× over {rivals[most['at']]} "
            f"({interval} {most['speedup_lo']:.2f} to {most['speedup_hi']:.2f})"
        )
        if len(duels) == 1:
            yield f"{label} {verb} the fastest at {most['at']}, by {lead}."
        else:
            yield (
                f"{label} {verb} the fastest in {len(own):,} of {total}{where}, at {factors} the speed of "
                f"the next. Its largest lead is at {most['at']}: {lead}."
            )
    if len(counts) > MOST_VARIANTS:
        yield f"Other variants are the fastest in {counts.iloc[MOST_VARIANTS:].sum():,} of {total}."
    # The lower median can be `slower`, because a verdict leaves out the rounds that waited for a core.
    for verdicts, wording in (
        (["same"], "are equally fast"),
        (["unclear", "slower"], "cannot be told apart"),
    ):
        if len(own := duels[duels["verdict"].isin(verdicts)]):
            names = sorted({*own["variant"], *rivals[own["at"]]})
            subject = "The best two" + (f", {' and '.join(names)}," if len(names) == 2 else "")
            yield f"{subject} {wording} in {len(own):,} of {total}."
    yield from why_withheld(duels)


def _where(own: pd.DataFrame, others: pd.DataFrame, fields: list[str]) -> str:
    """The field that alone sets these rows apart from the others, if one does."""
    numbers_first = sorted(fields, key=lambda name: not is_real(own[name].iloc[0]))
    for name in numbers_first if len(own) > 1 and len(others) else ():
        if all(map(is_real, [*own[name], *others[name]])):
            if own[name].min() > others[name].max():
                return f" (those with {title(name)} of {text(own[name].min())} or more)"
            if own[name].max() < others[name].min():
                return f" (those with {title(name)} of {text(own[name].max())} or less)"
        values = own[name].map(text).unique()
        if len(values) <= 3 and not others[name].map(text).isin(values).any():
            return f" (those whose {title(name)} is {' or '.join(values)})"
    return ""


def _against_baselines(timed: pd.DataFrame) -> Iterator[str]:
    pairings = challengers(timed)
    for label, own in pairings[:MOST_VARIANTS]:
        yield findings.verdicts(own, label, "at")
    if len(pairings) > MOST_VARIANTS:
        yield f"The table has {count(len(pairings) - MOST_VARIANTS, 'more pairing')}."


def _tables(rows: pd.DataFrame) -> list[Block]:
    shown = rows[rows["status"] == Status.OK]
    is_baseline, baselines = shown["variant"] == shown["baseline"], shown["baseline"].dropna().unique()
    names = ["at"] * (rows["at"].nunique() > 1) + ["variant", "time_us", "time_lo_us", "time_hi_us"]
    if shown["speedup"][~is_baseline].isna().all():
        return [Table("results", rows, shown[[*names, "gb_per_s", "tflops"]], MOST_ROWS)]
    names += ["speedup", "speedup_lo", "speedup_hi", *["baseline"] * (len(baselines) > 1), "verdict"]
    shown = shown.assign(verdict=shown["verdict"].mask(is_baseline, "baseline"))
    note = (
        "Faster or slower means that the whole interval, from lo to hi, is beyond min_effect (2% by default)."
    )
    return [note, Table("results", rows, shown[names], MOST_ROWS)]


def _code(rows: pd.DataFrame) -> list[Block]:
    origin, baselines = rows["origin"].iloc[0], rows["baseline"].dropna().unique()
    known = reproduce.variants_in(rows, reproduce.cases_in(rows.head(1)))
    baseline = f", baseline={baselines[0]!r}" if len(baselines) == 1 and known.get(baselines[0]) else ""
    last = f"print(pk.compare(results{baseline})[['case', 'variant', 'time_us', 'speedup', 'verdict']])"
    if origin == "measured":
        sweep = f"results = pk.sweep(cases, variants{reproduce.settings_of(rows)})"
        return [*reproduce.rerun(rows, sweep, last)]
    if origin == "predicted" and (soc := reproduce.chip_code(rows["chip"].iloc[0])):
        call = f"results = pk.predictions(cases, variants, {soc}, timer={rows['timer'].max() or None!r})"
        return ["Pass calibration= too, if you used your own.", *reproduce.rerun(rows, call, last)]
    return [f"No script can rebuild these {origin} times from the table."]
