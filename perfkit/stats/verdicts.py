"""Speed-ups and verdicts from paired samples."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from perfkit.errors import ContractError, as_list, require_among, require_real
from perfkit.kernels import Variant
from perfkit.privacy import anonymous_if_path
from perfkit.results import Status, require_columns
from perfkit.stats.intervals import CONFIDENCE, estimate

MIN_PAIRS = 7
FALSE_DISCOVERY_RATE = 1 - CONFIDENCE
_TRIMMED = 0.2
_DEFAULT_BASELINES = ("vendor", "reference")
_MEASURED_ALIKE = ("device", "cache", "origin")
_NO_VERDICT = {
    "speedup": math.nan,
    "speedup_lo": math.nan,
    "speedup_hi": math.nan,
    "pairs": 0,
    "p_value": math.nan,
    "verdict": "unclear",
}


def compare(
    results: pd.DataFrame,
    baseline: str | Variant | None = None,
    min_effect: float = 0.02,
    *,
    at: str | Sequence[str] = "case",
) -> pd.DataFrame:
    """The results, with each row's speed-up over its case's baseline, an interval and a verdict.

    The verdict is `faster` or `slower` if the whole interval lies beyond `min_effect`, `same` if it lies
    within, and otherwise `unclear`. The more rows a table has, the more evidence each needs, so that at most
    5% of its `faster` and `slower` verdicts are expected to be false.
    `baseline=None` takes `vendor`, else `reference`, else the first timed.
    To compare interleaved cases, give their rows distinct `variant` labels and name in `at` what they share.
    """
    shared = as_list(at)
    require_columns("compare", results, (*shared, "variant", "status", "samples_us"))
    margin = 1 + require_real("compare", "min_effect", min_effect, 0)
    label = baseline.label if isinstance(baseline, Variant) else baseline
    if isinstance(label, str) and label not in set(results["variant"]):
        label = anonymous_if_path(label)
    if label is not None and len(results):
        require_among("compare", "baseline", label, list(results["variant"].unique()))
    added: list[dict[str, Any]] = [{"baseline": label, **_NO_VERDICT} for _ in range(len(results))]
    numbered = results.reset_index(drop=True)
    timed = numbered[numbered["status"] == Status.OK]
    require_samples("compare", "results", timed)
    point = [*shared, *(name for name in _MEASURED_ALIKE if name in results and name not in shared)]
    for _, alike in timed.groupby(point, sort=False, dropna=False):
        # Samples are paired only if they come from the same rounds.
        for _, rows in alike.groupby("run", dropna=False) if "run" in alike else [(None, alike)]:
            samples_us = dict(zip(rows["variant"], rows["samples_us"], strict=True))
            if len(samples_us) < len(rows):
                reason = "expected each variant label once at this point"
                raise ContractError("compare", "results", rows[shared].iloc[0].to_dict(), reason)
            against = label or _default_baseline(list(samples_us), list(alike["variant"]))
            for number, row in rows.iterrows():
                added[number]["baseline"] = against
                if against in samples_us and row.get("origin") == "predicted":
                    added[number] |= _judge_predicted(rows[rows["variant"] == against].iloc[0], row, margin)
                elif against in samples_us:
                    added[number] |= _judge(samples_us[against], row["samples_us"], margin)
                if row["variant"] == against:
                    added[number]["p_value"] = math.nan
    columns = without_false_discoveries(pd.DataFrame(added, columns=["baseline", *_NO_VERDICT]))
    return results.assign(**{name: values.to_numpy() for name, values in columns.items()})


def require_samples(op: str, argument: str, timed: pd.DataFrame) -> None:
    for samples in timed["samples_us"]:
        if not isinstance(samples, list | tuple | np.ndarray):
            reason = "expected a list in samples_us; a CSV file turns it into text, and a store keeps it"
            raise ContractError(op, argument, type(samples), reason)


def without_false_discoveries(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Turn `p_value` into Benjamini and Hochberg's `q_value`, and withdraw verdicts that it cannot bear."""
    p_values = verdicts["p_value"].to_numpy(float)
    q_values, is_test = np.full(len(verdicts), np.nan), ~np.isnan(p_values)
    q_values[is_test] = stats.false_discovery_control(p_values[is_test])
    is_doubtful = verdicts["verdict"].isin(["faster", "slower"]) & (q_values > FALSE_DISCOVERY_RATE)
    return verdicts.assign(p_value=q_values, verdict=verdicts["verdict"].mask(is_doubtful, "unclear")).rename(
        columns={"p_value": "q_value"}
    )


def _default_baseline(in_run: list[str], in_any_run: list[str]) -> str:
    """A variant swept alone has no partner. It must not become its own baseline and read as `same`."""
    labels = in_run if len(in_run) > 1 else in_any_run
    return next(label for label in (*_DEFAULT_BASELINES, *labels) if label in labels)


def _judge(baseline_us: list[float], own_us: list[float], margin: float) -> dict[str, Any]:
    # A variant that used up its budget has only the first rounds.
    pairs = min(len(baseline_us), len(own_us))
    if pairs == 0:
        # A published time is one number, with nothing to judge it by.
        return {}
    log_ratios = np.log(baseline_us[:pairs]) - np.log(own_us[:pairs])
    speedup, lo, hi = np.exp(estimate(log_ratios))
    judged = {"speedup": speedup, "speedup_lo": lo, "speedup_hi": hi, "pairs": pairs}
    if pairs < MIN_PAIRS:
        return judged
    excess = log_ratios * (1 if speedup >= 1 else -1) - math.log(margin)
    return judged | {"p_value": _p_value(excess), "verdict": verdict_of(lo, hi, margin)}


def _p_value(excess: np.ndarray) -> float:
    """Two-sided, against a centre of at most zero. The sign test is the one that the interval inverts.

    Ten signs can never say less than 0.002, which would lose a lone tenfold win in a table of a hundred. So
    where the signs are significant, a t-test of the trimmed mean, which outliers do not move, may say less.
    """
    by_signs = min(1.0, 2 * stats.binom.sf((excess > 0).sum() - 1, len(excess), 0.5))
    if by_signs > FALSE_DISCOVERY_RATE:
        return by_signs
    ordered, cut = np.sort(excess), int(_TRIMMED * len(excess))
    kept = ordered[cut : len(ordered) - cut]
    variance = np.clip(ordered, kept[0], kept[-1]).var() * len(ordered) / (len(kept) * (len(kept) - 1))
    return (
        min(by_signs, 2 * stats.t.sf(kept.mean() / math.sqrt(variance), len(kept) - 1)) if variance else 0.0
    )


def _judge_predicted(baseline: pd.Series, own: pd.Series, margin: float) -> dict[str, Any]:
    """Predictions have no samples. Overlapping intervals allow either order, so they give `unclear`."""
    if own["variant"] == baseline["variant"]:
        return {"speedup": 1.0, "speedup_lo": 1.0, "speedup_hi": 1.0, "verdict": "same"}
    lo, hi = baseline["time_lo_us"] / own["time_hi_us"], baseline["time_hi_us"] / own["time_lo_us"]
    speedup = baseline["time_us"] / own["time_us"]
    return {"speedup": speedup, "speedup_lo": lo, "speedup_hi": hi, "verdict": verdict_of(lo, hi, margin)}


def verdict_of(speedup_lo: float, speedup_hi: float, margin: float) -> str:
    if speedup_lo > margin:
        return "faster"
    if speedup_hi < 1 / margin:
        return "slower"
    return "same" if speedup_lo >= 1 / margin and speedup_hi <= margin else "unclear"
