"""The time that the vendor's kernel should take on a chip. It is a model's output, and nothing is run."""

import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from perfkit import chips
from perfkit.ascend.model.base import Plan
from perfkit.ascend.model.calibration import Calibration
from perfkit.ascend.model.costs import FIXED, PIPES, TIMERS, roofline_us
from perfkit.ascend.model.own_error import OwnErrors, own_errors
from perfkit.ascend.model.plan import DEFAULT_SOC, checked_model, plan, vendor_variant
from perfkit.ascend.model.pricing import EVENT, NAMES, Constants, Work, host_us, timed_us
from perfkit.ascend.model.support import Support, support_of
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.case_data import case_columns
from perfkit.core.results import ReasonCode, Status, results_table
from perfkit.core.variant import Variant
from perfkit.display import as_html, as_text
from perfkit.errors import ContractError, Unavailable, as_list, require_among
from perfkit.stats.draws import middle_of

GivenCalibration = Calibration | str | os.PathLike[str] | None
Parts = dict[tuple[str, str], float]

_PLAN_COLUMNS = ("block_dim", "idle_cores", "workspace_bytes")
_TIME_COLUMNS = tuple(f"{name}_us" for name in (FIXED, *PIPES, "host"))
_ADDED_COLUMNS = ("calibration", "bound", *_TIME_COLUMNS, *_PLAN_COLUMNS, "draws_us")


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """`time_us` with an interval meant to hold about 80% of real timings.

    `pipes` has each pipe's busy time in µs, `bound` names the longest, and `parts` says what fills them and
    `fixed_us`. `host_us` is the time of the launch from Python, which only the `event` timer can see.
    `caveat` says what no timing covers, and `source` names the timings that the constants were fitted to.
    `draws_us` has the time under each draw of the constants and of the model's own error. `stages` has the
    prediction of each kernel, for a case that runs several operators in turn.
    """

    plan: Plan
    timer: str
    time_us: float
    lo_us: float
    hi_us: float
    fixed_us: float
    pipes: dict[str, float]
    parts: Parts
    calibrated: bool
    caveat: str
    source: str
    host_us: float
    draws_us: np.ndarray
    kernels: tuple[tuple[Work, Constants], ...]
    stages: tuple["Prediction", ...] = ()

    origin = "predicted"

    @property
    def bound(self) -> str:
        return max(self.pipes, key=self.pipes.__getitem__) if any(self.pipes.values()) else "none"

    def table(self) -> pd.Series:
        """Return the time, its interval and each pipe's time, as text."""
        rows = {"time": f"{self.time_us:,.1f} µs ({self.lo_us:,.1f} to {self.hi_us:,.1f})"}
        rows |= {"timer": self.timer, "bound": self.bound, "calibrated": str(self.calibrated)}
        times = {stage.plan.kernel: stage.time_us for stage in self.stages}
        times |= {FIXED: self.fixed_us, **self.pipes}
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
        timer: `"kernel"` for a profiler's task duration. `"graph"` for events around a call whose launch is
            not timed. `"event"` for events around a loop of calls, which cannot be faster than the host.
            Unset, it is `"kernel"`, or the timer of most timings in your calibration.
        calibration: What `pk.calibrate` returned, or the path that it was saved to. Unset, the published one.
    """
    require_among("predict", "timer", timer, (None, *TIMERS))
    checked_model(case, "predict")
    case_plan = plan(case, vendor_variant(variant, "predict"), chips.chip(soc, "predict"))
    calibration = _loaded(calibration, "predict")
    timer = timer or calibration.timer or "kernel"
    if not case_plan.stages:
        return _best_prediction(case_plan, timer, calibration)
    stages = [_best_prediction(stage, "kernel", calibration) for stage in case_plan.stages]
    return _chained(case_plan, timer, stages)


def _best_prediction(plan: Plan, timer: str, calibration: Calibration) -> Prediction:
    published = prediction_of(plan, timer, Calibration.published())
    if calibration is Calibration.published() or not calibration.evidence_for(plan):
        return published
    refitted = prediction_of(plan, timer, calibration)
    # Keep the published prediction if the user's timings cannot calibrate this case and agree with it.
    agrees = published.calibrated and published.lo_us <= refitted.time_us <= published.hi_us
    return published if agrees and not refitted.calibrated else refitted


def prediction_of(plan: Plan, timer: str, calibration: Calibration) -> Prediction:
    """Return the prediction for the plan of one kernel under exactly this calibration."""
    kernel = calibration.work_for(plan), calibration.constants_for(plan)
    support = support_of(plan, calibration)
    parts = _summed(
        ((term.pipe, term.name), term.us * float(kernel[1].values[NAMES.index(term.constant)]))
        for term in calibration.terms_for(plan)
    )
    errors = own_errors(plan, _drawn_us([kernel], timer), support.factor, calibration.shape_factor_for(plan))
    return _prediction(plan, timer, [kernel], parts, errors, support, calibration.source)


def _chained(plan: Plan, timer: str, stages: Sequence[Prediction]) -> Prediction:
    """Return the prediction for kernels that run in turn. Their errors are assumed not to cancel."""
    support = Support(
        sum(stage.hi_us for stage in stages) / sum(stage.time_us for stage in stages),
        all(stage.calibrated for stage in stages),
        " ".join(f"For {stage.plan.kernel}: {stage.caveat}" for stage in stages if stage.caveat),
    )
    kernels = [kernel for stage in stages for kernel in stage.kernels]
    source = " and ".join(dict.fromkeys(stage.source for stage in stages))
    parts = _summed(part for stage in stages for part in stage.parts.items())
    errors = OwnErrors(of_kernel=sum(stage.draws_us for stage in stages) / _drawn_us(kernels, "kernel"))
    return replace(_prediction(plan, timer, kernels, parts, errors, support, source), stages=tuple(stages))


def _drawn_us(kernels: Sequence[tuple[Work, Constants]], timer: str) -> np.ndarray:
    """Return the time under each draw of the constants."""
    return np.asarray(timed_us([(work, constants.draws) for work, constants in kernels], timer))


def _prediction(
    plan: Plan,
    timer: str,
    kernels: Sequence[tuple[Work, Constants]],
    kernel_parts: Parts,
    errors: OwnErrors,
    support: Support,
    source: str,
) -> Prediction:
    # A call that launches nothing has no time under any timer.
    priced_timer = timer if plan.block_dim else "kernel"
    likeliest = [(work, constants.values) for work, constants in kernels]
    time_us = float(timed_us(likeliest, priced_timer))
    draws_us = _drawn_us(kernels, priced_timer) * errors.of_shape
    parts = kernel_parts | _timer_parts(priced_timer, likeliest)
    pipes = {
        pipe: math.fsum(us for (part_pipe, _), us in parts.items() if part_pipe == pipe)
        for pipe in (FIXED, *PIPES)
    }
    # The kernel's own error is not needed here, since it only widens the draws to `support.factor`.
    lo_us, hi_us = middle_of(draws_us)
    # A repeated call may find part of its inputs in L2.
    floor_us = sum(roofline_us(stage, cached_bytes=plan.chip.l2_bytes) for stage in plan.stages or [plan])
    floor_us = min(time_us, floor_us)
    return Prediction(
        plan=plan,
        timer=timer,
        time_us=time_us,
        lo_us=max(min(lo_us, time_us / support.factor), floor_us),
        hi_us=max(hi_us, time_us * support.factor),
        fixed_us=pipes.pop(FIXED),
        pipes=pipes,
        parts=parts,
        calibrated=support.calibrated,
        caveat=support.caveat,
        source=source,
        host_us=math.fsum(host_us(*kernel) for kernel in likeliest),
        draws_us=np.maximum(draws_us * errors.of_kernel, floor_us),
        kernels=tuple(kernels),
    )


def _summed(times_us: Iterable[tuple[tuple[str, str], float]]) -> Parts:
    parts: Parts = defaultdict(float)
    for name, time_us in times_us:
        parts[name] += time_us
    return dict(parts)


def _timer_parts(timer: str, kernels: Sequence[tuple[Work, np.ndarray]]) -> Parts:
    parts = {}
    if timer != "kernel":
        parts[FIXED, "events"] = float(kernels[0][1][EVENT])
    if timer == "event":
        parts[FIXED, "waiting for the host"] = float(timed_us(kernels, "event") - timed_us(kernels, "graph"))
    return parts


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
    row = _unpredicted_row(case, variant, chip) | {"run": run}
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
    return predicted_row(prediction) | {"run": run}


def _unpredicted_row(case: Case, variant: Variant, chip: Chip) -> dict[str, Any]:
    row = untimed_row(case, variant, chip) | {"device": "model", "origin": "predicted"}
    return row | {"calibrated": False, **dict.fromkeys(_ADDED_COLUMNS, math.nan)}


def predicted_row(prediction: Prediction) -> dict[str, Any]:
    """Return the results row of a prediction that has a time."""
    plan = prediction.plan
    row = _unpredicted_row(plan.case, plan.variant, plan.chip)
    row |= timed_row(plan, prediction.time_us, prediction.lo_us, prediction.hi_us)
    row |= {
        "timer": prediction.timer,
        "reason": " ".join([prediction.caveat, *plan.notes]).strip(),
        "calibration": prediction.source,
        "calibrated": prediction.calibrated,
        "bound": prediction.bound,
        "draws_us": prediction.draws_us.tolist(),
    }
    times_us = prediction.fixed_us, *prediction.pipes.values(), prediction.host_us
    row |= dict(zip(_TIME_COLUMNS, times_us, strict=True))
    return row | {name: getattr(plan, name) for name in _PLAN_COLUMNS}


def _loaded(calibration: GivenCalibration, op: str) -> Calibration:
    if isinstance(calibration, str | os.PathLike):
        return Calibration.load(calibration)
    if not isinstance(calibration, Calibration | None):
        reason = "expected what pk.calibrate returns, or the path that it was saved to"
        raise ContractError(op, "calibration", type(calibration), reason)
    return calibration or Calibration.published()
