"""Short answers: where a variant wins, and what a tuning found."""

import math
import re
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from perfkit.core.results import Status, require_columns
from perfkit.display import text
from perfkit.errors import ContractError, Refused
from perfkit.privacy import masked
from perfkit.show.findings.prose import NOTHING, Finding
from perfkit.show.series import origin_of, require_numbers, rows_of, title
from perfkit.stats.codes import VerdictCode
from perfkit.stats.contenders import BY_VARIANT, compared_by
from perfkit.stats.dispatch import dispatch_rule

if TYPE_CHECKING:
    from perfkit.tuner.tuning import Tuning

OP = "findings.wins"
# A size this close to a power of two counts as that power, so that 4,095 and 4,096 are one size.
_SIZE_TOLERANCE = 0.01
# A lead depends on a column, or a time on a tiling field, if it changes by more than this factor.
_NOTABLE = 1.2
_UNTIMED: dict[str, str] = {
    Status.WRONG: "gave a wrong result",
    Status.FAILED: "failed",
    Status.REJECTED: "was rejected",
    Status.SKIPPED: "was skipped",
}
_WITHHELD: dict[str, str] = {
    VerdictCode.WAITING: "the machine was too busy to judge {}",
    VerdictCode.FEW_SAMPLES: "there were too few samples to judge {}",
    VerdictCode.NO_SHARED_ROUNDS: "the variants were timed in different runs in {}",
    VerdictCode.HOST_TIME: "time on the host changes the result in {}",
}


def wins(
    comparison: pd.DataFrame, x: str, variant: Any = None, *, trend: str | None = None, hardware: str = ""
) -> Finding:
    """Say at which `x` a variant or its baseline wins, and by how much, in two sentences for each variant.

    One more sentence says why some cases have no verdict, if a row has no time or the machine was busy.

    Args:
        comparison: The table of `pk.compare`, of one operator on one device.
        x: A column of numbers. Several cases may have one value, and a variant wins there if it wins in all.
        variant: A variant, its function or its label, or with `by`, a value of that column. Unset, all.
            The baseline stands for all that were compared with it.
        trend: Another column of numbers. It is mentioned if the winner's lead changes with it at equal `x`.
        hardware: What about the machine decides the result, such as "AVX512 vectors".
    """
    sentences = win_sentences(comparison, x, variant, trend)
    return Finding(" ".join([source_of(comparison, hardware), *sentences]) if sentences else NOTHING)


def source_of(rows: pd.DataFrame, hardware: str = "") -> str:
    """Return the words that start an answer, such as "Measured on cpu (AMD EPYC), not on an NPU:"."""
    source = origin_of(rows.assign(cache="")) + (f" with {hardware}" if hardware else "")
    measured = rows[rows["origin"] == "measured"]
    if not measured["device"].str.startswith("npu").all():
        source += ", not on an NPU"
    return f"{source[:1].upper()}{source[1:]}:"


def win_sentences(
    comparison: pd.DataFrame, x: str, variant: Any = None, trend: str | None = None
) -> list[str]:
    """Return the sentences of `wins`, without the source of the numbers."""
    table = _table(comparison, x, trend)
    if table.empty:
        return []
    is_challenger = table["contender"] != table["baseline"]
    if variant is not None:
        chosen = rows_of(OP, table, variant)
        if is_challenger[chosen.index].any():
            is_challenger &= table.index.isin(chosen.index)
        else:
            is_challenger &= table["baseline"].isin(chosen["contender"])
    challengers = table[is_challenger]
    # A baseline that has no time does not always name itself in `baseline`.
    involved = table[is_challenger | table["contender"].isin(challengers["baseline"])]
    if not challengers["baseline"].notna().any():
        # Any row that has no time may be why nothing was compared.
        involved = table
    obstacles = "; ".join(_obstacles(involved, challengers, x))
    judged = challengers[challengers["speedup"].notna() & ~challengers["verdict_code"].isin(_WITHHELD)]
    if judged.empty:
        return [f"nothing can be ranked, because {obstacles or 'no variant was timed beside a baseline'}."]
    sentences = []
    for (name, baseline), rows in judged.groupby(["contender", "baseline"], sort=False):
        pair = table[table["contender"].isin([name, baseline])]
        sentences += _contest(rows, pair, x, trend)
    if not obstacles:
        return sentences
    if 2 * len(judged) < len(challengers):
        return [f"most cases have no verdict, because {obstacles}.", "Among the rest,", *sentences]
    return [*sentences, f"But {obstacles}."]


def _table(comparison: pd.DataFrame, x: str, trend: str | None) -> pd.DataFrame:
    """Return the checked table, with each row's `contender`, and with near values of `x` joined."""
    if not isinstance(comparison, pd.DataFrame) or "verdict" not in comparison:
        raise ContractError(OP, "comparison", type(comparison), "expected the table of pk.compare(results)")
    columns = [x, trend] if trend else [x]
    require_columns(OP, comparison, ["status", "baseline", *columns])
    for column in columns:
        require_numbers(OP, comparison, column)
        if comparison[column].isna().any():
            raise ContractError(OP, "x", column, "expected a number in every row; filter the table")
    for column in ("origin", "chip"):
        if comparison[column].dropna().replace("", None).nunique() > 1:
            raise Refused(OP, f"the table has more than one {column}; filter it to one")
    table = comparison.reset_index(drop=True)
    if compared_by(table) == BY_VARIANT:
        table["contender"] = table["variant"]
    table[x] = table[x].map(_nearest_size)
    return table


def _nearest_size(value: float) -> float:
    power = 2 ** round(math.log2(value)) if 128 < value < math.inf else value
    return power if math.isclose(value, power, rel_tol=_SIZE_TOLERANCE) else value


def _contest(rows: pd.DataFrame, pair: pd.DataFrame, x: str, trend: str | None) -> list[str]:
    """Describe the last range of `x` in which one side wins every case, and then the other cases."""
    name, baseline = rows["contender"].iloc[0], rows["baseline"].iloc[0]
    rows = rows.assign(
        winner=rows["verdict"].map({"faster": name, "slower": baseline}).fillna(""),
        lead=np.maximum(rows["speedup"], 1 / rows["speedup"]),
    )
    case_counts = pair[pair["contender"] == name].groupby(x).size()
    # On a busy machine, the few cases that have a verdict must not stand for all of their size.
    winners = {
        size: won.iloc[0]
        for size, won in rows.groupby(x)["winner"]
        if won.nunique() == 1 and 2 * len(won) > case_counts[size]
    }
    sizes = list(case_counts.index)
    ranges = [(winner, list(run)) for winner, run in groupby(sizes, winners.get) if winner]
    if not ranges:
        return [f"{_rule(rows, pair) or _scattered(rows, x, f'{name} and {baseline}', is_whole=False)}."]
    winner, won_sizes = ranges[-1]
    is_won = rows[x].isin(won_sizes)
    place = span(won_sizes, x, is_open=sizes[0] < won_sizes[0] < won_sizes[-1] == sizes[-1])
    first = f"{winner} wins against {baseline if winner == name else name} {place}"
    first += f", by {factors(rows['lead'][is_won])}{_trend(rows[is_won], x, trend)}."
    rest = rows[~is_won]
    if rest.empty:
        return [first]
    side = "Elsewhere"
    if rest[x].max() < won_sizes[0]:
        side = "Below that"
    elif rest[x].min() > won_sizes[-1]:
        side = "Above that"
    is_whole = len(rest) == case_counts[rest[x].unique()].sum()
    return [first, f"{side} {_scattered(rest, x, 'the two', is_whole)}."]


def _rule(rows: pd.DataFrame, pair: pd.DataFrame) -> str:
    """Say which variant to use where, if each wins some cases and a dispatch rule separates them."""
    if rows["winner"][rows["winner"] != ""].nunique() < 2:
        return ""
    try:
        rule = dispatch_rule(pair, max_leaves=3)
    except (ContractError, Refused):
        return ""
    chosen = [rule(row) for row in rows.to_dict("records")]
    if not ((rows["winner"] == "") | (rows["winner"] == chosen)).all():
        return ""
    leads = factors(rows["lead"][rows["winner"] != ""])
    return f"the winner, by {leads}, is {str(rule).partition('; times were')[0]}"


def _scattered(rows: pd.DataFrame, x: str, both: str, is_whole: bool) -> str:
    """Describe cases that need not have one winner. `is_whole` says that no case beside them is left out."""
    won = rows[rows["winner"] != ""]
    if won.empty:
        return f"{both} {'are equally fast' if set(rows['verdict']) == {'same'} else 'cannot be told apart'}"
    if len(won) == len(rows) and won["winner"].nunique() == 1:
        return f"{won['winner'].iloc[0]} wins{'' if is_whole else ' some cases'}, by {factors(won['lead'])}"
    parts = [
        f"{winner} wins some cases {span(sorted(cases[x]), x)}, by up to {factor(cases['lead'].max())}"
        for winner, cases in won.groupby("winner", sort=False)
    ]
    if len(parts) == 1:
        parts.append(f"in the others {both} cannot be told apart")
    return ", and ".join(parts)


def _trend(rows: pd.DataFrame, x: str, trend: str | None) -> str:
    """Say whether the lead grows or shrinks with `trend`, if it does so at every `x`."""
    if not trend:
        return ""
    changes = []
    for _, cases in rows.groupby(x):
        if len(leads := cases.groupby(trend)["lead"].median()) > 1:
            changes.append(leads.iloc[-1] / leads.iloc[0])
    if changes and min(changes) > 1 and np.median(changes) > _NOTABLE:
        return f", and by more at higher {title(trend)}"
    if changes and max(changes) < 1 and np.median(changes) < 1 / _NOTABLE:
        return f", and by less at higher {title(trend)}"
    return ""


def _obstacles(involved: pd.DataFrame, challengers: pd.DataFrame, x: str) -> list[str]:
    """Return a clause for each reason why a case has no verdict. A wrong result comes first."""
    clauses = []
    for status, words in _UNTIMED.items():
        for name, rows in involved[involved["status"] == status].groupby("contender", sort=False):
            is_all = len(rows) == (involved["contender"] == name).sum()
            place = "" if is_all else f" in {_cases(rows, x)}"
            cause = "" if status == Status.WRONG else _cause(rows["reason"].iloc[0])
            clauses.append(f"{name} {words}{place}{cause}")
    for code, words in _WITHHELD.items():
        if len(rows := challengers[challengers["verdict_code"] == code]):
            clauses.append(words.format("any case" if len(rows) == len(challengers) else _cases(rows, x)))
    return clauses


def _cases(rows: pd.DataFrame, x: str) -> str:
    return f"{'a case' if len(rows) == 1 else 'some cases'} {span(sorted(rows[x]), x)}"


def _cause(reason: Any) -> str:
    """Return the first sentence of a reason's last line, in brackets. A traceback ends with its cause."""
    lines = reason.strip().splitlines() if isinstance(reason, str) else []
    # torch_npu adds a line with the time and the process after the cause.
    if len(lines) > 1 and lines[-1].startswith("[ERROR]"):
        lines = [line for line in lines[:-1] if line.strip()]
    return f" ({re.split(r'[.;] ', lines[-1])[0].rstrip('.')})" if lines else ""


def span(sizes: Sequence[float], x: str, is_open: bool = False) -> str:
    """Return "at 4K elements" or "from 4K to 1M elements", or with `is_open`, "from 4K elements"."""
    first, last = _size(sizes[0]), _size(sizes[-1])
    values = first if is_open or first == last else f"{first} to {last}"
    start = "at" if first == last and not is_open else "from"
    is_plural_noun = x.endswith("s") and "_" not in x
    return f"{start} {values} {x}" if is_plural_noun else f"{start} {title(x)} {values}"


def _size(value: float) -> str:
    for suffix, unit in (("G", 2**30), ("M", 2**20), ("K", 2**10)):
        if value and value % unit == 0:
            return f"{text(value // unit)}{suffix}"
    return text(value)


def factor(ratio: float) -> str:
    """Return a ratio as 1.04×, 1.3× or 11×."""
    return f"{ratio:,.{2 if ratio < 1.1 else 1 if ratio < 9.95 else 0}f}×"


def factors(ratios: pd.Series) -> str:
    return " to ".join(dict.fromkeys([factor(ratios.min()), factor(ratios.max())]))


def tuned(tuning: "Tuning", elsewhere: pd.DataFrame | None = None, x: str | None = None) -> Finding:
    """Say which tiling to use, how sure that is, and how it does on other shapes, in at most five sentences.

    Args:
        tuning: What `pk.tune` returns.
        elsewhere: The table of `pk.compare`, with rows of `tuning.best` on other shapes.
        x: The column of numbers in which those shapes differ.
    """
    # Importing the class would load torch, which other findings do not need.
    if not hasattr(tuning, "tilings"):
        raise ContractError("findings.tuned", "tuning", type(tuning), "expected what pk.tune returns")
    sentences = [source_of(tuning.trials), *_choice(tuning)]
    if elsewhere is not None:
        if x is None:
            raise ContractError("findings.tuned", "x", x, "expected a column of `elsewhere`")
        rows_of("findings.tuned", elsewhere, tuning.best)
        name = "the default tiling" if tuning.best == tuning.default else "the tuned kernel"
        renamed = elsewhere.replace({column: {tuning.best.label: name} for column in ("variant", "baseline")})
        sentences += ["On other shapes,", *win_sentences(renamed, x, name)]
    return Finding(" ".join(sentences))


def _choice(tuning: "Tuning") -> list[str]:
    """Return at most two sentences. They account for the best cell of `plot.tiling_map`."""
    reason = tuning.reason.replace(". Raise", ", so raise")
    if tuning.best == tuning.default:
        first = f"keep the default tiling of {tuning.default.label}"
        first += f" for now, because {reason}." if reason else ", which is the best of those tried."
        leader = tuning.tilings.iloc[0]
        if masked(leader["variant"]) == masked(tuning.default.label) or not leader["speedup"] > 1:
            return [first]
        remedy = ", so tune again" if reason else ""
        looked = f"In the search {leader['variant']} looked {factor(leader['speedup'])} as fast"
        return [first, f"{looked}, but that was not confirmed{remedy}."]
    gain = "works where the default tiling does not"
    if not math.isnan(tuning.speedup):
        interval = f"{factor(tuning.speedup_lo)} to {factor(tuning.speedup_hi)}"
        gain = f"is {factor(tuning.speedup)} as fast as the default tiling ({interval})"
    first = f"use {tuning.best.label}, which {gain}."
    if reason:
        return [first, f"There may be a better one: {reason}."]
    importance = tuning.importance().dropna()
    if len(importance) < 2 or importance.max() < _NOTABLE:
        return [first]
    worst = f"its worst value takes {factor(importance.max())} as long as its best"
    return [first, f"The field {importance.idxmax()} matters most: {worst}."]
