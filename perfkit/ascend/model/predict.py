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
from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.calibration import UNFITTED, WIDE, Calibration, Evidence
from perfkit.ascend.model.costs import (
    FIXED,
    PIPES,
    TIMERS,
    model_of,
    roofline_us,
    settings_of,
    sizes_of,
    terms_of,
    total_us,
)
from perfkit.ascend.model.plan import DEFAULT_SOC, checked_model, plan, vendor_variant
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.case_data import case_columns
from perfkit.core.results import ReasonCode, Status, results_table
from perfkit.core.variant import Variant
from perfkit.display import as_html, as_text
from perfkit.errors import ContractError, Unavailable, as_list, require_among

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
    `fixed_us`. If the interval is wider than the fit's error, `caveat` says why. `source` names the timings
    that the calibration was fitted to.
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
        """Return the time, its interval and each pipe's time, as text."""
        rows = {"time": f"{self.time_us:,.1f} µs ({self.lo_us:,.1f} to {self.hi_us:,.1f})"}
        rows |= {"timer": self.timer, "bound": self.bound, "calibrated": str(self.calibrated)}
        times = {FIXED: self.fixed_us, **self.pipes}
        return pd.Series(rows | {name: f"{time_us:,.1f} µs" for name, time_us in times.items()})

    def __repr__(self) -> str:
        return as_text(*self._shown())

    def _repr_html_(self) -> str:
        return as_html(*self._shown())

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
    """Predict the time of one call of the vendor's kernel, from its plan.

    Args:
        case: One case of a built-in operator.
        variant: `"vendor"`, or a `Variant` of it with a build or with what-if tiling values.
        soc: The chip's full name, or a `pk.Chip`.
        timer: `"kernel"` for a profiler's task duration, or `"event"` for NPU events around the call. Unset,
            the timer of most timings in your calibration, or else of the operator's published timings.
        calibration: What `pk.calibrate` returned, or the path that it was saved to. Unset, the published one.
    """
    require_among("predict", "timer", timer, (None, *TIMERS))
    model = checked_model(case, "predict")
    case_plan = plan(case, vendor_variant(variant, "predict"), chips.chip(soc, "predict"))
    calibration = _loaded(calibration, "predict")
    timer = timer or calibration.timer or model.default_timer
    published = prediction_of(case_plan, timer, Calibration.published())
    if calibration is Calibration.published() or not calibration.evidence_for(case_plan):
        return published
    refitted = prediction_of(case_plan, timer, calibration)
    # Keep the published prediction if the user's timings cannot calibrate this case and agree with it.
    agrees = published.calibrated and published.lo_us <= refitted.time_us <= published.hi_us
    return published if agrees and not refitted.calibrated else refitted


def prediction_of(
    plan: Plan, timer: str, calibration: Calibration, between_sources: float = BETWEEN_SOURCES
) -> Prediction:
    """Return the prediction for a plan under exactly this calibration."""
    constants = calibration.constants.get(plan.chip.family, UNFITTED)
    parts = {(term.pipe, term.name): term.us * constants[term.constant] for term in terms_of(plan, timer)}
    pipes = {
        pipe: math.fsum(us for (part_pipe, _), us in parts.items() if part_pipe == pipe)
        for pipe in (FIXED, *PIPES)
    }
    fixed_us = pipes.pop(FIXED)
    exposed = constants["exposed"] if plan.pipes_overlap else 1
    time_us = float(total_us(fixed_us, list(pipes.values()), exposed))
    # A model may put HBM traffic on two pipes. They overlap, but cannot together be faster than HBM.
    time_us = max(time_us, fixed_us + roofline_us(plan)) if parts else 0.0
    evidence = calibration.evidence_for(plan)
    factor, calibrated, caveat = _interval_factor(plan, evidence, between_sources)
    if evidence and time_us and timer not in evidence.timers:
        # One timer alone cannot separate the gaps from the launch, so half of the gaps counts as error.
        factor = math.exp(math.hypot(math.log(factor), math.log1p(constants["event_us"] / 2 / time_us)))
        caveat = f"{caveat} No fitted timing of this kernel used the {timer} timer.".strip()
    # A repeated call may find part of its inputs in L2.
    floor_us = min(time_us, roofline_us(plan, cached_bytes=plan.chip.l2_bytes))
    times_us = time_us, max(time_us / factor, floor_us), time_us * factor
    return Prediction(plan, timer, *times_us, fixed_us, pipes, parts, calibrated, caveat, calibration.source)


def predictions(
    cases: Case | Iterable[Case],
    variants: str | Variant | Iterable[str | Variant] = "vendor",
    soc: str | Chip | Iterable[str | Chip] = DEFAULT_SOC,
    *,
    timer: str | None = None,
    calibration: GivenCalibration = None,
) -> pd.DataFrame:
    """Return a results table with `origin="predicted"`. A row without a prediction says why.

    Args:
        cases: What to predict. A case of an operator that has no vendor plan gives a skipped row.
        variants: `"vendor"`, or `Variant`s of it.
        soc: One chip or several, as full names or `pk.Chip`s.
        timer: As in `pk.predict`.
        calibration: As in `pk.predict`.
    """
    op = "predictions"
    require_among(op, "timer", timer, (None, *TIMERS))
    cases = as_list(cases)
    calibration = _loaded(calibration, op)
    for case in cases:
        if not isinstance(case, Case):
            raise ContractError(op, "cases", case, "expected cases, such as pk.grid or pk.read_cases returns")
    vendor_variants = [vendor_variant(variant, op) for variant in as_list(variants)]
    if not vendor_variants or len({variant.label for variant in vendor_variants}) < len(vendor_variants):
        raise ContractError(
            op, "variants", vendor_variants, "expected at least one variant, and each label once"
        )
    return results_table(
        _row(case, variant, chip, timer, calibration)
        for chip in dict.fromkeys(chips.chip(name, op) for name in as_list(soc))
        for case in dict.fromkeys(cases)
        for variant in vendor_variants
    )


def timed_row(plan: Plan, time_us: float, lo_us: float, hi_us: float) -> dict[str, Any]:
    """Return the columns of a results row that follow from its time."""
    row: dict[str, Any] = {"status": Status.OK.value, "reason_code": "", "tiling": plan.tiling}
    row |= {"time_us": time_us, "time_lo_us": lo_us, "time_hi_us": hi_us}
    return row | {"tflops": plan.case.flops / time_us / 1e6, "gb_per_s": plan.case.bytes / time_us / 1e3}


def untimed_row(case: Case, variant: Variant, chip: Chip) -> dict[str, Any]:
    """Return a skipped row, with the columns that need no time. No input is made."""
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


def _row(
    case: Case, variant: Variant, chip: Chip, timer: str | None, calibration: Calibration
) -> dict[str, Any]:
    # pk.compare compares only rows that have the same run.
    run = f"{zlib.crc32(repr((chip, timer, calibration.constants)).encode()):08x}"
    row = untimed_row(case, variant, chip) | {"device": "model", "origin": "predicted", "run": run}
    row |= {"calibrated": False, **dict.fromkeys(_ADDED_COLUMNS, math.nan)}
    try:
        prediction = predict(case, variant, chip, timer=timer, calibration=calibration)
    except ContractError as error:
        status, code = Status.REJECTED, ReasonCode.INVALID
        if isinstance(error, Unavailable):
            status, code = Status.SKIPPED, ReasonCode.UNAVAILABLE
        return row | {"status": status.value, "reason": str(error), "reason_code": code.value}
    if not prediction.time_us:
        reason = "no kernel is launched, so there is nothing to time"
        return row | {"reason": reason, "reason_code": ReasonCode.NO_KERNEL.value}
    row |= timed_row(prediction.plan, prediction.time_us, prediction.lo_us, prediction.hi_us)
    row |= {
        "timer": prediction.timer,
        "reason": " ".join([prediction.caveat, *prediction.plan.notes]).strip(),
        "calibration": prediction.source,
        "calibrated": prediction.calibrated,
        "bound": prediction.bound,
    }
    row |= {
        f"{name}_us": time_us for name, time_us in {FIXED: prediction.fixed_us, **prediction.pipes}.items()
    }
    return row | {name: getattr(prediction.plan, name) for name in _PLAN_COLUMNS}


def _interval_factor(
    plan: Plan, evidence: Evidence | None, between_sources: float
) -> tuple[float, bool, str]:
    """Return the interval's factor in each direction, whether timings support it, and what widened it."""
    if evidence is None or evidence.rows < MIN_ROWS:
        count = f"only {evidence.rows}" if evidence else "no"
        return WIDE, False, f"Uncalibrated: {count} timing of {plan.kernel} on {plan.chip.family} was fitted."
    # Each way in which the plan differs from the timed plans, and by what factor.
    differences = {
        f"no fitted timing has {setting}": 2.0
        for setting in settings_of(plan)
        if setting not in evidence.settings
    }
    if plan.is_what_if:
        differences["no kernel with this tiling was timed"] = 2.0
    for name, size in sizes_of(plan).items():
        timed = evidence.sizes.get(name, [size])
        nearest = type(size)(min(timed, key=partial(_ratio, size)))
        ratio = _ratio(size, nearest)
        if min(timed) < size < max(timed):
            # A size between two timed sizes is less uncertain, unless the gap is very wide.
            ratio /= FAR
        if ratio > 1:
            # The factors of a product are counted too, so a doubling of the product counts as half.
            difference = f"{name} is {size}, and the nearest fitted timing has {nearest}"
            differences[difference] = math.sqrt(ratio) if name in model_of(plan).size_products else ratio
    reasons = "; ".join(sorted(differences, key=differences.__getitem__, reverse=True)[:SHOWN_REASONS])
    if max(differences.values(), default=1) > FAR:
        return max(WIDE, evidence.factor), False, f"Uncalibrated: {reasons}."
    drifts = (DRIFT * math.log2(ratio) for ratio in differences.values())
    log_factor = math.hypot(math.log(evidence.factor), 0 if evidence.chips else between_sources, *drifts)
    return math.exp(log_factor), True, f"Extrapolated: {reasons}." if differences else ""


def _ratio(size: float, other: float) -> float:
    """Return the larger size divided by the smaller. It is infinite for 0, or for a switch that differs."""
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
