"""How far the fitted timings support a prediction."""

import math
from functools import partial
from typing import NamedTuple

from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.calibration import MIN_ROWS, Calibration, Evidence
from perfkit.ascend.model.costs import settings_of, sizes_of

# A size that is more than this factor from every timed size makes a prediction uncalibrated.
FAR = 4
SHOWN_REASONS = 2


class Support(NamedTuple):
    factor: float
    """The expected error, in each direction."""
    calibrated: bool
    caveat: str


def support_of(plan: Plan, calibration: Calibration) -> Support:
    evidence = calibration.evidence_for(plan)
    uncalibrated_factor = max(calibration.uncalibrated_factor, _kernels_factor(plan, calibration))
    if evidence is None or evidence.rows < MIN_ROWS:
        rows = evidence.rows if evidence else 0
        count = {0: "is no timing", 1: "is only 1 timing"}.get(rows, f"are only {rows} timings")
        caveat = f"Uncalibrated: there {count} of {plan.kernel} on {plan.chip.family}."
        return Support(uncalibrated_factor, False, caveat)
    far, near = _differences(plan, evidence)
    reasons = "; ".join((far or near)[:SHOWN_REASONS])
    if far:
        return Support(uncalibrated_factor, False, f"Uncalibrated: {reasons}.")
    return Support(evidence.factor, True, f"Extrapolated: {reasons}." if near else "")


def _kernels_factor(plan: Plan, calibration: Calibration) -> float:
    """Return the kernel's own left-out error: on the chip's family, or else on another family."""
    factors = {
        family: kernels[plan.kernel].factor
        for family, kernels in calibration.evidence.items()
        if plan.kernel in kernels
    }
    return factors.get(plan.chip.family, max(factors.values(), default=1))


def _differences(plan: Plan, evidence: Evidence) -> tuple[list[str], list[str]]:
    """Return the large ways in which a plan differs from the timed plans, and the small ones."""
    far, near = [], []
    if not evidence.chips and plan.chip.label not in evidence.timed_chips:
        far.append(f"no fitted timing of {plan.kernel} is from {plan.chip.label}")
    for name, size in sizes_of(plan).items():
        timed = evidence.sizes.get(name, [size])
        nearest = type(size)(min(timed, key=partial(_ratio, size)))
        reason = f"{name} is {size}, and the nearest fitted timing has {nearest}"
        if _ratio(size, nearest) > FAR:
            far.append(reason)
        elif not min(timed) <= size <= max(timed):
            near.append(reason)
    # The vendor's own kernel runs under a core limit. Any other override needs another kernel.
    if any(
        name != "cores" and value != getattr(plan.vendors_tiling, name) for name, value in plan.tiling.items()
    ):
        far.append("no kernel with this tiling was timed")
    untimed = [setting for setting in settings_of(plan) if setting not in evidence.settings]
    return far, near + [f"no fitted timing has {setting}" for setting in untimed]


def _ratio(size: float, other: float) -> float:
    """Return the larger size divided by the smaller. It is infinite for 0, or for a switch that differs."""
    if size == other:
        return 1
    return max(size / other, other / size) if size and other else math.inf
