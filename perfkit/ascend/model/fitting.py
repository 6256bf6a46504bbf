"""Fitting one family's constants to timings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.costs import priors_of, settings_of, sizes_of, terms_of
from perfkit.ascend.model.pricing import (
    EVENT,
    EXPOSED,
    HOST,
    NAMES,
    Constants,
    Work,
    stacked,
    timed_us,
    work_of,
)

# The expected log error of one timing under a correct model. Published reruns differ by 6% and 11%.
NOISE = 0.08
# The log error that another machine and harness are assumed to add: a little more than those reruns.
BETWEEN_PUBLISHERS = 0.12
# The estimate of a left-out error is linear, and grows without limit if one timing alone sets a constant.
MAX_LEVERAGE = 0.8
SMALL_STEP = 1e-7


@dataclass(frozen=True, eq=False)
class Timing:
    """A time that someone measured for the vendor's kernel. A user's own timing has no `publisher`."""

    plan: Plan
    timer: str
    time_us: float
    publisher: str | None = None

    @cached_property
    def work(self) -> Work:
        return work_of(self.plan, terms_of(self.plan))

    @cached_property
    def sizes(self) -> dict[str, Any]:
        return sizes_of(self.plan)

    @cached_property
    def settings(self) -> list[str]:
        return settings_of(self.plan)


class Fit(NamedTuple):
    constants: Constants
    left_out_errors: np.ndarray
    """The log error that each timing would have in a fit without that one timing."""


def log_errors_of(timings: Sequence[Timing], constants: Constants) -> np.ndarray:
    predicted_us = [timed_us([(timing.work, constants.values)], timing.timer) for timing in timings]
    return np.log(predicted_us) - np.log([timing.time_us for timing in timings])


def fit(timings: Sequence[Timing], start: Constants) -> Fit:
    """Return the likeliest constants and their ranges. One that no timing decides stays near `start`.

    Each publisher's timings may all be off by one factor, so that many rows from one machine do not outweigh
    a few from others. Each also has its own `event_us`, which depends on how its script records the events.
    For a user's board, `start` is first scaled by one factor, as if it were simply slower.
    """
    work = stacked([timing.work for timing in timings])
    timers = np.array([timing.timer for timing in timings])
    times_us = np.array([timing.time_us for timing in timings])
    is_of_publisher = pd.get_dummies([timing.publisher for timing in timings]).to_numpy(float)
    publishers = is_of_publisher.shape[1]
    event_widths = np.log(priors_of(start.family)["event_us"].factor) * (np.arange(len(NAMES)) == EVENT)
    scales_kernels = work.unit_times_us.sum((0, 1)) > 0
    is_fitted = scales_kernels.copy()
    is_fitted[[EXPOSED, EVENT, HOST]] = True, (timers != "kernel").any(), (timers == "event").any()
    names = [name for name, fitted in zip(NAMES, is_fitted, strict=True) if fitted]
    widths = np.log([priors_of(start.family)[name].factor for name in names])

    def log_errors(values: np.ndarray) -> np.ndarray:
        return np.log(timed_us([(work, values)], timers) / times_us)

    centre = start.values
    if not publishers:
        slower = np.exp(-np.median(log_errors(centre)))
        centre = np.clip(centre * np.where(scales_kernels, slower, 1), *start.limits)

    # The unknowns are steps in standard deviations: the constants', the publishers' and their events'.
    def values_at(steps: np.ndarray) -> np.ndarray:
        log_factors = np.zeros((*steps.shape[:-1], len(NAMES)))
        log_factors[..., is_fitted] = steps[..., : len(names)] * widths
        return centre * np.exp(log_factors)

    def residuals(steps: np.ndarray) -> np.ndarray:
        offsets, events = (part @ is_of_publisher.T for part in np.split(steps[..., len(names) :], 2, -1))
        values = values_at(steps)[..., None, :] * np.exp(events[..., None] * event_widths)
        errors = log_errors(values) + offsets * BETWEEN_PUBLISHERS
        return np.concatenate([errors / NOISE, steps], -1)

    def slopes_at(steps: np.ndarray) -> np.ndarray:
        """Return all finite differences from one call, which is several times faster than SciPy's loop."""
        return (residuals(steps + SMALL_STEP * np.eye(len(steps))) - residuals(steps)).T / SMALL_STEP

    with np.errstate(divide="ignore"):
        least, most = np.log(start.limits / centre)[:, is_fitted] / widths
    unlimited = np.full(2 * publishers, np.inf)
    # The soft_l1 loss limits the effect of one outlier.
    solution = least_squares(
        residuals,
        np.zeros(len(names) + 2 * publishers),
        jac=slopes_at,
        bounds=(np.append(least, -unlimited), np.append(most, unlimited)),
        # The default method stalls when it starts on a bound, as a rescaled constant may.
        method="dogbox",
        loss="soft_l1",
    )
    values = np.clip(values_at(solution.x), *start.limits)
    # The loss flattens the prior of a constant that moved far. Its range must not grow beyond the prior's.
    slopes = solution.jac[: len(timings)]
    step_covariance = np.linalg.inv(slopes.T @ slopes + np.eye(len(solution.x)))
    covariance = step_covariance[: len(names), : len(names)] * np.outer(widths, widths)
    if publishers:
        covariance += np.diag(np.minimum(widths, BETWEEN_PUBLISHERS) ** 2)
    by_name = dict(zip(NAMES, values.tolist(), strict=True))
    rows = {
        name: dict(zip(names, row, strict=True)) for name, row in zip(names, covariance.tolist(), strict=True)
    }
    # A timing's leverage is the share of its error that the fit removes by including it.
    leverages = (slopes @ step_covariance * slopes).sum(1).clip(max=MAX_LEVERAGE)
    return Fit(Constants(start.family, by_name, rows), log_errors(values) / (1 - leverages))
