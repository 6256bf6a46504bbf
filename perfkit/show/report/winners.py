"""A report's headline: which variant is the fastest where. It never says more than the table's verdicts."""

from collections.abc import Iterator

import pandas as pd

from perfkit.core.results import Row
from perfkit.display import text
from perfkit.errors import is_real
from perfkit.show.report.figures import MOST_VARIANTS
from perfkit.show.report.parts import count
from perfkit.show.report.recorded import comparison_options
from perfkit.show.series import title
from perfkit.stats.codes import why_withheld
from perfkit.stats.draws import ASSUMED_RANGES
from perfkit.stats.host_time import is_faster_only_on_the_device
from perfkit.stats.verdicts import compare

# With the space, no field of a case can have these names.
_RANK, _RIVAL = "time rank", "rival variant"
_OPPOSITE = {"faster": "slower", "slower": "faster"}


def winners(timed: pd.DataFrame, fields: list[str]) -> Iterator[str]:
    """Yield sentences on which variant is fastest where. It must be clearly faster than its closest rival."""
    has_baseline = timed["at"].isin(timed.loc[timed["variant"] == timed["baseline"], "at"])
    if (timed["speedup"].notna() & ~has_baseline).any():
        # A baseline that was filtered out may be the fastest, so the verdicts against it come first.
        return
    ordered = timed[~is_faster_only_on_the_device(timed)].sort_values("time_us", kind="stable")
    rivals = ordered[ordered.duplicated("at", keep=False)]
    if rivals.empty:
        ends = ordered.iloc[[0, -1]].drop_duplicates("at").to_dict("records")
        times = (f"{text(end['time_us'])} µs ({end['variant']} at {end['at']})" for end in ends)
        unranked = (
            "No two variants were timed in one run, so none is ranked." if len(ordered) == len(timed) else ""
        )
        yield f"The time is {' to '.join(times)}. {unranked}".strip()
        return
    best_two = _best_against_rivals(rivals)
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
            f"{largest['speedup']:.2f}× over {largest[_RIVAL]} "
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
    # The first can be `slower` than the second, since each was ranked by its rounds with the baseline.
    for verdicts, wording in (
        (["same"], "are equally fast"),
        (["unclear", "slower"], "cannot be told apart"),
    ):
        if len(chosen := best_two[best_two["verdict"].isin(verdicts)]):
            names = sorted({*chosen["variant"], *chosen[_RIVAL]})
            subject = "The best two" + (f", {' and '.join(names)}," if len(names) == 2 else "")
            yield f"{subject} {wording} in {len(chosen):,} of {total}."
    yield from why_withheld(best_two)
    if is_predicted:
        yield ASSUMED_RANGES


def _best_against_rivals(rows: pd.DataFrame) -> pd.DataFrame:
    """Return each case's best row, judged against its rival. Where the table has that verdict, it is used."""
    points: dict[str, list[Row]] = {}
    for row in rows.sort_values("speedup", ascending=False, kind="stable").to_dict("records"):
        points.setdefault(row["at"], []).append(row)
    judged, unjudged = [], []
    for best, *others in points.values():
        baseline = next((row for row in others if row["variant"] == row["baseline"]), None)
        if best["variant"] == best["baseline"]:
            rival = next((row for row in others if row["verdict"] != "slower"), others[0])
            judged.append(best | _reversed(rival) | {_RIVAL: rival["variant"]})
        elif baseline and (baseline is others[0] or best["verdict"] != "faster"):
            judged.append(best | {_RIVAL: baseline["variant"]})
        else:
            unjudged += [best | {_RANK: 0, _RIVAL: others[0]["variant"]}, others[0] | {_RANK: 1}]
    if unjudged:
        min_effect = comparison_options(rows)["min_effect"]
        pairs = compare(pd.DataFrame(unjudged), 1, min_effect, by=_RANK, at="at")
        judged += pairs[pairs[_RANK] == 0].to_dict("records")
    return pd.DataFrame(judged)


def _reversed(row: Row) -> Row:
    """Return the judgement of a row's baseline against the row."""
    return {
        "speedup": 1 / row["speedup"],
        "speedup_lo": 1 / row["speedup_hi"],
        "speedup_hi": 1 / row["speedup_lo"],
        "verdict": _OPPOSITE.get(row["verdict"], row["verdict"]),
        "verdict_code": row.get("verdict_code"),
    }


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
