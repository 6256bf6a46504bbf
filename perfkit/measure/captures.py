"""Sampling through a profiler. Even a small export takes seconds, so a capture holds many calls."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from perfkit.devices.sampling import Sample
from perfkit.measure.rounds import Rounds, Series, sample_in_rounds
from perfkit.stats.samples import MIN_PAIRS
from perfkit.workers.session import Job, Session
from perfkit.workers.settings import Effort

Staying = Callable[[dict[Job, Series]], Collection[Job]]
Costs = Mapping[Job, float]
"""Jobs that are sampled in the same rounds, each with the time of one call in seconds."""

# So the second capture reaches the default `max_rounds`.
FIRST_ROUNDS, GROWTH = 40, 4
LEAST_CALLS_PER_TURN = 9


def sample_by_capture(
    session: Session, groups: Sequence[Costs], effort: Effort, staying: Staying
) -> dict[Job, Series]:
    """Return each job's samples of the `kernel` timer."""
    costs_s = {job: cost_s for group in groups for job, cost_s in group.items()}
    if session.worker_count(costs_s) > 1:
        calls = {job: _calls_per_turn(cost_s, effort) for job, cost_s in costs_s.items()}
        # Each round costs an export for each worker, so there are only as many as were asked for.
        turns = effort.min_rounds if effort.min_rounds > Effort.min_rounds else MIN_PAIRS
        effort = replace(effort, max_rounds=min(effort.max_rounds, turns))
        all_rounds = [Rounds(group, effort, session.settings.seed, staying) for group in groups]
        sample_in_rounds(partial(_take_turns, session, calls), all_rounds)
    else:
        first = max(FIRST_ROUNDS, effort.min_rounds)
        all_rounds = [Rounds(group, effort, session.settings.seed, staying) for group in groups]
        sample_in_rounds(session.capture, all_rounds, lambda done: GROWTH * done or first)
    return {job: series for rounds in all_rounds for job, series in rounds.series.items()}


def _calls_per_turn(cost_s: float, effort: Effort) -> int:
    most = max(LEAST_CALLS_PER_TURN, min(effort.max_rounds, Effort.max_rounds) // MIN_PAIRS)
    return int(np.clip(effort.budget_s / max(MIN_PAIRS, effort.min_rounds) / cost_s, 1, most))


def _take_turns(session: Session, calls: Mapping[Job, int], jobs: Sequence[Job]) -> list[Sample]:
    """Return one sample of each job: the median of its calls in one capture of its worker.

    A device takes one capture at a time. Whatever changes between two captures affects all calls in them
    alike, so counting each call as a sample would make that change look like a speed-up.
    """
    order = []
    for _, same_case in groupby(jobs, key=lambda job: job[0]):
        case_jobs = list(same_case)
        order += [job for number in range(max(calls.values())) for job in case_jobs if number < calls[job]]
    taken = defaultdict(list)
    for job, sample in zip(order, session.capture(order), strict=True):
        taken[job].append(sample)
    return [
        taken[job][0]._replace(
            time_us=float(np.median([sample.time_us for sample in taken[job]])),
            spent_s=sum(sample.spent_s for sample in taken[job]),
        )
        for job in jobs
    ]
