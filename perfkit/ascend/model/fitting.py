"""Fitting the model's constants to timings, and estimating its error on timings that it has not seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import least_squares

from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.costs import FIXED, PIPES, PRIORS, terms_of, total_us

Constants = Mapping[str, float]

NAMES = tuple(PRIORS)
EXPOSED = NAMES.index("exposed")
# The expected log error of one timing under a correct model. Published reruns differ by 6% and 11%.
NOISE = 0.08
# The estimate of a left-out error is linear, and grows without limit if one timing alone sets a constant.
MAX_LEVERAGE = 0.8


@dataclass(frozen=True, eq=False)
class Timing:
    """A time that someone measured for the vendor's kernel."""

    plan: Plan
    timer: str
    time_us: float

    @cached_property
    def unit_times_us(self) -> np.ndarray:
        """The time that each constant adds to the fixed cost and to each pipe, for a value of 1."""
        unit_times_us = np.zeros((1 + len(PIPES), len(NAMES)))
        for term in terms_of(self.plan, self.timer):
            unit_times_us[(FIXED, *PIPES).index(term.pipe), NAMES.index(term.constant)] += term.us
        return unit_times_us


def fit(timings: Sequence[Timing], start: Constants, rescale: bool) -> tuple[dict[str, float], np.ndarray]:
    """Return the likeliest constants, and the log error that each timing would have in a fit without it.

    A constant that the timings say little about stays near `start`. `rescale` first multiplies all the
    constants that the timings use by one common factor, which suits a board that is simply slower.
    """
    unit_times_us = np.stack([timing.unit_times_us for timing in timings])
    times_us = np.array([timing.time_us for timing in timings])
    overlapping = np.array([timing.plan.pipes_overlap for timing in timings])
    centre, widths = np.log([[start[name], PRIORS[name].factor] for name in NAMES]).T
    with np.errstate(divide="ignore"):
        least, most = np.log([[PRIORS[name].least, PRIORS[name].most] for name in NAMES]).T

    def log_errors(log_constants: np.ndarray) -> np.ndarray:
        constants = np.exp(log_constants)
        busy_us = unit_times_us @ constants
        exposed = np.where(overlapping, constants[EXPOSED], 1)
        return np.log(total_us(busy_us[:, 0], busy_us[:, 1:], exposed) / times_us)

    if rescale:
        shift = np.where(unit_times_us.any((0, 1)), np.median(log_errors(centre)), 0)
        centre = np.clip(centre - shift, least, most)
    # The soft_l1 loss limits the effect of one outlier.
    solution = least_squares(
        lambda steps: np.append(log_errors(centre + steps * widths) / NOISE, steps),
        np.zeros(len(NAMES)),
        bounds=((least - centre) / widths, (most - centre) / widths),
        # The default method stalls when it starts on a bound, as a rescaled constant may.
        method="dogbox",
        loss="soft_l1",
    )
    best = np.clip(centre + solution.x * widths, least, most)
    # A timing's leverage is the share of its error that the fit removes by including it.
    leverages = np.square(np.linalg.qr(solution.jac)[0][: len(timings)]).sum(1).clip(max=MAX_LEVERAGE)
    return dict(zip(NAMES, np.exp(best).tolist(), strict=True)), log_errors(best) / (1 - leverages)
