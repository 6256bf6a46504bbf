"""From two sets of samples to a speed-up, its interval and a verdict."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from perfkit.core.results import Row
from perfkit.stats.codes import VerdictCode
from perfkit.stats.host_time import loses_on_the_host
from perfkit.stats.intervals import CONFIDENCE, Estimate, estimate
from perfkit.stats.samples import MIN_PAIRS, Samples

FALSE_DISCOVERY_RATE = 1 - CONFIDENCE
# Between two runs, a ratio that is this factor beyond the drift needs no rank test.
CERTAIN_FACTOR = 1.5
# Waiting is given as the reason for an unclear verdict if this share of the samples was disturbed.
OFTEN_DISTURBED_SHARE = 0.25
_TRIMMED_SHARE = 0.2


class Judgement(NamedTuple):
    """The columns that a comparison adds to a row. The defaults are for a row with no speed-up."""

    speedup: float = math.nan
    speedup_lo: float = math.nan
    speedup_hi: float = math.nan
    pairs: int = 0
    p_value: float = math.nan
    verdict: str = "unclear"
    verdict_code: str = VerdictCode.NONE

    def withheld(self, code: VerdictCode) -> "Judgement":
        """Return the same speed-up with no verdict, and why."""
        return self._replace(verdict="unclear", p_value=math.nan, verdict_code=code)


def with_host_time(judgement: Judgement, baseline: Row, row: Row) -> Judgement:
    """Withhold a verdict if the side that it does not call slower loses on the host."""
    row_is_favoured = judgement.verdict in ("faster", "same") and loses_on_the_host(row, baseline)
    baseline_is_favoured = judgement.verdict in ("slower", "same") and loses_on_the_host(baseline, row)
    return judgement.withheld(VerdictCode.HOST_TIME) if row_is_favoured or baseline_is_favoured else judgement


def verdict_of(speedup_lo: float, speedup_hi: float, margin: float) -> str:
    """Return what an interval shows, where ratios between 1 / `margin` and `margin` count as the same."""
    if speedup_lo > margin:
        return "faster"
    if speedup_hi < 1 / margin:
        return "slower"
    return "same" if speedup_lo >= 1 / margin and speedup_hi <= margin else "unclear"


def judge_paired(baseline: Samples, other: Samples, margin: float) -> Judgement:
    """Judge the speed-up of `other` over `baseline`, which were sampled in the same rounds."""
    # A variant that used up its budget has only the first rounds.
    pairs = min(baseline.rounds, other.rounds)
    baseline, other = baseline.select(slice(pairs)), other.select(slice(pairs))
    if not (_has_times(baseline) and _has_times(other)):
        return Judgement()
    is_disturbed = baseline.is_disturbed | other.is_disturbed
    if (~is_disturbed).sum() >= MIN_PAIRS:
        baseline, other = baseline.select(~is_disturbed), other.select(~is_disturbed)
    speedup, lo, hi = np.exp(estimate(np.log(baseline.times_us) - np.log(other.times_us)))
    judgement = Judgement(speedup, lo, hi, pairs)
    if pairs < MIN_PAIRS:
        return judgement.withheld(VerdictCode.FEW_SAMPLES)
    # The verdict must hold with and without the time that each side waited for a core.
    lowest = np.log(baseline.least_us) - np.log(other.times_us)
    highest = np.log(baseline.times_us) - np.log(other.least_us)
    bounds = math.exp(estimate(lowest).lo), math.exp(estimate(highest).hi)
    verdict = verdict_of(*bounds, margin)
    judgement = _widened(judgement, verdict, *bounds)
    if verdict == "unclear" and _is_due_to_waiting(verdict_of(lo, hi, margin), is_disturbed):
        judgement = judgement.withheld(VerdictCode.WAITING)
    excess = (lowest if speedup >= 1 else -highest) - math.log(margin)
    return judgement._replace(p_value=_paired_p_value(excess), verdict=verdict)


def judge_unpaired(old: Samples, new: Samples, margin: float, allowance: float) -> Judgement:
    """Judge the speed-up from one run to another, between which times may move by the factor `allowance`."""
    if not (_has_times(old) and _has_times(new)):
        return Judgement()
    old_span, new_span = _span(old.times_us), _span(new.times_us)
    speedup = old_span.median / new_span.median
    lo, hi = old_span.lo / new_span.hi, old_span.hi / new_span.lo
    judgement = Judgement(speedup, lo / allowance, hi * allowance)
    if old.rounds + new.rounds < MIN_PAIRS:
        return judgement.withheld(VerdictCode.FEW_SAMPLES)
    wide_margin = margin * allowance
    lowest, highest = _span(old.least_us).lo / new_span.hi, old_span.hi / _span(new.least_us).lo
    verdict = verdict_of(lowest, highest, wide_margin)
    judgement = _widened(judgement, verdict, lowest / allowance, highest * allowance)
    # A rank test of few samples cannot be significant, however large the change.
    if verdict_of(lowest, highest, wide_margin * CERTAIN_FACTOR) in ("faster", "slower"):
        return judgement._replace(verdict=verdict)
    is_disturbed = max(old.is_disturbed, new.is_disturbed, key=np.mean)
    if verdict == "unclear" and _is_due_to_waiting(verdict_of(lo, hi, wide_margin), is_disturbed):
        judgement = judgement.withheld(VerdictCode.WAITING)
    slow, fast = (old, new) if speedup >= 1 else (new, old)
    one_sided = stats.mannwhitneyu(slow.least_us, fast.times_us * wide_margin, alternative="greater").pvalue
    return judgement._replace(p_value=min(1.0, 2 * one_sided), verdict=verdict)


def judgements_table(judgements: Sequence[Judgement]) -> pd.DataFrame:
    """Return the judgements as a table, corrected for their number.

    `p_value` becomes Benjamini and Hochberg's `q_value`. A `faster` or `slower` verdict becomes `unclear`
    where that is over 0.05.
    """
    table = pd.DataFrame(list(judgements), columns=Judgement._fields).rename(columns={"p_value": "q_value"})
    q_values = table["q_value"].to_numpy(float, copy=True)
    is_test = ~np.isnan(q_values)
    q_values[is_test] = stats.false_discovery_control(q_values[is_test])
    is_doubtful = table["verdict"].isin(["faster", "slower"]) & (q_values > FALSE_DISCOVERY_RATE)
    return table.assign(
        q_value=q_values,
        verdict=table["verdict"].mask(is_doubtful, "unclear"),
        verdict_code=table["verdict_code"].map(str),
    )


def _has_times(samples: Samples) -> bool:
    """Return False for a published time, which has no samples, and for a time of 0 (nothing launched)."""
    return samples.rounds > 0 and bool((samples.times_us > 0).all())


def _widened(judgement: Judgement, verdict: str, lowest: float, highest: float) -> Judgement:
    """Widen for waiting those ends of the interval that decide the verdict."""
    if verdict in ("faster", "same"):
        judgement = judgement._replace(speedup_lo=min(lowest, judgement.speedup_lo))
    if verdict in ("slower", "same"):
        judgement = judgement._replace(speedup_hi=max(highest, judgement.speedup_hi))
    return judgement


def _is_due_to_waiting(verdict_as_measured: str, is_disturbed: np.ndarray) -> bool:
    return verdict_as_measured != "unclear" or bool(is_disturbed.mean() >= OFTEN_DISTURBED_SHARE)


def _paired_p_value(excess: np.ndarray) -> float:
    """Return a two-sided p-value against a centre of at most zero.

    With 10 pairs the sign test's smallest p-value is 0.002, so in a table of 100 rows even a 10× speed-up
    would be `unclear`. A t-test of the trimmed mean has no such limit. The smaller of the two p-values is
    doubled, which is Bonferroni's correction for using two tests.
    """
    by_signs = 2 * stats.binom.sf((excess > 0).sum() - 1, len(excess), 0.5)
    ordered = np.sort(excess)
    cut = int(_TRIMMED_SHARE * len(excess))
    kept = ordered[cut : len(ordered) - cut]
    variance = np.clip(ordered, kept[0], kept[-1]).var() * len(ordered) / (len(kept) * (len(kept) - 1))
    if variance:
        by_mean = 2 * stats.t.sf(kept.mean() / math.sqrt(variance), len(kept) - 1)
    else:
        by_mean = 0.0 if kept[0] > 0 else 1.0
    return min(1.0, 2 * min(by_signs, by_mean))


def _span(samples_us: np.ndarray) -> Estimate:
    """Widen the median's interval to the quartiles, because the machine's speed can change between runs."""
    median, lo, hi = estimate(samples_us)
    lower, upper = np.quantile(samples_us, [0.25, 0.75])
    return Estimate(median, min(lo, lower), max(hi, upper))
