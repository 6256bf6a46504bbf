"""The time that the vendor's kernel should take on a chip. It is a model's output, and nothing is run."""

import math
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from perfkit import chips
from perfkit.ascend.model import display
from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.calibration import UNFITTED, WIDE, Calibration, Evidence
from perfkit.ascend.model.costs import (
    FIXED,
    HEAD_ROWS,
    PIPES,
    TIMERS,
    overlaps,
    roofline_us,
    settings_of,
    sizes_of,
    terms_of,
    total_us,
)
from perfkit.ascend.model.plan import DEFAULT_SOC, plan, vendor_variant
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.case_data import case_columns
from perfkit.core.results import ReasonCode, Status, results_table
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, Unavailable, as_list, require_among
from perfkit.operators.polar.case import Polar

GivenCalibration = Calibration | str | os.PathLike[str] | None

MIN_ROWS = 3
# Beyond this factor from the fitted range, a prediction counts as uncalibrated.
FAR = 4
# The log error that each doubling beyond the fitted range is assumed to add.
DRIFT = 0.15
# The log error that another machine and harness are assumed to add to a fit of published timings. Too few
# sources overlap to estimate it, so it is a little more than published reruns differ by: 6% and 11%.
BETWEEN_SOURCES = 0.12
SHOWN_REASONS = 2
_PLAN_COLUMNS = ("block_dim", "idle_cores", "workspace_bytes")
_ADDED_COLUMNS = ("calibration", "bound", *(f"{name}_us" for name in (FIXED, *PIPES)), *_PLAN_COLUMNS)


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """`time_us` with an interval meant to hold about 80% of real timings.

    `pipes` has each pipe's busy time in µs, `bound` names the longest, and `parts` says what fills them and
    `fixed_us`. `caveat` says why the interval is wider than the fit's own, if it is. `source` names the
    timings that the calibration used was fitted to.
    """

    plan: Plan
    timer: str
    time_us: float
    lo_us: float
    hi_us: float
    fixed_us: float
    pipes: dict[str, float]
    parts: dict[tuple[str, str], float]
    calibrated: bool
    caveat: str
    source: str

    origin = "predicted"

    @property
    def bound(self) -> str:
        return max(self.pipes, key=self.pipes.__getitem__) if any(self.pipes.values()) else "none"

    def table(self) -> pd.Series:
        rows = {"time": f"{self.time_us:,.1f} µs ({self.lo_us:,.1f} to {self.hi_us:,.1f})"}
        rows |= {"timer": self.timer, "bound": self.bound, "calibrated": str(self.calibrated)}
        times = {FIXED: self.fixed_us, **self.pipes}
        return pd.Series(rows | {name: f"{time_us:,.1f} µs" for name, time_us in times.items()})

    def __repr__(self) -> str:
        return display.as_text(*self._shown())

    def _repr_html_(self) -> str:
        return display.as_html(*self._shown())

    def _shown(self) -> tuple[str, pd.Series, list[str]]:
        subject = f"{self.plan.variant.label} for {self.plan.case!r} on {self.plan.chip.label}"
        notes = [f"Fitted to {self.source}.", *filter(None, [self.caveat]), *self.plan.notes]
        return f"Predicted, not measured: {subject}", self.table(), notes


def predict(
    case: Case,
    variant: str | Variant = "vendor",
    soc: str | Chip = DEFAULT_SOC,
    *,
    timer: str | None = None,
    calibration: GivenCalibration = None,
) -> Prediction:
    """The time of one call, from its plan.

    `timer` is `kernel` for a profiler's task duration, or `event` for NPU events around the call. Unset, it
    is what most fitted timings used: your calibration's, or else `kernel` for polar and `event` for the rest.
    `calibration` is what `pk.calibrate` returned, or the path that it was saved to.
    """
    require_among("predict", "timer", timer, (None, *TIMERS))
    made = plan(case, vendor_variant(variant, "predict"), chips.chip(soc, "predict"))
    own = _loaded(calibration, "predict")
    timer = timer or own.timer or ("kernel" if isinstance(case, Polar) else "event")
    published = prediction_of(made, timer, Calibration.published())
    if own is Calibration.published() or not own.evidence_for(made):
        return published
    found = prediction_of(made, timer, own)
    # Timings too few or too far off to calibrate this case do not unseat a prediction that they agree with.
    agrees = published.calibrated and published.lo_us <= found.time_us <= published.hi_us
    return published if agrees and not found.calibrated else found


def prediction_of(
    made: Plan, timer: str, calibration: Calibration, between_sources: float = BETWEEN_SOURCES
) -> Prediction:
    constants = calibration.constants.get(made.chip.family, UNFITTED)
    parts = {(term.pipe, term.name): term.us * constants[term.constant] for term in terms_of(made, timer)}
    pipes = {pipe: math.fsum(us for (own, _), us in parts.items() if own == pipe) for pipe in (FIXED, *PIPES)}
    fixed_us = pipes.pop(FIXED)
    time_us = float(total_us(fixed_us, list(pipes.values()), constants["exposed"] if overlaps(made) else 1))
    # Attention's traffic is spread over two pipes, and their overlap must not outrun the one HBM.
    time_us = max(time_us, fixed_us + roofline_us(made)) if parts else 0.0
    evidence = calibration.evidence_for(made)
    factor, calibrated, caveat = _doubt(made, evidence, between_sources)
    if evidence and time_us and timer not in evidence.timers:
        # Timings by the other timer cannot tell the gaps from the launch, so half of the gaps is in doubt.
        factor = math.exp(math.hypot(math.log(factor), math.log1p(constants["event_us"] / 2 / time_us)))
        caveat = f"{caveat} No fitted timing of this kernel used the {timer} timer.".strip()
    # A repeated call may find part of its inputs in L2.
    floor_us = min(time_us, roofline_us(made, cached_bytes=made.chip.l2_bytes))
    times_us = time_us, max(time_us / factor, floor_us), time_us * factor
    return Prediction(made, timer, *times_us, fixed_us, pipes, parts, calibrated, caveat, calibration.source)


def predictions(
    cases: Case | Iterable[Case],
    variants: str | Variant | Iterable[str | Variant] = "vendor",
    soc: str | Chip | Iterable[str | Chip] = DEFAULT_SOC,
    *,
    timer: str | None = None,
    calibration: GivenCalibration = None,
) -> pd.DataFrame:
    """A results table with `origin="predicted"`, for one chip or several. A refused row says why."""
    op = "predictions"
    require_among(op, "timer", timer, (None, *TIMERS))
    cases, own = as_list(cases), _loaded(calibration, op)
    for case in cases:
        if not isinstance(case, Case):
            raise ContractError(op, "cases", case, "expected cases, such as pk.grid or pk.read_cases returns")
    chosen = [vendor_variant(variant, op) for variant in as_list(variants)]
    if len({variant.label for variant in chosen}) != max(1, len(chosen)):
        raise ContractError(op, "variants", chosen, "expected at least one variant, and each label once")
    return results_table(
        _row(case, variant, chip, timer, own)
        for chip in dict.fromkeys(chips.chip(each, op) for each in as_list(soc))
        for case in dict.fromkeys(cases)
        for variant in chosen
    )


def timed_row(made: Plan, time_us: float, lo_us: float, hi_us: float) -> dict[str, Any]:
    """The columns of a results row that follow from its time."""
    row: dict[str, Any] = {"status": Status.OK.value, "reason_code": "", "tiling": made.tiling}
    row |= {"time_us": time_us, "time_lo_us": lo_us, "time_hi_us": hi_us}
    return row | {"tflops": made.case.flops / time_us / 1e6, "gb_per_s": made.case.bytes / time_us / 1e3}


def untimed_row(case: Case, variant: Variant, chip: Chip) -> dict[str, Any]:
    row = case_columns(case) | {"variant": variant.label}
    row |= {"status": Status.SKIPPED.value, "reason": "", "tiling": variant.tiling, "samples_us": []}
    row["definition"] = variant.definition
    return row | {
        "flops": case.flops,
        "bytes": case.stated_bytes,
        "chip": chip.label,
        "timer": "",
        "cache": "",
    }


def _row(case: Case, variant: Variant, chip: Chip, timer: str | None, own: Calibration) -> dict[str, Any]:
    # pk.compare sets rows against each other only within a run.
    run = f"{zlib.crc32(repr((chip, timer, own.constants)).encode()):08x}"
    row = untimed_row(case, variant, chip) | {"device": "model", "origin": "predicted", "run": run}
    row |= {"calibrated": False, **dict.fromkeys(_ADDED_COLUMNS, math.nan)}
    try:
        found = predict(case, variant, chip, timer=timer, calibration=own)
    except ContractError as error:
        status, code = Status.REJECTED, ReasonCode.INVALID
        if isinstance(error, Unavailable):
            status, code = Status.SKIPPED, ReasonCode.UNAVAILABLE
        return row | {"status": status.value, "reason": str(error), "reason_code": code.value}
    if not found.time_us:
        reason = "no kernel is launched, so there is nothing to time"
        return row | {"reason": reason, "reason_code": ReasonCode.NO_KERNEL.value}
    row |= timed_row(found.plan, found.time_us, found.lo_us, found.hi_us)
    row |= {
        "timer": found.timer,
        "reason": " ".join([found.caveat, *found.plan.notes]).strip(),
        "calibration": found.source,
        "calibrated": found.calibrated,
        "bound": found.bound,
    }
    row |= {f"{name}_us": time_us for name, time_us in {FIXED: found.fixed_us, **found.pipes}.items()}
    return row | {name: getattr(found.plan, name) for name in _PLAN_COLUMNS}


def _doubt(made: Plan, evidence: Evidence | None, between_sources: float) -> tuple[float, bool, str]:
    """The factor that the interval reaches either way, whether it rests on timings, and what widened it."""
    if evidence is None or evidence.rows < MIN_ROWS:
        found = f"only {evidence.rows}" if evidence else "no"
        return WIDE, False, f"Uncalibrated: {found} timing of {made.kernel} on {made.chip.family} was fitted."
    # Each way in which the plan is unlike the timed ones, and by what factor.
    unlike = {
        f"no fitted timing has {setting}": 2.0
        for setting in settings_of(made)
        if setting not in evidence.settings
    }
    if made.is_what_if:
        unlike["no kernel with this tiling was timed"] = 2.0
    for name, size in sizes_of(made).items():
        timed = evidence.sizes.get(name, [size])
        nearest = type(size)(min(timed, key=partial(_times_apart, size)))
        times = _times_apart(size, nearest)
        if min(timed) < size < max(timed):
            # Timings on both sides vouch for what lies between them, unless the gap is very wide.
            times /= FAR
        if times > 1:
            # A product's factors count already, so each of its doublings counts as half of one.
            where = f"{name} is {size}, and the nearest fitted timing has {nearest}"
            unlike[where] = math.sqrt(times) if name == HEAD_ROWS else times
    reasons = "; ".join(sorted(unlike, key=unlike.__getitem__, reverse=True)[:SHOWN_REASONS])
    if max(unlike.values(), default=1) > FAR:
        return max(WIDE, evidence.factor), False, f"Uncalibrated: {reasons}."
    drifts = (DRIFT * math.log2(times) for times in unlike.values())
    reach = math.hypot(math.log(evidence.factor), 0 if evidence.chips else between_sources, *drifts)
    return math.exp(reach), True, f"Extrapolated: {reasons}." if unlike else ""


def _times_apart(size: float, other: float) -> float:
    """A switch in another position is another kernel, and so infinitely far, as 0 is from any size."""
    if size == other:
        return 1
    return max(size / other, other / size) if size and other else math.inf


def _loaded(calibration: GivenCalibration, op: str) -> Calibration:
    if isinstance(calibration, str | os.PathLike):
        return Calibration.load(calibration)
    if not isinstance(calibration, Calibration | None):
        reason = "expected what pk.calibrate returns, or the path that it was saved to"
        raise ContractError(op, "calibration", type(calibration), reason)
    return calibration or Calibration.published()
