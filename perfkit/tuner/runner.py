"""Running a tuning's races on a device, or taking them from a store."""

import math
import time
from collections.abc import Sequence
from functools import partial

from perfkit.kernels import Variant
from perfkit.measure.recorder import Journal
from perfkit.measure.run import measure
from perfkit.results import Row, Status
from perfkit.specs import Case
from perfkit.tuner.race import FINAL, PRECISE_ROUNDS, PRECISION, RACE, Stage, staying_jobs
from perfkit.workers.settings import Effort
from perfkit.workers.team import Job, Team
from perfkit.workers.worker import Outcome

NOT_TRIED = Outcome(Status.SKIPPED, "the tuning's time budget ran out before its turn")


class Runner:
    def __init__(self, team: Team, journal: Journal, cases: Sequence[Case]) -> None:
        self._team, self._journal, self._cases = team, journal, cases
        self.cache = team.settings.cache
        self._passed: dict[Job, Outcome] = {}
        self._history: list[str] = []

    def run(
        self, stage: Stage, variants: Sequence[Variant], left_s: float, sample_s: float
    ) -> tuple[dict[Variant, list[Row]], float]:
        """Race these tilings. Returns a row for each case of each one that had a turn, and the time spent."""
        jobs = [(case, variant) for variant in variants for case in self._cases]
        places = [len(self._history)] * len(jobs)
        racing = partial(self._race, stage, jobs, left_s, sample_s)
        record = self._journal.run(self._team, jobs, places, racing, (stage.name, self._history[-1:]))
        is_kept = any(row["status"] == Status.OK for row in record.rows)
        self._history.append(record.rows[0]["run"] if is_kept else "".join(self._history[-1:]))
        count = len(self._cases)
        rows = {variant: list(record.rows[n * count :][:count]) for n, variant in enumerate(variants)}
        tried = {v: r for v, r in rows.items() if all(row["reason"] != NOT_TRIED.reason for row in r)}
        return tried, record.spent_s

    def _race(self, stage: Stage, jobs: Sequence[Job], left_s: float, sample_s: float) -> list[Row]:
        deadline_s, prepared = time.perf_counter() + left_s, dict[Job, Outcome]()
        for job in jobs:
            entered = len(prepared) // len(self._cases)
            if entered >= 2 and time.perf_counter() + entered * stage.least_rounds * sample_s > deadline_s:
                prepared[job] = NOT_TRIED
            elif job in self._passed and stage != FINAL:
                prepared[job] = self._passed[job]
            else:
                prepared[job] = self._team.prepare(job, warm=stage != RACE)
        self._passed |= {job: outcome for job, outcome in prepared.items() if outcome.status == Status.OK}
        limit_s = self._team.settings.effort.budget_s
        staying = partial(staying_jobs, stage, self._cases, jobs[0][1], deadline_s, limit_s)
        effort = Effort(math.inf, PRECISION, min(stage.most_rounds, PRECISE_ROUNDS), stage.most_rounds)
        return [row | {"stage": stage.name} for row in measure(self._team, prepared, effort, staying)]
