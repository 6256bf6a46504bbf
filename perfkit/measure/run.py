"""One run: jobs that are sampled in the same rounds, and the rows that come of it."""

import math
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from perfkit.devices.markers import kernel_columns
from perfkit.kernels import Variant
from perfkit.measure.rounds import Series, sample_in_rounds
from perfkit.plain import plain
from perfkit.privacy import anonymous, anonymous_if_path
from perfkit.results import Row, Status
from perfkit.specs import Case
from perfkit.stats.intervals import estimate
from perfkit.workers.limits import why_too_slow
from perfkit.workers.settings import Effort
from perfkit.workers.team import Job, Team, env_of
from perfkit.workers.worker import Outcome

Staying = Callable[[dict[Job, Series]], Collection[Job]]

# An export takes seconds however few calls it holds, so a capture takes as many rounds as this.
ROUNDS_PER_CAPTURE = 20
# Workers take turns by the capture, so with several a shorter one keeps their rounds closer in time.
ROUNDS_PER_TURN = 5
COUNTER_ROUNDS = 3


def measure(
    team: Team, prepared: Mapping[Job, Outcome], effort: Effort, staying: Staying = lambda series: series
) -> list[Row]:
    """A row for each job, in their order."""
    team.quieten()
    ready = {job: outcome for job, outcome in prepared.items() if outcome.status == Status.OK}
    timed = _time(team, ready, effort, staying)
    limit_s = team.settings.effort.budget_s
    outcomes = {**prepared, **{job: _after(prepared[job], series, limit_s) for job, series in timed.items()}}
    timed = {job: series for job, series in timed.items() if outcomes[job].status == Status.OK}
    captured, shared = _kernel_columns(team, timed), {"origin": "measured", "run": uuid.uuid4().hex[:12]}
    return [
        _row(*job, outcome, timed.get(job, Series())) | team.columns(job[1]) | shared | captured.get(job, {})
        for job, outcome in outcomes.items()
    ]


def _time(team: Team, ready: Mapping[Job, Outcome], effort: Effort, staying: Staying) -> dict[Job, Series]:
    jobs, seed = list(ready), team.settings.seed
    if team.timer != "kernel":
        return sample_in_rounds(team.time, jobs, effort, seed, 1, staying)
    most = ROUNDS_PER_CAPTURE if len({env_of(variant) for _, variant in jobs}) == 1 else ROUNDS_PER_TURN
    slowest_s = max([1.0, *(outcome.call_us for outcome in ready.values())]) / 1e6
    rounds = int(min(most, max(1, effort.budget_s / slowest_s)))
    return sample_in_rounds(team.capture, jobs, effort, seed, rounds, staying)


def _kernel_columns(team: Team, timed: dict[Job, Series]) -> dict[Job, dict[str, Any]]:
    """Counters come from passes of their own, so that collecting them cannot disturb the times."""
    columns = {job: kernel_columns(series.captured) for job, series in timed.items() if series.captured}
    for group in team.passes:
        capture, brief = partial(team.capture, group=group), Effort(max_rounds=COUNTER_ROUNDS)
        counted = sample_in_rounds(capture, list(timed), brief, team.settings.seed, COUNTER_ROUNDS)
        for job, series in counted.items():
            earlier = columns.get(job, {})
            if series.failure:
                columns[job] = earlier | {"reason": f"timed, but its counters were lost: {series.failure}"}
            else:
                columns[job] = kernel_columns(series.captured, earlier.get("main_kernel")) | earlier
    return columns


def _after(outcome: Outcome, series: Series, limit_s: float) -> Outcome:
    if series.failure:
        return replace(outcome, status=Status.FAILED, reason=series.failure)
    if idle := sum(kernels.empty for kernels in series.captured):
        # Zero would rank an operator that fell back to the host as the fastest of all.
        reason = f"{idle} of {len(series.captured)} calls launched no kernel to time; try timer='event'"
        return replace(outcome, status=Status.SKIPPED, reason=reason)
    if any(map(math.isnan, series.samples_us)):
        return replace(outcome, status=Status.FAILED, reason="the capture lacks a kernel's duration")
    if reason := why_too_slow(min(series.samples_us), limit_s):
        return replace(outcome, status=Status.SKIPPED, reason=reason)
    return outcome


def _without_env(reason: str, variant: Variant) -> str:
    """An error may quote a variable, which may be a token. A value as short as a switch's is no secret."""
    for name, value in variant.env.items():
        for spelling in {value, anonymous(value)} if len(value) > 3 else ():
            reason = reason.replace(spelling, f"${name}")
    return reason


def _row(case: Case, variant: Variant, outcome: Outcome, series: Series) -> Row:
    samples_us = series.samples_us
    row = {"case": anonymous_if_path(repr(case)), "op": case.op, "variant": variant.label, **case.columns()}
    row |= {
        "name": anonymous_if_path(case.name),
        "status": outcome.status.value,
        "reason": _without_env(outcome.reason, variant),
        "reason_code": "too_slow" if "over the time budget" in outcome.reason else "",
        "tiling": plain(outcome.tiling, anonymous_if_path),
    }
    row["definition"] = variant.definition
    row |= {
        "flops": case.flops,
        "bytes": case.bytes,
        "max_error": outcome.max_error,
        "samples_us": samples_us,
        "waits_us": tuple(series.waits_us),
    }
    if samples_us:
        time_us, lo_us, hi_us = estimate(samples_us)
        row |= {"time_us": time_us, "time_lo_us": lo_us, "time_hi_us": hi_us}
        row |= {"tflops": row["flops"] / time_us / 1e6, "gb_per_s": row["bytes"] / time_us / 1e3}
    return row
