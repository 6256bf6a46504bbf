"""One run: cases whose variants are sampled in the same rounds, and the rows that come of it."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from perfkit.bench.attribution import kernel_columns
from perfkit.bench.intervals import estimate
from perfkit.bench.limits import why_too_large
from perfkit.bench.rounds import Effort, Series, sample_in_rounds
from perfkit.bench.worker import Job, LocalWorker, Outcome, Worker, outcome_of
from perfkit.devices import Device
from perfkit.errors import ContractError
from perfkit.kernels import Variant, find_kernel
from perfkit.kernels.variant import build_tiling
from perfkit.results import Status
from perfkit.specs import Case

# An export takes seconds however few calls it holds, so a capture takes as many rounds as this.
ROUNDS_PER_CAPTURE = 20
COUNTER_ROUNDS = 3


@dataclass(frozen=True)
class Settings:
    device: Device
    cache: str
    timer: str
    counter_groups: Sequence[str]
    effort: Effort
    seed: int
    soc: str | None


class Run:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._worker: Worker = LocalWorker(
            settings.device, settings.cache, settings.seed, settings.effort.budget_s, settings.soc
        )
        self._outcomes: dict[Job, Outcome] = {}

    def add(self, case: Case, variants: Sequence[Variant]) -> None:
        refusals = {variant: self._refusal(case, variant) for variant in variants}
        admitted = [variant for variant, refusal in refusals.items() if refusal is None]
        prepared = dict(zip(admitted, self._worker.prepare(case, admitted), strict=True))
        self._outcomes |= {(case, variant): refusals[variant] or prepared[variant] for variant in variants}

    def measure(self) -> Iterator[tuple[Case, dict[str, Any]]]:
        settings, device = self._settings, self._settings.device
        timed = self._time([job for job, outcome in self._outcomes.items() if outcome.status == Status.OK])
        outcomes = self._outcomes | {
            job: _after(self._outcomes[job], series) for job, series in timed.items()
        }
        timed = {job: series for job, series in timed.items() if outcomes[job].status == Status.OK}
        captured = self._kernel_columns(timed)
        shared = {
            "device": device.name,
            "chip": device.chip,
            "timer": settings.timer,
            "cache": settings.cache,
        }
        shared |= {"origin": "measured", "run": uuid.uuid4().hex[:12], **device.software()}
        for job, outcome in outcomes.items():
            samples_us = timed[job].samples_us if job in timed else []
            yield job[0], _row(*job, outcome, samples_us) | shared | captured.get(job, {})

    def release(self) -> None:
        self._worker.release()

    def _refusal(self, case: Case, variant: Variant) -> Outcome | None:
        """What can be said against a call without making its inputs."""
        device = self._settings.device
        try:
            kernel = find_kernel(type(case), variant.name, device.kind, case.op)
        except ContractError as error:
            return Outcome(Status.SKIPPED, str(error))
        try:
            tiling = build_tiling(kernel.tiling, variant, case.op)
        except Exception as error:
            return outcome_of(error, variant.tiling)
        reason = why_too_large(case, kernel, tiling, device, self._settings.effort.budget_s)
        return Outcome(Status.SKIPPED, reason, variant.tiling) if reason else None

    def _time(self, jobs: Sequence[Job]) -> dict[Job, Series]:
        effort, seed = self._settings.effort, self._settings.seed
        if self._settings.timer != "kernel":
            return sample_in_rounds(self._worker.time, jobs, effort, seed)
        slowest_s = max([1.0, *(self._outcomes[job].call_us for job in jobs)]) / 1e6
        rounds = int(min(ROUNDS_PER_CAPTURE, max(1, effort.budget_s / slowest_s)))
        return sample_in_rounds(self._worker.capture, jobs, effort, seed, rounds)

    def _kernel_columns(self, timed: dict[Job, Series]) -> dict[Job, dict[str, Any]]:
        """Counters come from passes of their own, so that collecting them cannot disturb the times."""
        settings = self._settings
        columns = {job: kernel_columns(series.captured) for job, series in timed.items() if series.captured}
        for group in settings.device.passes(settings.counter_groups) if settings.counter_groups else ():
            capture, brief = partial(self._worker.capture, group=group), Effort(max_rounds=COUNTER_ROUNDS)
            for job, series in sample_in_rounds(
                capture, list(timed), brief, settings.seed, COUNTER_ROUNDS
            ).items():
                earlier = columns.get(job, {})
                if series.failure:
                    columns[job] = earlier | {
                        "reason": f"timed, but its counters were lost: {series.failure}"
                    }
                else:
                    columns[job] = kernel_columns(series.captured, earlier.get("main_kernel")) | earlier
        return columns


def _after(outcome: Outcome, series: Series) -> Outcome:
    if series.failure:
        return replace(outcome, status=Status.FAILED, reason=series.failure)
    if idle := sum(kernels.empty for kernels in series.captured):
        # Zero would rank an operator that fell back to the host as the fastest of all.
        reason = f"{idle} of {len(series.captured)} calls launched no kernel to time; try timer='event'"
        return replace(outcome, status=Status.SKIPPED, reason=reason)
    if any(map(math.isnan, series.samples_us)):
        return replace(outcome, status=Status.FAILED, reason="the capture lacks a kernel's duration")
    return outcome


def _row(case: Case, variant: Variant, outcome: Outcome, samples_us: list[float]) -> dict[str, Any]:
    row = {"case": repr(case), "op": case.op, "variant": variant.label, **case.columns()}
    row |= {"status": outcome.status.value, "reason": outcome.reason, "tiling": outcome.tiling}
    row |= {
        "flops": case.flops,
        "bytes": case.bytes,
        "max_error": outcome.max_error,
        "samples_us": samples_us,
    }
    if samples_us:
        time_us, lo_us, hi_us = estimate(samples_us)
        row |= {"time_us": time_us, "time_lo_us": lo_us, "time_hi_us": hi_us}
        row |= {"tflops": row["flops"] / time_us / 1e6, "gb_per_s": row["bytes"] / time_us / 1e3}
    return row
