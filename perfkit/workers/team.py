"""The workers of one device, taking turns. One that is lost costs the job it was running, and no other."""

import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from perfkit.devices.sampling import Sample, let_threads_rest
from perfkit.errors import ContractError
from perfkit.kernels import Kernel, Variant, find_kernel
from perfkit.plain import plain
from perfkit.results import Status
from perfkit.specs import Case
from perfkit.workers.identity import code_digest, digest
from perfkit.workers.settings import Settings
from perfkit.workers.sites import Env, RequestFailed, Site, WorkerLost
from perfkit.workers.worker import Description, Outcome

Job = tuple[Case, Variant]

# For steps that run no variant: starting, making inputs, and a profiler's export.
HOUSEKEEPING_S = 900


def env_of(variant: Variant) -> Env:
    return tuple(variant.env.items())


@contextmanager
def team_on(
    site: Site, settings: Settings, variants: Sequence[Variant], is_wanted: Callable[[], bool] = lambda: True
) -> Iterator["Team"]:
    with site.claim(is_wanted):
        team = Team(site, settings, list(dict.fromkeys(map(env_of, variants))) or [()])
        try:
            yield team
        finally:
            team.release()


class Team:
    def __init__(self, site: Site, settings: Settings, envs: Sequence[Env]) -> None:
        self.kind, self.settings, self.timeout_s = site.kind, settings, settings.effort.step_timeout_s
        self._site, self._descriptions = site, dict[Env, Description]()
        # What each live worker holds: cases, and jobs that are ready to be timed.
        self._held: dict[Env, set[Case | Job]] = {}
        self._numbers: dict[Case | Job, int] = defaultdict(lambda: len(self._numbers))
        self._unloadable: dict[tuple[Env, Case], Outcome] = {}
        self._code: dict[tuple[Env, type, str], str] = {}
        self._last: Env | None = None
        site.start(envs)
        for env in envs:
            try:
                self._begin(env)
            except RequestFailed as failure:
                reason = f"expected a worker to start, but {failure.outcome.reason}"
                argument, value = ("env", [name for name, _ in env]) if env else ("device", site.device)
                raise failure.refusal or ContractError("sweep", argument, value, reason) from None
        self.timer: str = self._descriptions[envs[0]].columns["timer"]
        self.passes: list[str | None] = self._call(envs[0], HOUSEKEEPING_S, "passes")

    def columns(self, variant: Variant) -> dict[str, Any]:
        return self._descriptions[env_of(variant)].columns | {"cache": self.settings.cache}

    def key(self, job: Job) -> str:
        """A digest of all that a row depends on, except which of several like devices it ran on."""
        case, variant = job
        columns, installed = self._descriptions[env_of(variant)]
        settings = replace(self.settings, timer=self.timer)
        where = sorted((columns | {"device": self.kind}).items())
        how = variant.name, variant.label, variant.build, code_digest(variant.tiling), variant.env
        return digest(case, how, self._code_of(job), installed, where, asdict(settings))

    def prepare(self, job: Job, warm: bool = True) -> Outcome:
        """Check a job and make it ready to be timed. Without `warm` it is called only once."""
        (case, variant), env = job, env_of(job[1])
        try:
            kernel = self._own_kernel(job)
        except ContractError as error:
            return Outcome(Status.SKIPPED, str(error))
        number, case_number = self._numbers[job], self._numbers[case]
        try:
            if case not in self._holdings(env):
                self._call(env, HOUSEKEEPING_S, "add_case", case_number, case)
                self._held[env].add(case)
            refusal = self._call(env, HOUSEKEEPING_S, "admit", number, case_number, variant, kernel)
            if refusal := refusal or self._load(env, case):
                return refusal
            outcome: Outcome = self._call(env, self.timeout_s, "check", number, warm)
        except RequestFailed as failure:
            outcome = replace(failure.outcome, tiling=plain(variant.tiling))
        if outcome.status == Status.OK:
            self._held[env].add(job)
        return replace(outcome, reason=outcome.reason + self._fault(env, outcome))

    def time(self, jobs: Sequence[Job]) -> list[Sample]:
        """Time one call of each of these jobs, in this order."""
        return [self._unready(job) or self._sample("time", job) for job in jobs]

    def capture(self, jobs: Sequence[Job], group: str | None = None) -> list[Sample]:
        """The same in one capture for each worker. A call's time is the sum of its kernels'."""
        samples: dict[Env, Iterator[Sample]] = {}
        for env in dict.fromkeys(env_of(variant) for _, variant in jobs):
            samples[env] = iter(self._capture(env, [job for job in jobs if env_of(job[1]) == env], group))
        return [next(samples[env_of(variant)]) for _, variant in jobs]

    def quieten(self) -> None:
        """Before timing: the caller's threads may still be spinning after its own last work."""
        if self.kind == "cpu":
            let_threads_rest()

    def release(self) -> None:
        """Free the tensors of every case."""
        for env, held in list(self._held.items()):
            if held:
                held.clear()
                with suppress(RequestFailed):
                    self._call(env, HOUSEKEEPING_S, "release")
        self._numbers.clear()

    def _capture(self, env: Env, jobs: Sequence[Job], group: str | None) -> list[Sample]:
        """A capture dies with its worker, so after a failure it is taken again without the culprit."""
        failed: dict[Job, Sample] = {}
        taken: list[Sample] = []
        while (going := [job for job in jobs if job not in failed]) and not taken:
            failed |= {job: failure for job in dict.fromkeys(going) if (failure := self._unready(job))}
            if set(going) <= self._held.get(env, set()):
                try:
                    taken = self._try_capture(env, going, group, failed)
                except RequestFailed as error:
                    failed = dict.fromkeys(going, _failure(error.outcome.reason)) | failed
        samples = iter(taken)
        return [failed.get(job) or next(samples) for job in jobs]

    def _try_capture(
        self, env: Env, jobs: Sequence[Job], group: str | None, failed: dict[Job, Sample]
    ) -> list[Sample]:
        self._call(env, HOUSEKEEPING_S, "start_capture", group)
        samples = []
        for job in jobs:
            samples.append(self._sample("mark", job))
            if samples[-1].failure:
                failed[job] = samples[-1]
                with suppress(RequestFailed):
                    self._call(env, HOUSEKEEPING_S, "finish_capture", len(samples))
                return []
        calls = self._call(env, HOUSEKEEPING_S, "finish_capture", len(jobs))
        return [
            sample._replace(time_us=float(kernels["duration_us"].sum(skipna=False)), kernels=kernels)
            for sample, kernels in zip(samples, calls, strict=True)
        ]

    def _sample(self, method: str, job: Job) -> Sample:
        env = env_of(job[1])
        try:
            return self._call(env, self.timeout_s, method, self._numbers[job])
        except RequestFailed as error:
            return _failure(error.outcome.reason + self._fault(env, error.outcome))

    def _unready(self, job: Job) -> Sample | None:
        """Prepare a job again if another took their worker down. Returns why that failed, if it did."""
        if job in self._held.get(env_of(job[1]), ()):
            return None
        outcome = self.prepare(job)
        return None if outcome.status == Status.OK else _failure(outcome.reason)

    def _fault(self, env: Env, outcome: Outcome) -> str:
        """After a failure, drop a worker whose device has faulted. Returns what to add to the reason."""
        if outcome.status != Status.FAILED or env not in self._held:
            return ""
        try:
            self._call(env, self.timeout_s, "probe")
        except RequestFailed:
            self._site.stop(env)
            self._held.pop(env, None)
            return "; it faulted the device"
        return ""

    def _load(self, env: Env, case: Case) -> Outcome | None:
        if (env, case) not in self._unloadable:
            try:
                self._call(env, HOUSEKEEPING_S, "load", self._numbers[case])
            except RequestFailed as error:
                self._unloadable[env, case] = error.outcome
        return self._unloadable.get((env, case))

    def _own_kernel(self, job: Job) -> Kernel | None:
        case, variant = job
        kernel = find_kernel(type(case), variant.name, self.kind, case.op)
        return None if kernel.built_in else kernel

    def _code_of(self, job: Job) -> str:
        env = env_of(job[1])
        if (which := (env, type(job[0]), job[1].name)) not in self._code:
            try:
                kernel = self._own_kernel(job)
                self._holdings(env)
                self._code[which] = self._call(env, HOUSEKEEPING_S, "identify", kernel) if kernel else ""
            except ContractError:
                self._code[which] = "absent"
            except RequestFailed:
                # Code that cannot be told from other code must match no stored row.
                self._code[which] = uuid.uuid4().hex
        return self._code[which]

    def _holdings(self, env: Env) -> set[Case | Job]:
        if env not in self._held:
            self._site.start([env])
            self._begin(env)
        return self._held[env]

    def _begin(self, env: Env) -> None:
        request = "begin", self._site.device, self.settings, self._site.threads(env)
        self._descriptions[env], self._held[env] = self._call(env, HOUSEKEEPING_S, *request), set()

    def _call(self, env: Env, timeout_s: float, *request: Any) -> Any:
        last, self._last = self._last, env
        if last != env and last in self._held and self.kind == "cpu":
            with suppress(RequestFailed):
                self._send(last, HOUSEKEEPING_S, "rest")
        return self._send(env, timeout_s, *request)

    def _send(self, env: Env, timeout_s: float, *request: Any) -> Any:
        try:
            return self._site.call(env, timeout_s, *request)
        except WorkerLost:
            self._held.pop(env, None)
            raise


def _failure(reason: str) -> Sample:
    return Sample(math.nan, 0.0, reason)
