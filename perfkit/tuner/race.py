"""One race: tilings are timed in the same rounds, and those that fall behind leave."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perfkit.kernels import Variant
from perfkit.measure.rounds import Series
from perfkit.specs import Case
from perfkit.stats.intervals import estimate
from perfkit.stats.verdicts import MIN_PAIRS
from perfkit.workers.limits import why_too_slow

Timed = dict[Variant, np.ndarray]
"""The logarithms of some tilings' times, round by round."""


class Stage(NamedTuple):
    """`least_rounds` are run even past the deadline, and nobody leaves before `safe_rounds`."""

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
PRECISION, PRECISE_ROUNDS = 0.005, 20
LARGE_GAIN = 1.1
# The gain is known well enough once its interval is this share of it.
GAIN_PRECISION = 0.2
# The scheduler can take this long from any call, but seldom from several in a row.
INTERRUPTION_US, SURE_ROUNDS = 10_000, 4
DISTURBED = 1.4


def staying_jobs(
    stage: Stage,
    cases: Sequence[Case],
    first: Variant,
    deadline_s: float,
    limit_s: float,
    series: dict[tuple[Case, Variant], Series],
) -> list[tuple[Case, Variant]]:
    """The jobs that get another round. `first` stays to the end, since the others are scored against it."""
    series = {job: own for job, own in series.items() if not why_too_slow(min(own.samples_us), limit_s)}
    timed = {
        variant: log_means([series[case, variant].samples_us for case in cases])
        for _, variant in series
        if all((case, variant) in series for case in cases)
    }
    rounds = min(map(len, timed.values()), default=0)
    if not timed:
        return []
    if rounds >= stage.least_rounds:
        is_late = time.perf_counter() > deadline_s
        if _is_confirmed(timed, is_late) if stage == CONFIRM else is_late:
            return []
    kept = set(timed) if rounds < stage.safe_rounds else _contenders(timed)
    return [job for job in series if job[1] in {*kept, first} and kept != {first}]


def log_means(samples_us: Sequence[Sequence[float]]) -> np.ndarray:
    """For each round, the logarithm of the geometric mean over the cases."""
    rounds = min(map(len, samples_us))
    return np.log([own[:rounds] for own in samples_us]).mean(axis=0)


def levels(timed: Timed) -> dict[Variant, float]:
    """Each tiling's typical value once every round's drift is taken out, which the whole field shows."""
    longest = max(timed.values(), key=len)
    unlevelled = np.full((len(timed), len(longest)), np.nan)
    for row, own in zip(unlevelled, timed.values(), strict=True):
        row[: len(own)] = own - own.min() + longest[: len(own)].min()
    drift = np.array([_undisturbed(column[~np.isnan(column)]) for column in unlevelled.T])
    return {one: _undisturbed(gaps(own, drift)) + np.median(drift) for one, own in timed.items()}


def _undisturbed(values: np.ndarray) -> float:
    """The mean of the logarithms near the lower quartile. An interruption only ever adds time."""
    return float(values[values <= _lower_quartile(values) + math.log(DISTURBED)].mean())


def _lower_quartile(values: np.ndarray) -> float:
    return float(np.sort(values)[(len(values) - 1) // 4])


def gaps(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    rounds = min(len(own), len(other))
    return own[:rounds] - other[:rounds]


def _is_confirmed(timed: Timed, is_late: bool) -> bool:
    if len(timed) != 2:
        return True
    gain, least, most = estimate(gaps(*timed.values()))
    # On a noisy machine, stopping at the deadline would throw such a gain away.
    is_large_but_unproven = gain > math.log(LARGE_GAIN) and least < math.log(LARGE_GAIN) / 2
    return most - least <= GAIN_PRECISION * abs(gain) or (is_late and not is_large_but_unproven)


def _contenders(timed: Timed) -> set[Variant]:
    """Those not clearly behind: by 4× after one round, 1.4× after two, 1.13× after three, down to 2%."""
    fastest = min(timed.values(), key=_undisturbed)
    lead = math.log(1.02 + 3 / len(fastest) ** 3)
    return {one for one, own in timed.items() if not _is_behind(own, fastest, lead)}


def _is_behind(own: np.ndarray, fastest: np.ndarray, lead: float) -> bool:
    if len(own) < SURE_ROUNDS and np.exp(own.min()) - np.exp(fastest.min()) < INTERRUPTION_US:
        return False
    return _lower_quartile(gaps(own, fastest)) > lead
