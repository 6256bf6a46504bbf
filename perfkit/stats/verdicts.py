"""Comparing rows that were sampled in the same rounds."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from perfkit.core.results import JOB_COLUMNS, Row, Status, require_columns
from perfkit.errors import ContractError, as_list, require_among, require_real
from perfkit.stats.codes import VerdictCode, with_verdict_reason
from perfkit.stats.contenders import BY_VARIANT, contender_name, find_contender
from perfkit.stats.draws import judge_predicted
from perfkit.stats.judging import Judgement, judge_paired, judgements_table, with_host_time
from perfkit.stats.pairing import Pairing, pairings
from perfkit.stats.samples import require_samples, samples_in, samples_of

MIN_EFFECT = 0.02


def compare(
    results: pd.DataFrame,
    baseline: Any = None,
    min_effect: float = MIN_EFFECT,
    *,
    by: str | Sequence[str] = "variant",
    at: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """Return the results with each row's speed-up over its baseline, an interval and a verdict.

    The verdict is `faster` or `slower` if the whole interval lies beyond `min_effect`, `same` if it lies
    within, and otherwise `unclear`. The more rows a table has, the more evidence each needs. A row that
    cannot be judged, for example because it waited for a core, is `unclear` and says why in `reason`.

    Args:
        results: A results table.
        baseline: A variant, its function or its label. Unset, it is `vendor`, else `reference`, else the
            first variant. With `by`, a value of that column, or a tuple with one for each column. Unset, it
            is then the rows whose value is None, else the first value.
        min_effect: The smallest relative difference that counts.
        by: The column or columns to compare, such as "quant" or "op". The cases must have been interleaved.
        at: The columns in which a row must equal its baseline. Unset, that is the case, or with `by`, the
            variant and the case's other fields.
    """
    require_columns("compare", results, ("variant", "status", "samples_us"))
    by_columns = _checked_by(by, results)
    if at is None:
        require_columns("compare", results, ["case"])
        at_columns = ["case"] if by_columns == BY_VARIANT else None
    else:
        at_columns = as_list(at)
        require_columns("compare", results, at_columns)
        if set(by_columns) <= set(at_columns):
            raise ContractError("compare", "at", at, "expected columns other than the ones that are compared")
    margin = 1 + require_real("compare", "min_effect", min_effect, 0)
    require_samples("compare", "results", results[results["status"] == Status.OK])

    rows = results.to_dict("records")
    for row in rows:
        row["contender"] = contender_name(by_columns, [row[column] for column in by_columns])
    names = list(dict.fromkeys(row["contender"] for row in rows))
    if baseline is not None and rows:
        baseline = find_contender(by_columns, baseline, names)
        require_among("compare", "baseline", baseline, names)
    paired = pairings(rows, by_columns, at_columns, baseline)
    judged = judgements_table(
        [_judge(row, pairing, margin) for row, pairing in zip(rows, paired, strict=True)]
    )

    added: dict[str, Any] = {"baseline": [pairing.baseline for pairing in paired]}
    if by_columns != BY_VARIANT:
        added |= {"contender": [row["contender"] for row in rows], "compared_by": ", ".join(by_columns)}
    added |= {name: values.to_numpy() for name, values in judged.items()}
    added["reason"] = [
        with_verdict_reason(row.get("reason"), code)
        for row, code in zip(rows, judged["verdict_code"], strict=True)
    ]
    # With these, a report can repeat the comparison, even if the baseline's rows are filtered out later.
    added |= {
        "min_effect": float(min_effect),
        "baseline_row": [_job_of(pairing.partner) for pairing in paired],
    }
    if at is not None:
        added["compared_at"] = ", ".join(as_list(at))
    return results.drop(columns=["contender", "compared_by", "compared_at"], errors="ignore").assign(**added)


def _job_of(row: Row | None) -> Row:
    return {name: row[name] for name in JOB_COLUMNS if row and isinstance(row.get(name), str | tuple)}


def _checked_by(by: Any, results: pd.DataFrame) -> list[str]:
    columns = as_list(by)
    if not columns or not all(isinstance(name, str) and name in results for name in columns):
        reason = f"expected one or more of the columns {', '.join(map(str, results.columns))}"
        raise ContractError("compare", "by", by, reason)
    return list(dict.fromkeys(columns))


def _judge(row: Row, pairing: Pairing, margin: float) -> Judgement:
    if row["status"] != Status.OK:
        return Judgement()
    if pairing.partner is None:
        code = VerdictCode.NO_SHARED_ROUNDS if pairing.is_in_other_run else VerdictCode.NO_BASELINE
        return Judgement().withheld(code)
    if row.get("origin") == "predicted":
        return judge_predicted(pairing.partner, row, margin)
    if pairing.partner is row:
        # A baseline always equals itself, so its waits are ignored and it is not counted as a test.
        samples = samples_of(row["samples_us"])
        return judge_paired(samples, samples, margin)._replace(p_value=math.nan)
    judgement = judge_paired(samples_in(pairing.partner), samples_in(row), margin)
    return with_host_time(judgement, pairing.partner, row)
