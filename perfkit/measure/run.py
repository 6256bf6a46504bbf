"""One run: jobs that are sampled in the same rounds, and their rows."""

import math
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from typing import Any

from perfkit.core.results import ReasonCode, Row
from perfkit.devices.markers import kernel_columns
from perfkit.measure.rounds import Series, sample_in_rounds
from perfkit.measure.rows import row_of
from perfkit.workers.limits import why_too_slow
from perfkit.workers.outcome import Outcome
from perfkit.workers.session import Job, Session
from perfkit.workers.settings import Effort

Staying = Callable[[dict[Job, Series]], Collection[Job]]

# An export takes seconds however few calls it holds, so a capture takes as many rounds as this.
ROUNDS_PER_CAPTURE = 20
# Workers take turns by the capture, so with several a shorter one keeps their rounds closer in time.
ROUNDS_PER_TURN = 5
COUNTER_ROUNDS = 3


def measure(
    session: Session,
    prepared: Mapping[Job, Outcome],
    effort: Effort,
    staying: Staying = lambda series: series,
) -> list[Row]:
    """Time the jobs that passed their check. Returns a row for each job, in their order.

    `staying` picks, after each round, the jobs that get another.
    """
    session.wait_until_idle()
    outcomes = dict(prepared)
    ready = [job for job, outcome in prepared.items() if outcome.is_ok]
    if session.timer == "kernel":
        rounds = partial(_rounds_per_capture, session, prepared, effort)
        timed = sample_in_rounds(session.capture, ready, effort, session.settings.seed, rounds, staying)
    else:
        timed = sample_in_rounds(session.time, ready, effort, session.settings.seed, staying=staying)
    for job, series in timed.items():
        if problem := _problem_with(session, job, series):
            outcomes[job] = replace(outcomes[job], code=problem.code, reason=problem.reason)
    captured = {
        job: kernel_columns(timed[job].captured)
        for job in ready
        if outcomes[job].is_ok and timed[job].captured
    }
    for group in session.counter_passes:
        _add_counters(session, group, outcomes, captured)
    shared = {
        "origin": "measured",
        "run": uuid.uuid4().hex[:12],
        "measured_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "tolerance": math.nan if session.settings.tolerance is None else session.settings.tolerance,
    }
    return [
        row_of(*job, outcome, timed[job] if outcome.is_ok else Series())
        | session.description(job[1]).columns
        | shared
        | (captured.get(job, {}) if outcome.is_ok else {})
        for job, outcome in outcomes.items()
    ]


def _rounds_per_capture(
    session: Session, prepared: Mapping[Job, Outcome], effort: Effort, jobs: Collection[Job]
) -> int:
    most = ROUNDS_PER_CAPTURE if session.worker_count(jobs) == 1 else ROUNDS_PER_TURN
    slowest_s = max([1.0, *(prepared[job].call_us for job in jobs)]) / 1e6
    return int(min(most, max(1, effort.budget_s / slowest_s)))


def _problem_with(session: Session, job: Job, series: Series) -> Outcome | None:
    """Return why these samples give no time, or None."""
    if series.failure:
        return session.failures[job]
    if idle := sum(kernels.empty for kernels in series.captured):
        # Zero would rank an operator that fell back to the host as the fastest of all.
        reason = f"{idle} of {len(series.captured)} calls launched no kernel to time; try timer='event'"
        return Outcome(ReasonCode.NO_KERNEL, reason)
    if any(map(math.isnan, series.samples_us)):
        return Outcome(ReasonCode.CAPTURE_FAILED, "the capture lacks a kernel's duration")
    if not min(series.samples_us) > 0:
        return Outcome(ReasonCode.NO_KERNEL, "the timer gave 0, so the call launched nothing to time")
    if reason := why_too_slow(min(series.samples_us), session.settings.effort.budget_s):
        return Outcome(ReasonCode.TOO_SLOW, reason)
    return None


def _add_counters(
    session: Session, group: str | None, outcomes: dict[Job, Outcome], captured: dict[Job, dict[str, Any]]
) -> None:
    """Collect counters in a separate pass, so that this cannot disturb the times."""
    jobs = [job for job, outcome in outcomes.items() if outcome.is_ok]
    brief = Effort(max_rounds=COUNTER_ROUNDS)
    capture = partial(session.capture, group=group)
    sampled = sample_in_rounds(capture, jobs, brief, session.settings.seed, lambda _: COUNTER_ROUNDS)
    for job, series in sampled.items():
        earlier = captured.get(job, {})
        if not series.failure:
            captured[job] = kernel_columns(series.captured, earlier.get("main_kernel")) | earlier
        elif session.failures[job].code == ReasonCode.WRONG_RESULT:
            outcomes[job] = replace(outcomes[job], code=ReasonCode.WRONG_RESULT, reason=series.failure)
        else:
            outcomes[job] = replace(
                outcomes[job], reason=f"timed, but its counters were lost: {series.failure}"
            )
