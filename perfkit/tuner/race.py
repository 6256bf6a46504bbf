"""One race: tilings are timed in the same rounds, and the slow ones are dropped."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perfkit.core.case import Case
from perfkit.core.variant import Variant
from perfkit.measure.rounds import Series
from perfkit.stats.codes import VerdictCode
from perfkit.stats.judging import FALSE_DISCOVERY_RATE, Judgement, judge_paired, judge_unpaired
from perfkit.stats.runs import WALL_DRIFT
from perfkit.stats.samples import MIN_PAIRS, Samples, samples_of
from perfkit.workers.limits import why_too_slow

Timed = dict[Variant, Samples]
"""Some tilings' times, round by round. For several cases, each is the geometric mean over them."""


class Stage(NamedTuple):
    """`least_rounds` are run even past the deadline, and no tiling is dropped before `safe_rounds`."""

    name: str
    least_rounds: int
    safe_rounds: int
    most_rounds: int


DEFAULT = Stage("default", 1, 1, 1)
RACE = Stage("race", 2, 1, 6)
SEMIFINAL = Stage("semifinal", 2, 4, 30)
FINAL = Stage("final", 2, MIN_PAIRS, 100)
# Nine pairs are the fewest whose interval survives one interrupted call.
CONFIRM = Stage("confirm", 9, 200, 200)
# Each race has the leader and this many newcomers, of which some come from anywhere in the space.
NEWCOMERS, EXPLORING = 8, 2
PRECISION, PRECISE_ROUNDS = 0.005, 20
MIN_GAIN, LARGE_GAIN = 1.01, 1.1
# The gain is known well enough once its interval is this share of it.
GAIN_PRECISION = 0.2
# While the waiting hides a large gain, confirming goes on past the deadline for up to this many rounds.
WAITING_ROUNDS = 30
LEAST_UNDISTURBED = 3
# The scheduler can take this long from any call, but seldom from several in a row.
INTERRUPTION_US, SURE_ROUNDS = 10_000, 4
INTERRUPTED = 1.4


def staying_jobs(
    stage: Stage,
    cases: Sequence[Case],
    first: Variant,
    deadline_s: float,
    limit_s: float,
    series: dict[tuple[Case, Variant], Series],
) -> list[tuple[Case, Variant]]:
    """Return the jobs that get another round. `first` stays to the end: the others are scored against it."""
    samples = {
        job: samples_of(job_series.samples_us, job_series.waits_us)
        for job, job_series in series.items()
        if not why_too_slow(min(job_series.samples_us), limit_s)
    }
    timed = {
        variant: mean_over_cases([samples[case, variant] for case in cases])
        for _, variant in samples
        if all((case, variant) in samples for case in cases)
    }
    if not timed:
        return []
    rounds = min(times.rounds for times in timed.values())
    if rounds >= stage.least_rounds:
        is_late = time.perf_counter() > deadline_s
        is_over = _is_confirming_over(timed, is_late) if stage == CONFIRM else is_late
        if is_over:
            return []
    kept = set(timed) if rounds < stage.safe_rounds else _contenders(timed)
    if kept == {first}:
        return []
    return [(case, variant) for case, variant in samples if variant in kept or variant == first]


def mean_over_cases(samples: Sequence[Samples]) -> Samples:
    """Return each round's geometric mean over the cases."""
    rounds = min(case.rounds for case in samples)
    times_us = np.exp(np.log([case.times_us[:rounds] for case in samples]).mean(axis=0))
    shares = np.log([case.least_us[:rounds] / case.times_us[:rounds] for case in samples])
    return Samples(times_us, times_us * np.exp(shares.mean(axis=0)))


def log_times(samples: Samples) -> np.ndarray:
    """Return the logarithms by which a tiling is ranked.

    A disturbed sample is replaced by the median of the others, as far as its waiting allows.
    """
    undisturbed_us = samples.times_us[~samples.is_disturbed]
    if len(undisturbed_us) == 0:
        return np.log(samples.times_us)
    return np.log(np.clip(np.median(undisturbed_us), samples.least_us, samples.times_us))


def levels(logs: dict[Variant, np.ndarray]) -> dict[Variant, float]:
    """Return each tiling's typical log time, less each round's drift, which all tilings together show."""
    longest = max(logs.values(), key=len)
    aligned = np.full((len(logs), len(longest)), np.nan)
    for row, values in zip(aligned, logs.values(), strict=True):
        row[: len(values)] = values - values.min() + longest[: len(values)].min()
    drift = np.array([_typical(column[~np.isnan(column)]) for column in aligned.T])
    return {variant: _typical(_gaps(values, drift)) + np.median(drift) for variant, values in logs.items()}


def _typical(logs: np.ndarray) -> float:
    """Return the mean of the logarithms near the lower quartile. An interruption only ever adds time."""
    return float(logs[logs <= _lower_quartile(logs) + math.log(INTERRUPTED)].mean())


def _lower_quartile(values: np.ndarray) -> float:
    return float(np.sort(values)[(len(values) - 1) // 4])


def _gaps(logs: np.ndarray, other: np.ndarray) -> np.ndarray:
    rounds = min(len(logs), len(other))
    return logs[:rounds] - other[:rounds]


def judge_gain(default: Samples, challenger: Samples) -> Judgement:
    """Judge whether the challenger is faster than the default at all."""
    gain = judge_paired(default, challenger, margin=1)
    undisturbed = [samples.select(~samples.is_disturbed) for samples in (default, challenger)]
    # On a busy machine two threaded tilings are seldom undisturbed in the same round. Their undisturbed
    # samples can still show a gain that is larger than any drift, as those of two runs can.
    is_disturbed = default.is_disturbed[: gain.pairs] | challenger.is_disturbed[: gain.pairs]
    has_few_pairs = (~is_disturbed).sum() < MIN_PAIRS <= gain.pairs
    if has_few_pairs and min(side.rounds for side in undisturbed) >= LEAST_UNDISTURBED:
        unpaired = judge_unpaired(undisturbed[0], undisturbed[1], margin=1, allowance=1 + WALL_DRIFT)
        if unpaired.verdict == "faster" and not unpaired.p_value > FALSE_DISCOVERY_RATE:
            return unpaired._replace(pairs=gain.pairs)
    if gain.verdict == "faster" and gain.p_value > FALSE_DISCOVERY_RATE:
        return gain._replace(verdict="unclear")
    return gain


def _is_confirming_over(timed: Timed, is_late: bool) -> bool:
    """`timed` has the default, and then the tiling that is to beat it."""
    if len(timed) != 2:
        return True
    default, challenger = timed.values()
    gain = judge_gain(default, challenger)
    is_large = gain.speedup > LARGE_GAIN
    if gain.verdict_code == VerdictCode.WAITING:
        is_always_disturbed = bool(default.is_disturbed.all() or challenger.is_disturbed.all())
        return is_late and (not is_large or is_always_disturbed or gain.pairs >= WAITING_ROUNDS)
    is_precise = math.log(gain.speedup_hi / gain.speedup_lo) <= GAIN_PRECISION * abs(math.log(gain.speedup))
    # On a noisy machine, stopping at the deadline would lose such a gain.
    is_proven = gain.verdict == "faster"
    is_large_but_unproven = is_large and not (is_proven and gain.speedup_lo >= math.sqrt(LARGE_GAIN))
    return (is_precise and is_proven) or gain.speedup_hi < MIN_GAIN or (is_late and not is_large_but_unproven)


def _contenders(timed: Timed) -> set[Variant]:
    """Return those not clearly behind: by 4× after one round, 1.4× after two, 1.13× after three, then 2%."""
    fastest = min(map(log_times, timed.values()), key=_typical)
    lead = math.log(1.02 + 3 / len(fastest) ** 3)
    return {variant for variant, samples in timed.items() if not _is_behind(samples, fastest, lead)}


def _is_behind(samples: Samples, fastest: np.ndarray, lead: float) -> bool:
    # A tiling that has waited in every round must be behind even without its waiting.
    logs = np.log(samples.least_us) if samples.is_disturbed.all() else log_times(samples)
    if len(logs) < SURE_ROUNDS and np.exp(logs.min()) - np.exp(fastest.min()) < INTERRUPTION_US:
        return False
    return _lower_quartile(_gaps(logs, fastest)) > lead
