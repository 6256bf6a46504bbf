"""Draws of the error that the model has with any constants. In a pair, only like sides share it."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.costs import sizes_of
from perfkit.ascend.model.pricing import DRAWS, normal_draws
from perfkit.stats.draws import COVERAGE, middle_of

# The standard deviations from the middle of an interval to its end.
HALF_WIDTH = ndtri((1 + COVERAGE) / 2)


class OwnErrors(NamedTuple):
    """A factor on the time for each draw."""

    of_shape: np.ndarray = np.ones(DRAWS)
    of_kernel: np.ndarray = np.ones(DRAWS)


def own_errors(plan: Plan, drawn_us: np.ndarray, factor: float, shape_factor: float) -> OwnErrors:
    """Return the errors for `drawn_us`, which are a plan's times under the draws of the constants.

    Left-out timings are off by `factor`. Of that, `shape_factor` depends on the shape. What neither it nor
    the constants explain is the kernel's own error, which all its shapes share.
    """
    if not plan.block_dim:
        return OwnErrors()
    lo_us, hi_us = middle_of(drawn_us)
    of_constants = math.log(hi_us / lo_us) / 2
    of_shape = math.log(min(factor, shape_factor))
    of_kernel = math.sqrt(max(0, math.log(factor) ** 2 - of_constants**2 - of_shape**2))
    name = f"{plan.chip.family} {plan.kernel}"
    return OwnErrors(
        np.exp(of_shape / HALF_WIDTH * _shape_draws(name, plan)),
        np.exp(of_kernel / HALF_WIDTH * normal_draws(name)),
    )


def _shape_draws(name: str, plan: Plan) -> np.ndarray:
    """Return normal draws that change smoothly with a plan's sizes.

    Each draw is a wave over the logarithms of the sizes, with a random direction. Draws for sizes that are
    10% apart are nearly equal. At 2× their correlation is 0.6, and at 4× it is 0.14. That scale is assumed.
    """
    sizes = sizes_of(plan).items()
    phases = sum(normal_draws(f"{name} {quantity}") * math.log2(1 + size) for quantity, size in sizes)
    cosines, sines = (normal_draws(f"{name} {part}") for part in ("cosine", "sine"))
    return np.asarray(cosines * np.cos(phases) + sines * np.sin(phases))
