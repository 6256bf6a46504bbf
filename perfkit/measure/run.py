"""Runs and their rows. A run is jobs that are sampled in the same rounds."""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from typing import Any

from perfkit.core.results import ReasonCode, Row, with_remark
from perfkit.devices.markers import Kernels, kernel_columns
from perfkit.kernels.core_limit import core_limit_of, has_block_count
from perfkit.measure.captures import Costs, Staying, sample_by_capture
from perfkit.measure.rounds import Rounds, Series, sample_in_rounds
from perfkit.measure.rows import row_of
from perfkit.measure.which_build import with_build_checked
from perfkit.workers.limits import why_too_slow
from perfkit.workers.outcome import Outcome
from perfkit.workers.session import Job, Session
from perfkit.workers.settings import Effort

Prepared = Mapping[Job, Outcome]

COUNTER_ROUNDS = 3


def measure(
    session: Session, runs: Sequence[Prepared], effort: Effort, staying: Staying = lambda series: series
) -> list[list[Row]]:
    """Time the jobs that passed their check. Returns each run's rows, in the order of its jobs.

    `staying` picks, after each block of rounds, the jobs that get another.
    """
    runs = [{job: with_build_checked(session, job, outcome) for job, outcome in run.items()} for run in runs]
    session.wait_until_idle()
    outcomes = {job: outcome for run in runs for job, outcome in run.items()}
    # What happened before the rounds does not count.
    session.saw_others()
    timed = _sample(session, [_costs_s(run) for run in runs], effort, staying)
    other_process = session.saw_others()
    for job, series in timed.items():
        if problem := _problem_with(session, job, series):
            outcomes[job] = replace(outcomes[job], code=problem.code, reason=problem.reason)
    captured = {
        job: kernel_columns(series.captured)
        for job, series in timed.items()
        if outcomes[job].is_ok and series.captured
    }
    calls = {job: list(series.captured) for job, series in timed.items()}
    for group in session.counter_passes:
        for job, series in _add_counters(session, group, outcomes, captured).items():
            calls[job] += series.captured
    for job in timed:
        if outcomes[job].is_ok:
            outcomes[job] = _with_core_limit_checked(session, job, outcomes[job], calls[job])
    shared = {
        "origin": "measured",
        "other_process": other_process,
        "measured_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "tolerance": math.nan if session.settings.tolerance is None else session.settings.tolerance,
    }

    def row(job: Job, run_id: str) -> Row:
        outcome = outcomes[job]
        columns = session.description(job[1]).columns | shared | {"run": run_id}
        if outcome.is_ok and job in captured:
            columns |= captured[job] | {"attribution": session.attributions[job]}
        return row_of(*job, outcome, timed[job] if outcome.is_ok else Series()) | columns

    run_ids = [uuid.uuid4().hex[:12] for _ in runs]
    return [[row(job, run_id) for job in run] for run, run_id in zip(runs, run_ids, strict=True)]


def _costs_s(run: Prepared) -> Costs:
    """Return the time of one call of each job that can be timed. It is 0 where it is not known."""
    return {job: (outcome.call_us or 0) / 1e6 for job, outcome in run.items() if outcome.is_ok}


def _sample(session: Session, groups: Sequence[Costs], effort: Effort, staying: Staying) -> dict[Job, Series]:
    if session.timer == "kernel":
        return sample_by_capture(session, groups, effort, staying)
    timed: dict[Job, Series] = {}
    for group in groups:
        rounds = Rounds(group, effort, session.settings.seed, staying)
        sample_in_rounds(session.time, [rounds])
        timed |= rounds.series
    return timed


def _problem_with(session: Session, job: Job, series: Series) -> Outcome | None:
    """Return why these samples give no time, or None."""
    if series.failure:
        # A profiler that fails later says nothing against the rounds that it gave before.
        is_profilers_fault = session.failures[job].code == ReasonCode.CAPTURE_FAILED
        if not (is_profilers_fault and series.samples_us):
            return session.failures[job]
    if idle := series.captured.count([]):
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


def _with_core_limit_checked(
    session: Session, job: Job, outcome: Outcome, calls: Sequence[Kernels]
) -> Outcome:
    """A kernel may ignore a core limit without an error. Only its block count shows that."""
    if not (limit := core_limit_of(*job, session.kind)):
        return outcome
    kernels = [kernel for call in calls for kernel in call]
    if reason := limit.why_exceeded(kernels):
        return replace(outcome, code=ReasonCode.UNAVAILABLE, reason=reason)
    if any(map(has_block_count, kernels)):
        return outcome
    remark = "the core limit was not checked, since no capture gave a block count"
    return replace(outcome, reason=with_remark(outcome.reason, remark))


def _add_counters(
    session: Session, group: str | None, outcomes: dict[Job, Outcome], captured: dict[Job, dict[str, Any]]
) -> dict[Job, Series]:
    """Collect counters in a separate pass, so that this cannot disturb the times. Returns its samples."""
    rounds = Rounds(_costs_s(outcomes), Effort(max_rounds=COUNTER_ROUNDS), session.settings.seed)
    sample_in_rounds(partial(session.capture, group=group), [rounds], lambda _: COUNTER_ROUNDS)
    for job, series in rounds.series.items():
        earlier = captured.get(job, {})
        if not series.failure:
            captured[job] = kernel_columns(series.captured, earlier.get("main_kernel")) | earlier
        elif session.failures[job].code == ReasonCode.WRONG_RESULT:
            outcomes[job] = replace(outcomes[job], code=ReasonCode.WRONG_RESULT, reason=series.failure)
        else:
            outcomes[job] = replace(
                outcomes[job], reason=f"timed, but its counters were lost: {series.failure}"
            )
    return rounds.series
