"""Sampling in shuffled rounds, so that drift and order affect every variant alike."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pandas as pd

from perfkit.devices import Device
from perfkit.devices.sampling import CACHE_MODES, Sample, take_sample, warm_up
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
    captured: list[pd.DataFrame] = field(default_factory=list)
    spent_s: float = 0.0
    failure: str = ""

    def add(self, sample: Sample) -> None:
        self.samples_us.append(sample.time_us)
        self.waits_us.append(sample.wait_us)
        if sample.kernels is not None:
            self.captured.append(sample.kernels)
        self.spent_s += sample.spent_s
        self.failure = self.failure or sample.failure


def sample_in_rounds(
    run_block: Callable[[Sequence[Key]], Sequence[Sample]],
    jobs: Sequence[Key],
    effort: Effort,
    seed: int,
    rounds_per_block: Callable[[Sequence[Key]], int] = lambda jobs: 1,
    staying: Callable[[dict[Key, Series]], Collection[Key]] = lambda series: series,
) -> dict[Key, Series]:
    """Sample the jobs in shuffled rounds until `effort` is met. Returns each job's samples.

    Args:
        run_block: Takes one sample of each job in a list, in that order.
        jobs: What to sample.
        effort: When to stop. This is decided between blocks.
        seed: Sets the order within each round.
        rounds_per_block: Gets the jobs that remain. More than one where each block costs a profiler export.
        staying: Picks, from the jobs that could go on, those that do.
    """
    series = {job: Series() for job in jobs}
    active = list(jobs)
    rng = random.Random(seed)
    rounds = 0
    while active and rounds < effort.max_rounds:
        count = min(rounds_per_block(active), effort.max_rounds - rounds)
        order = [job for _ in range(count) for job in rng.sample(active, len(active))]
        for job, sample in zip(order, run_block(order), strict=True):
            series[job].add(sample)
        rounds += count
        active = [job for job in active if not series[job].failure]
        # A slow job goes over its budget, because with fewer pairs no speed-up over it has a verdict.
        if rounds >= min(MIN_PAIRS, effort.min_rounds):
            active = [job for job in active if series[job].spent_s < effort.budget_s]
        active = list(staying({job: series[job] for job in active}))
        if rounds >= effort.min_rounds and all(_is_precise(series[job], effort.precision) for job in active):
            break
    return series


def _is_precise(series: Series, precision: float) -> bool:
    """Return whether the median is known to this fraction, whatever the waiting for a core added to it."""
    samples = samples_of(series.samples_us, series.waits_us)
    interval = estimate(samples.times_us)._replace(lo=estimate(samples.least_us).lo)
    return interval.relative_half_width <= precision


def time_calls(
    calls: Mapping[str, Callable[[], Any]], device: Device, cache: str, effort: Effort
) -> dict[str, list[float]]:
    """Return paired samples, in microseconds, of functions that have no case to check, such as a copy."""
    require_among("time_calls", "cache", cache, CACHE_MODES)
    for call in calls.values():
        warm_up(device, call, effort.budget_s)
    series = sample_in_rounds(
        lambda order: [take_sample(device, calls[label], cache) for label in order],
        list(calls),
        effort,
        seed=0,
    )
    return {label: series[label].samples_us for label in calls}
