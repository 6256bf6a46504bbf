"""Running a tuning's races on a device, or taking them from a store."""

import math
import time
from collections.abc import Sequence
from functools import partial

from perfkit.builds.builds import Builds
from perfkit.core.case import Case
from perfkit.core.results import ReasonCode, Row, Status
from perfkit.core.variant import Variant
from perfkit.devices.npu import EXPORT_S
from perfkit.measure.recorder import Recorder
from perfkit.measure.run import measure
from perfkit.measure.which_build import runtime_log
from perfkit.tuner.race import CONFIRM, FINAL, NEWCOMERS, PRECISE_ROUNDS, PRECISION, RACE, Stage, staying_jobs
from perfkit.workers.outcome import Outcome
from perfkit.workers.session import Job, Session
from perfkit.workers.settings import Effort

NOT_TRIED = Outcome(ReasonCode.NOT_TRIED, "the tuning's time budget ran out before its turn")
# Each tiling has its own copy of the user's globals in the worker, and those may be large.
KEPT_TILINGS = 32


class Runner:
    def __init__(self, session: Session, recorder: Recorder, cases: Sequence[Case], builds: Builds) -> None:
        self._session, self._recorder, self._cases, self._builds = session, recorder, cases, builds
        self.cache = session.settings.cache
        self.export_s = EXPORT_S if (session.kind, session.timer) == ("npu", "kernel") else 0.0
        """What a race costs, however few tilings it has."""
        self._passed: dict[Job, Outcome] = {}
        self._recent: list[Variant] = []
        self._history: list[str] = []

    def run(
        self, stage: Stage, variants: Sequence[Variant], left_s: float, sample_s: float
    ) -> tuple[dict[Variant, list[Row]], float]:
        """Race these tilings. Returns the rows of each one that had a turn, by case, and the time spent."""
        built = self._builds.of(self._cases[0], variants, self._session.kind, self._session.has_cpu_turn)
        self._drop_old_tilings(built)
        self._session.start(built)
        jobs = [(case, variant) for variant in built for case in self._cases]
        positions = [len(self._history)] * len(jobs)
        step = stage.name, self._history[-1:]
        run = self._recorder.begin(self._session, jobs, positions, step, is_last=stage == CONFIRM)
        if not (record := self._recorder.reuse(run)):
            for job in jobs:
                runtime_log(self._session, job)
            # Building, starting workers and finding which build runs do not count as time spent.
            run.start_s = time.perf_counter()
            record = self._recorder.add(run, self._race(stage, jobs, left_s, sample_s))
        # A run that timed nothing is tried again on resuming, and must not cut off the runs after it.
        is_kept = any(row["status"] == Status.OK for row in record.rows)
        self._history.append(record.rows[0]["run"] if is_kept else "".join(self._history[-1:]))
        tried = {}
        for number, variant in enumerate(variants):
            rows = list(record.rows[number * len(self._cases) :][: len(self._cases)])
            if all(row["reason_code"] != ReasonCode.NOT_TRIED for row in rows):
                tried[variant] = rows
        return tried, record.spent_s

    def _race(self, stage: Stage, jobs: Sequence[Job], left_s: float, sample_s: float) -> list[Row]:
        start_s = time.perf_counter()
        deadline_s = start_s + left_s
        prepared: dict[Job, Outcome] = {}
        for job in jobs:
            entered = len(prepared) // len(self._cases)
            expected_end_s = time.perf_counter() + entered * stage.least_rounds * sample_s
            # More newcomers than usual enter only while they cost less than the export that they share.
            is_full = stage == RACE and entered > NEWCOMERS and expected_end_s > start_s + self.export_s
            if is_full or (entered >= 2 and expected_end_s > deadline_s):
                prepared[job] = NOT_TRIED
            elif job in self._passed and stage != FINAL:
                prepared[job] = self._passed[job]
            else:
                # A new tiling is only checked. Finalists also get a warm-up and a second check.
                prepared[job] = self._session.prepare(job, warm=stage != RACE)
        self._passed |= {job: outcome for job, outcome in prepared.items() if outcome.is_ok}
        limit_s = self._session.settings.effort.budget_s
        staying = partial(staying_jobs, stage, self._cases, jobs[0][1], deadline_s, limit_s)
        effort = Effort(math.inf, PRECISION, min(stage.most_rounds, PRECISE_ROUNDS), stage.most_rounds)
        if self._session.timer == "kernel":
            # Nobody can be dropped during a capture, so each job gets an equal share of the time beforehand.
            entries = sum(outcome.is_ok for outcome in prepared.values()) or 1
            share_s = max(self.export_s / 4, deadline_s - self.export_s - time.perf_counter()) / entries
            effort = Effort(share_s, PRECISION, stage.least_rounds, stage.most_rounds)
        [rows] = measure(self._session, [prepared], effort, staying)
        return [row | {"stage": stage.name} for row in rows]

    def _drop_old_tilings(self, variants: Sequence[Variant]) -> None:
        """Make room for a race of these tilings. One that has a worker to itself holds all the inputs too."""
        older = [variant for variant in self._recent if variant not in variants]
        kept = [variant for variant in older[-KEPT_TILINGS:] if not self._session.is_alone(variant)]
        self._recent = [*kept, *variants]
        for variant in set(older) - set(kept):
            self._session.drop_variant((self._cases[0], variant))
            self._passed = {job: outcome for job, outcome in self._passed.items() if job[1] != variant}
