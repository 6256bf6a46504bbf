"""Sampling in shuffled rounds, so that drift and order affect every variant alike."""

import math
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from perfkit.devices import Device
from perfkit.devices.markers import Kernels
from perfkit.devices.sampling import CACHE_MODES, Sample, take_device_sample, warm_up
from perfkit.errors import require_among
from perfkit.stats.intervals import estimate
from perfkit.stats.samples import MIN_PAIRS, samples_of
from perfkit.workers.settings import Effort

Key = TypeVar("Key")


@dataclass
class Series:
    """A variant's samples. Sample i is from round i, which is what pairs it with other variants'."""

    samples_us: list[float] = field(default_factory=list)
    waits_us: list[float] = field(default_factory=list)
    captured: list[Kernels] = field(default_factory=list)
    spent_s: float = 0.0
    failure: str = ""

    def add(self, sample: Sample) -> None:
        self.failure = self.failure or sample.failure
        if self.failure:
            return
        self.samples_us.append(sample.time_us)
        self.waits_us.append(sample.wait_us)
        if sample.kernels is not None:
            self.captured.append(sample.kernels)
        self.spent_s += sample.spent_s


class Rounds(Generic[Key]):
    """Jobs that are sampled in the same rounds. Whether to go on is decided after each block of rounds.

    Args:
        jobs: What to sample, each with an estimate of one sample's cost in seconds.
        effort: When to stop.
        seed: Sets the order within each round.
        staying: Picks, from the jobs that could go on, those that do.
    """

    def __init__(
        self,
        jobs: Mapping[Key, float],
        effort: Effort,
        seed: int,
        staying: Callable[[dict[Key, Series]], Collection[Key]] = lambda series: series,
    ) -> None:
        self.series = {job: Series() for job in jobs}
        self.active = list(jobs)
        self.done = 0
        self._costs_s, self._effort, self._staying = jobs, effort, staying
        self._rng = random.Random(seed)

    def next_block(self, rounds: int) -> list[Key]:
        """Return the order of the samples of up to this many rounds. A slow job is in the first ones only."""
        rounds = min(rounds, self._effort.max_rounds - self.done)
        limits = {job: self._rounds_left(job) for job in self.active}
        shuffled = [self._rng.sample(self.active, len(self.active)) for _ in range(rounds)]
        return [job for number, order in enumerate(shuffled) for job in order if number < limits[job]]

    def add(self, order: Sequence[Key], samples: Sequence[Sample]) -> None:
        for job, sample in zip(order, samples, strict=True):
            self.series[job].add(sample)
        self.done = max(len(series.samples_us) for series in self.series.values())
        able = {
            job: series
            for job, series in self.series.items()
            if job in self.active and not series.failure
            if len(series.samples_us) == self.done and self._rounds_left(job) > 0
        }
        self.active = list(self._staying(able))
        is_precise = self.done >= self._effort.min_rounds and all(
            _is_precise(self.series[job], self._effort.precision) for job in self.active
        )
        if is_precise or self.done >= self._effort.max_rounds:
            self.active = []

    def _rounds_left(self, job: Key) -> float:
        """Return how many more rounds fit in the job's budget."""
        series = self.series[job]
        cost_s = series.spent_s / len(series.samples_us) if series.samples_us else self._costs_s[job]
        left_s = self._effort.budget_s - series.spent_s
        # A slow job goes over its budget, because with fewer pairs no speed-up over it has a verdict.
        least = min(MIN_PAIRS, self._effort.min_rounds) - self.done
        return max(least, left_s / cost_s if cost_s else math.inf)


def sample_in_rounds(
    run_block: Callable[[Sequence[Key]], Sequence[Sample]],
    groups: Sequence[Rounds[Key]],
    rounds_per_block: Callable[[int], int] = lambda done: 1,
) -> None:
    """Sample until every group is finished.

    Args:
        run_block: Takes one sample of each job in a list, in that order.
        groups: A block has rounds of each group in turn, so that one capture can serve them all.
        rounds_per_block: Gets the number of rounds that a group has done.
    """
    while unfinished := [group for group in groups if group.active]:
        orders = [group.next_block(rounds_per_block(group.done)) for group in unfinished]
        samples = iter(run_block([job for order in orders for job in order]))
        for group, order in zip(unfinished, orders, strict=True):
            group.add(order, [next(samples) for _ in order])


def _is_precise(series: Series, precision: float) -> bool:
    """Return whether the median is known to this fraction, whatever the waiting for a core added to it."""
    samples = samples_of(series.samples_us, series.waits_us)
    interval = estimate(samples.times_us)._replace(lo=estimate(samples.least_us).lo)
    return interval.relative_half_width <= precision


def time_calls(
    calls: Mapping[str, Callable[[], Any]], device: Device, cache: str, effort: Effort
) -> dict[str, list[float]]:
    """Return paired samples, in microseconds, of functions that have no case to check."""
    require_among("time_calls", "cache", cache, CACHE_MODES)
    for call in calls.values():
        warm_up(device, call, effort.budget_s)
    rounds = Rounds(dict.fromkeys(calls, 0.0), effort, seed=0)
    sample_in_rounds(lambda order: [take_device_sample(device, calls[key], cache) for key in order], [rounds])
    return {label: series.samples_us for label, series in rounds.series.items()}
