"""How far the fitted timings support a prediction."""

import math
from typing import NamedTuple

from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.calibration import MIN_ROWS, Calibration
from perfkit.ascend.model.costs import settings_of, sizes_of

# A size that is more than this factor outside the timed sizes makes a prediction uncalibrated.
FAR = 4
SHOWN_REASONS = 2


class Support(NamedTuple):
    factor: float
    """The expected error, in each direction."""
    calibrated: bool
    caveat: str


def support_of(plan: Plan, calibration: Calibration) -> Support:
    evidence, wide = calibration.evidence_for(plan), calibration.untimed_factor
    if evidence is None or evidence.rows < MIN_ROWS:
        count = f"only {evidence.rows}" if evidence else "no"
        return _uncalibrated(wide, [f"{count} timing of {plan.kernel} on {plan.chip.family} was fitted"])
    other_code, far, near = [], [], []
    if not evidence.chips and plan.chip.label not in evidence.timed_chips:
        far.append(f"no fitted timing of {plan.kernel} is from {plan.chip.label}")
    for name, size in sizes_of(plan).items():
        timed = evidence.sizes.get(name, [size])
        nearest = type(size)(min(max(size, min(timed)), max(timed)))
        reason = f"{name} is {size}, and the nearest fitted timing has {nearest}"
        if size == nearest:
            continue
        if isinstance(size, bool):
            other_code.append(reason)
        elif _ratio(size, nearest) > FAR:
            far.append(reason)
        else:
            near.append(reason)
    # The vendor's own kernel runs under a core limit. Any other override needs another kernel.
    if any(
        name != "cores" and value != getattr(plan.vendors_tiling, name) for name, value in plan.tiling.items()
    ):
        other_code.append("no kernel with this tiling was timed")
    if other_code:
        return _uncalibrated(max(wide, evidence.factor), other_code + far)
    if far:
        return _uncalibrated(evidence.factor, far)
    near += [
        f"no fitted timing has {setting}" for setting in settings_of(plan) if setting not in evidence.settings
    ]
    return Support(evidence.factor, True, f"Extrapolated: {'; '.join(near[:SHOWN_REASONS])}." if near else "")


def _uncalibrated(factor: float, reasons: list[str]) -> Support:
    return Support(factor, False, f"Uncalibrated: {'; '.join(reasons[:SHOWN_REASONS])}.")


def _ratio(size: float, other: float) -> float:
    """Return the larger size divided by the smaller."""
    return max(size / other, other / size) if size and other else math.inf
