"""Sampling in shuffled rounds, so that drift and order affect every variant alike."""

import random
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from perfkit.bench.intervals import estimate
from perfkit.devices import Device
from perfkit.errors import require_among, require_integer, require_real

Key = TypeVar("Key")

CACHE_MODES = ("cold", "warm")
WARM_UP_CALLS = 5
# Warm-up goes on while calls still get this much faster than any before.
STILL_SPEEDING_UP = 0.8
# Intel's OpenMP spins for 0.2 s.
LONGEST_SPIN_S, IDLE_SPELL_S = 0.25, 0.001


@dataclass(frozen=True)
class Effort:
    """When sampling stops, for each case.

    It stops when every median is known to ± `precision`, though not before `min_rounds` nor after
    `max_rounds`. A variant leaves early once it has used `budget_s`, and is skipped if one call would.
    One that gives no answer for `timeout_s`, compiling included, fails. Unset, that is 60 s or 12 budgets.
    """

    budget_s: float = 5.0
    precision: float = 0.01
    min_rounds: int = 10
    max_rounds: int = 200
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        require_real("Effort", "budget_s", self.budget_s, 0)
        require_real("Effort", "precision", self.precision, 0)
        require_integer("Effort", "max_rounds", self.max_rounds, 1)
        require_integer("Effort", "min_rounds", self.min_rounds, 1)
        if self.timeout_s is not None:
            require_real("Effort", "timeout_s", self.timeout_s, 0.001)

    @property
    def step_timeout_s(self) -> float:
        return self.timeout_s or max(60, 12 * self.budget_s)


class Sample(NamedTuple):
    """One call's time or why it has none, the wall time it cost in all, and its kernels if captured."""

    time_us: float
    spent_s: float
    failure: str = ""
    kernels: pd.DataFrame | None = None


@dataclass
class Series:
    """A variant's samples. Sample i is from round i, which is what pairs it with other variants'."""

    samples_us: list[float] = field(default_factory=list)
    captured: list[pd.DataFrame] = field(default_factory=list)
    spent_s: float = 0.0
    failure: str = ""

    def add(self, sample: Sample) -> None:
        self.samples_us.append(sample.time_us)
        self.captured += [] if sample.kernels is None else [sample.kernels]
        self.spent_s, self.failure = self.spent_s + sample.spent_s, self.failure or sample.failure


def sample_in_rounds(
    run_block: Callable[[Sequence[Key]], Sequence[Sample]],
    jobs: Sequence[Key],
    effort: Effort,
    seed: int,
    rounds_per_block: int = 1,
    staying: Callable[[dict[Key, Series]], Collection[Key]] = lambda series: series,
) -> dict[Key, Series]:
    """Stopping is decided between blocks. A block has several rounds where each costs a profiler export.

    `staying` picks, from the jobs that could go on, those that do.
    """
    series, active, rng, rounds = {job: Series() for job in jobs}, list(jobs), random.Random(seed), 0
    while active and rounds < effort.max_rounds:
        count = min(rounds_per_block, effort.max_rounds - rounds)
        order = [job for _ in range(count) for job in rng.sample(active, len(active))]
        for job, sample in zip(order, run_block(order), strict=True):
            series[job].add(sample)
        rounds += count
        active = [job for job in active if not series[job].failure and series[job].spent_s < effort.budget_s]
        active = list(staying({job: series[job] for job in active}))
        widths = (estimate(series[job].samples_us).relative_half_width for job in active)
        if rounds >= effort.min_rounds and all(width <= effort.precision for width in widths):
            break
    return series


def let_threads_rest() -> None:
    """Wait until this process is idle. OpenMP's threads spin after their work, on cores others need."""
    deadline_s = time.perf_counter() + LONGEST_SPIN_S
    while time.perf_counter() < deadline_s:
        before_s = time.process_time()
        time.sleep(IDLE_SPELL_S)
        if time.process_time() - before_s < IDLE_SPELL_S / 4:
            return


def prepare_cache(device: Device, call: Callable[[], Any], cache: str) -> None:
    # Warm means warm from this call, not from whichever variant happened to run before it.
    (device.flush_cache if cache == "cold" else call)()


def take_sample(device: Device, call: Callable[[], Any], cache: str) -> Sample:
    start_s = time.perf_counter()
    prepare_cache(device, call, cache)
    return Sample(device.time_us(call), time.perf_counter() - start_s)


def warm_up(device: Device, call: Callable[[], Any], budget_s: float) -> float:
    """Call until the time stops falling, since a compiler may need several calls. Returns the last, in µs."""
    times_us = [device.time_us(call)]
    while True:
        times_us.append(device.time_us(call))
        settled = times_us[-1] > STILL_SPEEDING_UP * min(times_us[:-1])
        if settled and (len(times_us) >= WARM_UP_CALLS or sum(times_us) > budget_s * 1e6 / 2):
            return times_us[-1]


def time_calls(
    calls: Mapping[str, Callable[[], Any]], device: Device, cache: str, effort: Effort
) -> dict[str, list[float]]:
    """Paired samples, in microseconds, of plain functions: yardsticks that have no case to check."""
    require_among("time_calls", "cache", cache, CACHE_MODES)
    for call in calls.values():
        warm_up(device, call, effort.budget_s)
    series = sample_in_rounds(
        lambda order: [take_sample(device, calls[label], cache) for label in order],
        list(calls),
        effort,
        seed=0,
    )
    return {label: own.samples_us for label, own in series.items()}
