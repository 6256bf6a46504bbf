"""From a plan's terms and the constants to a time. The functions take many sets of constants at once."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.costs import FIXED, PIPES, PRIORS, Term, priors_of, roofline_us

Covariance = dict[str, dict[str, float]]

# An array of constants has them in this order, along its last axis.
NAMES = tuple(PRIORS)
EXPOSED, EVENT, HOST = map(NAMES.index, ("exposed", "event_us", "host_us_per_tensor"))
DRAWS = 400


class Work(NamedTuple):
    """All that a kernel's time depends on, apart from the constants. `stacked` makes one of many kernels."""

    unit_times_us: np.ndarray
    """The time that each constant adds to the fixed cost and to each pipe, for a value of 1."""
    steps: Any
    roofline_us: Any
    tensors: Any


def work_of(plan: Plan, terms: Sequence[Term]) -> Work:
    unit_times_us = np.zeros((1 + len(PIPES), len(NAMES)))
    for term in terms:
        unit_times_us[(FIXED, *PIPES).index(term.pipe), NAMES.index(term.constant)] += term.us
    steps = max(1, plan.steps) if plan.pipes_overlap else 1
    return Work(unit_times_us, steps, roofline_us(plan) if plan.block_dim else 0, plan.tensors)


def stacked(works: Sequence[Work]) -> Work:
    return Work(*map(np.array, zip(*works, strict=True)))


def kernel_us(work: Work, values: np.ndarray) -> Any:
    """Return the fixed time, plus the longest pipe's, plus the part of the others that it does not hide."""
    busy_us = np.einsum("...pc,...c->...p", work.unit_times_us, values)
    fixed_us, pipes_us = busy_us[..., 0], busy_us[..., 1:]
    longest_us = pipes_us.max(-1)
    # One step has to pass through all the pipes in turn. Only the other steps can overlap.
    exposed = values[..., EXPOSED] + (1 - values[..., EXPOSED]) / work.steps
    # A model may put HBM traffic on two pipes. They overlap, but cannot together be faster than HBM.
    return fixed_us + np.maximum(longest_us + exposed * (pipes_us.sum(-1) - longest_us), work.roofline_us)


def host_us(work: Work, values: np.ndarray) -> Any:
    """Return the time that the host needs to launch the kernel from Python."""
    return work.tensors * values[..., HOST]


def timed_us(kernels: Sequence[tuple[Work, np.ndarray]], timer: Any) -> Any:
    """Return what a timer shows for one call that launches these kernels, each with its constants."""
    on_device_us = sum(kernel_us(work, values) for work, values in kernels)
    on_host_us = sum(host_us(work, values) for work, values in kernels)
    events_us = np.where(timer == "kernel", 0, kernels[0][1][..., EVENT])
    # In a loop of calls, the host launches the next one while the device runs this one.
    return np.maximum(on_device_us + events_us, np.where(timer == "event", on_host_us, 0))


@dataclass(frozen=True, eq=False)
class Constants:
    """One family's constants, and how far they may be wrong together.

    `covariance` is that of their logarithms. A constant that it lacks has its prior's range.
    """

    family: str
    by_name: Mapping[str, float]
    covariance: Covariance

    @cached_property
    def values(self) -> np.ndarray:
        priors = priors_of(self.family)
        return np.array([self.by_name.get(name, priors[name].value) for name in NAMES], float)

    @cached_property
    def limits(self) -> np.ndarray:
        """The least values, and the greatest."""
        priors = priors_of(self.family)
        return np.array([[priors[name].least, priors[name].most] for name in NAMES]).T

    @cached_property
    def log_covariance(self) -> np.ndarray:
        priors = priors_of(self.family)
        rows = {name: {name: np.log(priors[name].factor) ** 2} for name in NAMES} | self.covariance
        return np.array([[rows[name].get(other, 0) for other in NAMES] for name in NAMES])

    @cached_property
    def draws(self) -> np.ndarray:
        """`DRAWS` likely sets of constants. They are the same in every process."""
        variances, axes = np.linalg.eigh(self.log_covariance)
        root = axes * np.sqrt(variances.clip(0)) @ axes.T
        steps = np.column_stack([normal_draws(f"{self.family} {name}") for name in NAMES])
        return np.clip(self.values * np.exp(steps @ root), *self.limits)


@cache
def normal_draws(name: str) -> np.ndarray:
    """Return evenly spaced quantiles of a normal distribution, in an order that depends only on the name."""
    quantiles = ndtri((np.arange(DRAWS) + 0.5) / DRAWS)
    return np.random.RandomState(zlib.crc32(name.encode())).permutation(quantiles)
