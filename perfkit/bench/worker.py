"""A worker holds cases' inputs on a device, checks variants, and runs blocks of their calls."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch

from perfkit.bench.attribution import Markers, split_by_call
from perfkit.bench.rounds import Sample, prepare_cache, take_sample, warm_up
from perfkit.devices import Device
from perfkit.errors import ContractError, Unavailable
from perfkit.kernels import Variant, find_kernel
from perfkit.kernels.registry import Launch
from perfkit.results import Status
from perfkit.specs import Case
from perfkit.specs.accuracy import Mismatch
from perfkit.specs.tensors import checksum, copied

Job = tuple[Case, Variant]

_STATUS_OF = {Mismatch: Status.WRONG, Unavailable: Status.SKIPPED, ContractError: Status.REJECTED}


@dataclass(frozen=True)
class Outcome:
    """Whether a variant may be timed, and if not, why."""

    status: Status
    reason: str = ""
    tiling: dict[str, Any] = field(default_factory=dict)
    max_error: float = math.nan
    call_us: float = math.nan


class Worker(Protocol):
    """All that a sweep asks of a worker. Only plain data crosses it, so one could live in another process."""

    def prepare(self, case: Case, variants: Sequence[Variant]) -> list[Outcome]:
        """Make the inputs, check the contract once, then check and warm up each variant."""

    def time(self, jobs: Sequence[Job]) -> list[Sample]:
        """Time one call of each of these prepared jobs, in this order."""

    def capture(self, jobs: Sequence[Job], group: str | None = None) -> list[Sample]:
        """The same in one capture, with these counters. A call's time is the sum of its kernels'."""

    def release(self) -> None:
        """Free the tensors of every prepared case."""


class LocalWorker:
    """A worker in this process."""

    def __init__(self, device: Device, cache: str, seed: int, budget_s: float, soc: str | None) -> None:
        self._device, self._cache, self._seed, self._budget_s = device, cache, seed, budget_s
        self._soc = soc
        self._loaded: dict[Case, _LoadedCase] = {}
        self._launches: dict[Job, Launch] = {}

    def prepare(self, case: Case, variants: Sequence[Variant]) -> list[Outcome]:
        if not variants:
            return []
        try:
            self._loaded[case] = _LoadedCase(case, self._device, self._seed, self._soc)
            return [self._prepare(case, variant) for variant in variants]
        except Exception as error:
            return [outcome_of(error)] * len(variants)

    def time(self, jobs: Sequence[Job]) -> list[Sample]:
        return [_or_failure(partial(take_sample, self._device, self._call(job), self._cache)) for job in jobs]

    def capture(self, jobs: Sequence[Job], group: str | None = None) -> list[Sample]:
        samples: list[Sample] = []

        def marked(markers: Markers, call: Callable[[], Any]) -> Sample:
            start_s = time.perf_counter()
            markers.around(call, before=partial(prepare_cache, self._device, call, self._cache))
            return Sample(math.nan, time.perf_counter() - start_s)

        def run(markers: Markers) -> None:
            samples.extend(_or_failure(partial(marked, markers, self._call(job))) for job in jobs)

        try:
            # The markers are made first: filling one is itself a kernel on it, and would read as a mark.
            kernels = self._device.capture(partial(run, Markers(self._device)), group)
            calls = split_by_call(kernels, len(jobs))
        except Exception as error:
            return [Sample(math.nan, 0.0, outcome_of(error).reason)] * len(jobs)
        return [
            sample._replace(time_us=float(kernels["duration_us"].sum(skipna=False)), kernels=kernels)
            for sample, kernels in zip(samples, calls, strict=True)
        ]

    def release(self) -> None:
        self._loaded, self._launches = {}, {}

    def _prepare(self, case: Case, variant: Variant) -> Outcome:
        outcome = self._try_out(case, variant)
        if changed := self._loaded[case].changed_inputs():
            # The other variants must not inherit the damage.
            del self._loaded[case]
            self._loaded[case] = _LoadedCase(case, self._device, self._seed, self._soc)
            return Outcome(Status.WRONG, f"it changed its input {', '.join(changed)}", outcome.tiling)
        return outcome

    def _try_out(self, case: Case, variant: Variant) -> Outcome:
        loaded, tiling = self._loaded[case], {}
        try:
            kernel = find_kernel(type(case), variant.name, self._device.kind, case.op)
            launch = self._launches[case, variant] = kernel.launch(variant, case.op, loaded.inputs)
            tiling = launch.tiling
            loaded.check(launch)
            call_us = warm_up(self._device, partial(launch.function, **loaded.inputs), self._budget_s)
            if call_us > self._budget_s * 1e6:
                reason = f"one call took {call_us / 1e6:.3g} s, over the time budget of {self._budget_s:g} s"
                return Outcome(Status.SKIPPED, reason, tiling)
            # Again, because a compiler or an autotuner may have switched to other code by now.
            return Outcome(Status.OK, "", tiling, loaded.check(launch), call_us)
        except (Exception, SystemExit) as error:
            return outcome_of(error, tiling)

    def _call(self, job: Job) -> Callable[[], Any]:
        return partial(self._launches[job].function, **self._loaded[job[0]].inputs)


def _or_failure(take: Callable[[], Sample]) -> Sample:
    try:
        return take()
    except (Exception, SystemExit) as error:
        return Sample(math.nan, 0.0, outcome_of(error).reason)


def outcome_of(error: BaseException, tiling: dict[str, Any] | None = None) -> Outcome:
    for kind, status in _STATUS_OF.items():
        if isinstance(error, kind):
            return Outcome(status, str(error), tiling or {})
    return Outcome(Status.FAILED, f"{type(error).__name__}: {error}", tiling or {})


class _LoadedCase:
    def __init__(self, case: Case, device: Device, seed: int, soc: str | None) -> None:
        on_host = case.operator.check(case.inputs("cpu", seed), soc or device.soc)
        self.case, self._device, self._checker = case, device, case.checker(on_host)
        self.inputs = on_host if device.kind == "cpu" else copied(on_host, device.name)
        self._written = [output.name for output in self._checker.outputs if output.name in on_host]
        self._checksums = {
            name: checksum(value) for name, value in on_host.items() if name not in self._written
        }

    def check(self, launch: Launch) -> float:
        self._spoil_outputs()
        result = launch.function(**self.inputs)
        self._device.synchronise()
        error = self._checker(result)
        # An output that is passed in must hold the result too, whatever the variant returned.
        passed_in = [self.inputs[name] for name in self._written]
        return self._checker(passed_in) if any(tensor is not result for tensor in passed_in) else error

    def changed_inputs(self) -> list[str]:
        try:
            return [name for name, before in self._checksums.items() if checksum(self.inputs[name]) != before]
        except RuntimeError:
            # A faulted device fails every copy. The variant's own error is the one to report.
            return []

    def _spoil_outputs(self) -> None:
        """Overwrite the memory that outputs will take, or a variant could pass on the last one's result."""
        for name, shape, dtype in self._checker.outputs:
            spoilt = self.inputs.get(name, torch.empty(shape, dtype=dtype, device=self._device.name))
            spoilt.fill_(math.nan if dtype.is_floating_point or dtype.is_complex else -2)
