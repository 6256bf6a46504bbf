"""One sweep's workers on one device. A lost worker costs the job that it was running, and no other."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.registry import kernel_for
from perfkit.core.results import ReasonCode, Status
from perfkit.core.variant import Variant
from perfkit.devices.sampling import Sample, let_threads_rest
from perfkit.errors import ContractError, Refused
from perfkit.plain import plain
from perfkit.profiles.summary import busy_us
from perfkit.snapshot.caller import Caller
from perfkit.snapshot.placeholders import ModuleNeeded, WorkerNeeded
from perfkit.workers.handle import (
    HOUSEKEEPING_S,
    Env,
    Launcher,
    RequestFailed,
    Result,
    WorkerHandle,
    WorkerLost,
)
from perfkit.workers.outcome import Outcome
from perfkit.workers.settings import Settings
from perfkit.workers.snapshots import MODULE, Snapshots, env_of
from perfkit.workers.worker import Description, JobId, Worker

Job = tuple[Case, Variant]

# A profiler sometimes loses launches, or fails to export. One attempt may go to finding the right markers.
CAPTURE_ATTEMPTS = 4


@dataclass
class _Running:
    """A live worker and what it holds."""

    handle: WorkerHandle
    description: Description | None = None
    contents: set[int] = field(default_factory=set)
    ready: set[Job] = field(default_factory=set)


@contextmanager
def open_session(
    launcher: Launcher,
    settings: Settings,
    caller: Caller,
    variants: Sequence[Variant],
    records_reads: bool,
    is_wanted: Callable[[], bool] = lambda: True,
) -> Iterator["Session"]:
    with launcher.claim(is_wanted):
        session = Session(launcher, settings, caller, records_reads)
        try:
            session.start(variants)
            yield session
        finally:
            session.stop()


class Session:
    """Variants share a worker, unless one has an `env` or has changed something that cannot be undone."""

    def __init__(self, launcher: Launcher, settings: Settings, caller: Caller, records_reads: bool) -> None:
        self.kind = launcher.kind
        self.is_isolated = launcher.is_isolated
        self.has_cpu_turn = launcher.is_local and launcher.kind == "cpu"
        self.settings = settings
        self.timeout_s = settings.effort.step_timeout_s
        self.snapshots = Snapshots(launcher, settings, caller)
        self.failures: dict[Job, Outcome] = {}
        """Why a job's last sample failed."""
        self.attributions: dict[Job, str] = {}
        """How the markers were found in a job's last capture."""
        self.runtime_logs: dict[object, str] = {}
        """What the runtime has logged about the files of each variant's kernels."""
        self._launcher = launcher
        self._threads = caller.threads
        self._records_reads = records_reads
        self._workers: dict[Env | Variant, _Running] = {}
        self._descriptions: dict[Env, Description] = {}
        self._alone: set[Variant] = set()
        self._files: dict[Env, dict[str, str]] = defaultdict(dict)
        self._numbers: dict[object, int] = defaultdict(itertools.count().__next__)
        self._unloadable: dict[tuple[Env, Case], Outcome] = {}
        self._last: _Running | None = None

    def start(self, variants: Sequence[Variant]) -> None:
        """Start these variants' workers at once, so that a bad `env` shows before anything is measured."""
        examples = list({self._key_of(variant): variant for variant in variants}.values()) or [Variant("any")]
        for variant in examples:
            self._launch(variant)
        for variant in examples:
            try:
                self._worker_for(variant)
            except RequestFailed as failure:
                where = f"with the env {list(variant.env)}" if variant.env else f"on {self._launcher.device}"
                reason = f"the worker process failed to start {where}: {failure.outcome.reason}"
                raise failure.cause or Refused("sweep", reason) from None
        self.timer: str = self.description(examples[0]).columns["timer"]
        self.counter_passes = self.description(examples[0]).counter_passes

    def stop(self) -> None:
        while self._workers:
            self._workers.popitem()[1].handle.stop()

    def description(self, variant: Variant) -> Description:
        return self._descriptions[env_of(variant)]

    def kernel_of(self, job: Job) -> Kernel | None:
        """Return the kernel to send, or None for a built-in one. Raises if the job has no kernel here."""
        case, variant = job
        kernel = kernel_for(case, variant, self.kind, case.op)
        return None if kernel.built_in else kernel

    def is_alone(self, variant: Variant) -> bool:
        """Return whether a variant has a worker to itself."""
        return variant in self._alone or bool(variant.build_result and variant.build_result.needs_own_worker)

    def worker_count(self, jobs: Collection[Job]) -> int:
        return len({self._key_of(variant) for _, variant in jobs})

    def prepare(self, job: Job, warm: bool = True) -> Outcome:
        """Check a job and make it ready to be timed. Without `warm` it is not warmed up."""
        try:
            self.kernel_of(job)
        except ContractError as error:
            return Outcome(ReasonCode.UNAVAILABLE, str(error))
        if job[1].build_result and job[1].build_result.failure:
            return Outcome(ReasonCode.BUILD_FAILED, job[1].build_result.failure, plain(job[1].tiling))
        while True:
            try:
                outcome = self._prepare(job, warm)
            except RequestFailed as failure:
                if self._recover(job, failure):
                    continue
                outcome = failure.outcome
            return self._with_fault(job, replace(outcome, tiling=outcome.tiling or plain(job[1].tiling)))

    def call_in_new_process(self, job: Job) -> None:
        """Check a job whose `env` no other has, and end its worker. Another machine's logs cannot be read."""
        if self._launcher.is_local and self.is_isolated:
            self.prepare(job, warm=False)
            if worker := self._workers.get(self._key_of(job[1])):
                with suppress(RequestFailed), self._using(worker) as handle:
                    handle.call(self.timeout_s, Worker.exit)

    def time(self, jobs: Sequence[Job]) -> list[Sample]:
        """Time one call of each of these jobs, in this order."""
        samples = []
        for job in jobs:
            sample = None
            while sample is None:
                sample = self._make_ready(job) or self._sample(job, Worker.time)
            samples.append(sample)
        return samples

    def capture(self, jobs: Sequence[Job], group: str | None = None) -> list[Sample]:
        """Time the calls in one capture for each worker. A call's time is how long its kernels ran."""
        failed: dict[Job, Sample] = {}
        finished: dict[Job, list[Sample]] = {}
        # If a worker is lost, its capture is taken again without the job that was running.
        while remaining := [job for job in jobs if job not in failed and job not in finished]:
            key = self._key_of(remaining[0][1])
            finished |= self._capture(
                [job for job in remaining if self._key_of(job[1]) == key], group, failed
            )
        return [failed.get(job) or finished[job].pop(0) for job in jobs]

    def free_bytes(self) -> tuple[int, ...]:
        """Return the free memory of the device and of its host, or nothing if no worker can tell."""
        return self._ask_a_worker(Worker.free_bytes) or ()

    def triton_options(self) -> tuple[str, ...]:
        """Return the launch options of the Triton backend that the workers have."""
        return self._ask_a_worker(Worker.triton_options) or ()

    def saw_others(self) -> bool | None:
        """Return whether another program used the device since the last call, or None if that is unknown."""
        return self._ask_a_worker(Worker.saw_others)

    def wait_until_idle(self) -> None:
        """Wait for the caller's threads, which may still be spinning after its last work."""
        if self.kind == "cpu":
            let_threads_rest()

    def files_read(self, variant: Variant) -> dict[str, str]:
        """Return a digest of each file that this variant's worker has read."""
        self._collect_files(variant)
        return self._files[env_of(variant)] | self.snapshots.included_digests(variant)

    def file_digests(self, variant: Variant, paths: Collection[str]) -> dict[str, str]:
        """Return the same entries as `files_read` gave, as they are now."""
        modules = self.snapshots.module_digests([path for path in paths if path.startswith(MODULE)])
        with self._using(self._worker_for(variant)) as handle:
            return handle.call(HOUSEKEEPING_S, Worker.file_digests, paths) | modules

    def drop_cases(self) -> None:
        """Free the tensors of every case."""
        cases = {self._numbers.pop(item) for item in list(self._numbers) if isinstance(item, Case)}
        self._unloadable.clear()
        for worker in list(self._workers.values()):
            worker.contents -= cases
            worker.ready.clear()
            with suppress(RequestFailed), self._using(worker):
                worker.handle.call(HOUSEKEEPING_S, Worker.drop_cases)

    def drop_variant(self, job: Job) -> None:
        """Free the worker's copy of a variant. It is sent again if it is needed."""
        variant, number = job[1], self._id_of(job).variant
        if worker := self._workers.get(self._key_of(variant)):
            worker.contents.discard(number)
            worker.ready = {other for other in worker.ready if other[1] != variant}
            if self.is_alone(variant):
                self._stop(worker)
                return
            with suppress(RequestFailed), self._using(worker):
                worker.handle.call(HOUSEKEEPING_S, Worker.drop_variant, number)

    def _ask_a_worker(self, method: Callable[[Worker], Result]) -> Result | None:
        if worker := next((worker for worker in self._workers.values() if worker.description), None):
            with suppress(RequestFailed), self._using(worker) as handle:
                return handle.call(HOUSEKEEPING_S, method)
        return None

    def _prepare(self, job: Job, warm: bool) -> Outcome:
        case, variant = job
        job_id = self._id_of(job)
        worker = self._worker_for(variant)
        with self._using(worker) as handle:
            if job_id.case not in worker.contents:
                handle.call(HOUSEKEEPING_S, Worker.add_case, job_id.case, self.snapshots.case_to_send(case))
                worker.contents.add(job_id.case)
            if job_id.variant not in worker.contents:
                copy = self.snapshots.variant_to_send(variant, self.kernel_of(job))
                handle.call(HOUSEKEEPING_S, Worker.add_variant, job_id.variant, copy)
                worker.contents.add(job_id.variant)
            if refusal := handle.call(HOUSEKEEPING_S, Worker.admit, job_id):
                return refusal
            if (env_of(variant), case) in self._unloadable:
                return self._unloadable[env_of(variant), case]
            try:
                handle.call(HOUSEKEEPING_S, Worker.load, job_id.case)
            except RequestFailed as failure:
                if not failure.cause:
                    self._unloadable[env_of(variant), case] = failure.outcome
                raise
            outcome = handle.call(self.timeout_s, Worker.check, job_id, warm)
        self._collect_files(variant)
        if outcome.is_ok:
            worker.ready.add(job)
        return outcome

    def _collect_files(self, variant: Variant) -> None:
        if self._records_reads and (worker := self._workers.get(self._key_of(variant))):
            with suppress(RequestFailed), self._using(worker) as handle:
                self._files[env_of(variant)] = (
                    handle.call(HOUSEKEEPING_S, Worker.files_read) | self._files[env_of(variant)]
                )

    def _recover(self, job: Job, failure: RequestFailed) -> bool:
        """Give a job the module or the worker that it asked for. Returns whether to try it again."""
        variant, cause = job[1], failure.cause
        if isinstance(cause, ModuleNeeded) and self.snapshots.include(cause.args[0], variant):
            # The import that was stopped halfway may have left something behind.
            self._stop(self._launch(variant))
            return True
        if isinstance(cause, WorkerNeeded) and not self.is_alone(variant) and self.is_isolated:
            self.drop_variant(job)
            self._alone.add(variant)
            return True
        return False

    def _capture(
        self, jobs: Sequence[Job], group: str | None, failed: dict[Job, Sample], attempt: int = 1
    ) -> dict[Job, list[Sample]]:
        """Take one capture in one worker, and add to `failed`. Returns nothing if it must be taken again."""
        for job in dict.fromkeys(jobs):
            if failure := self._make_ready(job):
                failed[job] = failure
        worker = self._workers.get(self._key_of(jobs[0][1]))
        if not (worker and worker.ready.issuperset(jobs)):
            return {}
        marked = []
        try:
            with self._using(worker) as handle:
                handle.call(HOUSEKEEPING_S, Worker.start_capture, group)
                for job in jobs:
                    if job in failed:
                        continue
                    sample = self._sample(job, Worker.mark)
                    if sample and sample.failure:
                        failed[job] = sample
                    elif sample:
                        marked.append((job, sample))
                    if worker not in self._workers.values():
                        return {}
                    if sample is None:
                        # The job has moved to a worker of its own.
                        with suppress(RequestFailed), self._using(worker):
                            handle.call(HOUSEKEEPING_S, Worker.finish_capture)
                        return {}
                calls, attribution = handle.call(HOUSEKEEPING_S, Worker.finish_capture)
        except RequestFailed as error:
            jobs = [job for job in jobs if job not in failed]
            if jobs and error.outcome.code == ReasonCode.CAPTURE_FAILED and attempt < CAPTURE_ATTEMPTS:
                return self._capture(jobs, group, failed, attempt + 1)
            failed.update({job: self._failed(job, error.outcome) for job in jobs})
            return {}
        samples = defaultdict(list)
        for (job, sample), kernels in zip(marked, calls, strict=True):
            samples[job].append(sample._replace(time_us=busy_us(kernels), kernels=kernels))
        self.attributions |= dict.fromkeys(samples, attribution)
        return samples

    def _sample(self, job: Job, method: Callable[[Worker, JobId], Sample]) -> Sample | None:
        """Return a sample, or None if the job must be prepared and sampled again."""
        try:
            with self._using(self._worker_for(job[1])) as handle:
                return handle.call(self.timeout_s, method, self._id_of(job))
        except RequestFailed as failure:
            if self._recover(job, failure):
                return None
            return self._failed(job, self._with_fault(job, failure.outcome))

    def _make_ready(self, job: Job) -> Sample | None:
        """Prepare a job again if its worker no longer holds it. Returns a failed sample if that fails."""
        worker = self._workers.get(self._key_of(job[1]))
        if worker and job in worker.ready:
            return None
        outcome = self.prepare(job)
        return None if outcome.is_ok else self._failed(job, outcome)

    def _failed(self, job: Job, outcome: Outcome) -> Sample:
        self.failures[job] = outcome
        return Sample(math.nan, 0.0, outcome.reason or outcome.code)

    def _with_fault(self, job: Job, outcome: Outcome) -> Outcome:
        """After a failure, stop a worker whose device has faulted, and say so."""
        worker = self._workers.get(self._key_of(job[1]))
        if worker and outcome.needs_new_worker:
            self._stop(worker)
        if outcome.status != Status.FAILED or not worker:
            return outcome
        try:
            worker.handle.call(self.timeout_s, Worker.probe)
        except RequestFailed:
            self._stop(worker)
            return replace(
                outcome, code=ReasonCode.DEVICE_FAULT, reason=f"{outcome.reason}; it faulted the device"
            )
        return outcome

    def _id_of(self, job: Job) -> JobId:
        # One variant may stand for a different kernel on each operator.
        return JobId(self._numbers[job[0]], self._numbers[job[1], self.kernel_of(job)])

    def _key_of(self, variant: Variant) -> Env | Variant:
        return variant if self.is_alone(variant) else env_of(variant)

    def _launch(self, variant: Variant) -> _Running:
        if (key := self._key_of(variant)) not in self._workers:
            worker = self._launcher.new_worker(self.settings, self._records_reads)
            self._workers[key] = _Running(WorkerHandle(worker, self._launcher.launch(env_of(variant))))
        return self._workers[key]

    def _worker_for(self, variant: Variant) -> _Running:
        if self.is_alone(variant) and not self.is_isolated:
            reason = f"expected True, since the build of {variant.label} needs a process of its own"
            raise ContractError("sweep", "isolate", False, reason)
        worker = self._launch(variant)
        if worker.description is None:
            sets_threads = any(name.endswith("_NUM_THREADS") for name in variant.env)
            threads = self._threads if self._launcher.is_local and not sets_threads else None
            with self._using(worker) as handle:
                worker.description = handle.call(HOUSEKEEPING_S, Worker.describe, threads)
            self._descriptions.setdefault(env_of(variant), worker.description)
        return worker

    @contextmanager
    def _using(self, worker: _Running) -> Iterator[WorkerHandle]:
        """Let the last worker's threads stop first. Forget this one if it is lost."""
        last, self._last = self._last, worker
        if last and last is not worker and last in self._workers.values() and self.kind == "cpu":
            try:
                last.handle.call(HOUSEKEEPING_S, Worker.wait_until_idle)
            except RequestFailed:
                self._stop(last)
        try:
            yield worker.handle
        except WorkerLost:
            self._stop(worker)
            raise

    def _stop(self, worker: _Running) -> None:
        self._workers = {key: other for key, other in self._workers.items() if other is not worker}
        worker.handle.stop()
