"""A worker holds cases' inputs on a device, checks variants, and calls them.

Each request runs at most one variant, so the cause of a crash or a hang is known.
"""

import ctypes
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from perfkit.core.case import Case
from perfkit.core.checker import Mismatch
from perfkit.core.kernel import Kernel
from perfkit.core.registry import find_kernel
from perfkit.core.results import ReasonCode
from perfkit.core.variant import Variant
from perfkit.devices import Device, find_device
from perfkit.devices.accelerator import Accelerator
from perfkit.devices.folders import capture_folder
from perfkit.devices.markers import Kernels, Markers
from perfkit.devices.sampling import (
    Sample,
    copy_call,
    end_to_end_us,
    let_threads_rest,
    prepare_cache,
    take_device_sample,
    warm_up,
)
from perfkit.devices.sharing import Watch
from perfkit.errors import require_among
from perfkit.kernels.triton.tiling import backend_options
from perfkit.plain import plain
from perfkit.snapshot.contents import Snapshot
from perfkit.snapshot.imports import Imported, describe_imports
from perfkit.snapshot.placeholders import NotCopied
from perfkit.snapshot.restore import Context, Copy
from perfkit.snapshot.switching import forget_changes
from perfkit.workers import dependencies
from perfkit.workers.checking import LoadedCase
from perfkit.workers.limits import refusal_by_size, why_too_slow
from perfkit.workers.operator_packages import package_files, require_exported_packages
from perfkit.workers.outcome import Outcome, outcome_of
from perfkit.workers.settings import Settings


class JobId(NamedTuple):
    """One variant on one case. The caller numbers both."""

    case: int
    variant: int


class Description(NamedTuple):
    """What a worker adds to each of its rows, and digests of what its results depend on."""

    columns: dict[str, Any]
    counter_passes: list[str | None]
    installed: str
    environment: str
    has_operator_package: bool


def plain_copy(**_inputs: Any) -> None:
    """Stands for a copy of the case's bytes, which a worker times as a variant but does not check."""


class Worker:
    """It is made in the caller and sent to its process, where `describe` opens the device."""

    def __init__(self, device_name: str, settings: Settings, records_reads: bool = False) -> None:
        self._device_name, self._settings, self._records_reads = device_name, settings, records_reads
        self._cases: dict[int, Context] = {}
        self._variants: dict[int, Context] = {}
        self._loaded: dict[int, LoadedCase] = {}
        self._functions: dict[JobId, Callable[..., Any]] = {}
        self._capture = ExitStack()
        self._marked_calls: list[int] = []
        self._watch: Watch | None = None

    @cached_property
    def device(self) -> Device:
        return find_device(self._device_name)

    @cached_property
    def _reads(self) -> dependencies.Reads:
        return dependencies.Reads()

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self.device)

    @property
    def _timer(self) -> str:
        return self.device.timers[0] if self._settings.timer is None else self._settings.timer

    def describe(self, threads: tuple[int, int] | None) -> Description:
        """Open the device. `threads` has torch's thread counts within an operator and between operators."""
        forget_changes()
        device, groups, timer = self.device, self._settings.counter_groups, self._timer
        require_among("sweep", "timer", timer, device.timers)
        if device.kind == "npu":
            require_exported_packages()
        if threads and threads[0] != torch.get_num_threads():
            torch.set_num_threads(threads[0])
        if threads and threads[1] != torch.get_num_interop_threads():
            torch.set_num_interop_threads(threads[1])
        columns = {"device": device.name, "chip": device.chip, "timer": timer, **device.software()}
        return Description(
            columns | {"torch_threads": torch.get_num_threads(), "cache": self._settings.cache},
            list(device.passes(groups)) if groups else [],
            dependencies.installed_digest() if self._records_reads else "",
            dependencies.environment_digest(),
            bool(package_files()),
        )

    def describe_imports(
        self, users: Collection[str], third_party: Collection[str], files: Mapping[str, str]
    ) -> Imported:
        return describe_imports(users, third_party, files)

    def add_case(self, number: int, case: Snapshot | Context) -> None:
        self._cases[number] = self._restored(case)

    def add_variant(self, number: int, variant: Snapshot | Context) -> None:
        """Keep a copy of a variant and its kernel. A built-in kernel is not sent, and is None."""
        self._variants[number] = self._restored(variant)

    def admit(self, job: JobId) -> Outcome | None:
        """Return why this job must be skipped, or None. Allocates nothing."""
        case, variant, kernel = self._parts_of(job)
        with self._case_context(job.case):
            tiling = self._variants[job.variant].run(kernel.checked_tiling, variant, case.op)
            is_loaded, budget_s = job.case in self._loaded, self._settings.effort.budget_s
            return refusal_by_size(case, kernel, tiling, self.device, budget_s, is_loaded)

    def load(self, number: int) -> None:
        """Make a case's inputs and check its contract, once."""
        if number not in self._loaded:
            with self._case_context(number), self._recording_reads():
                self._loaded[number] = LoadedCase(self._cases[number].value, self.device, self._settings)

    def check(self, job: JobId, warm: bool) -> Outcome:
        """Check a job's result. With `warm`, warm it up and check it again."""
        return replace(self._check(job, warm), moved_bytes=self._loaded[job.case].moved_bytes)

    def _check(self, job: JobId, warm: bool) -> Outcome:
        case, variant, kernel = self._parts_of(job)
        context, loaded = self._variants[job.variant], self._loaded[job.case]
        tiling = plain(variant.tiling)
        try:
            with self._case_context(job.case), self._recording_reads():
                launch = context.run(kernel.launch, variant, case.op, loaded.inputs)
                self._functions[job], tiling = launch.function, plain(launch.tiling)
                if variant.function is plain_copy:
                    copy = copy_call(loaded.moved_bytes, self.device)
                    self._functions[job] = lambda **_: copy()
                max_error = self._check_result(job)
                if self._timer == "graph" and isinstance(self.device, Accelerator):
                    self._functions[job] = context.run(self.device.as_graph, self._call_of(job))
                    max_error = self._check_result(job)
                if warm:
                    if reason := self._warm_up(job):
                        return Outcome(ReasonCode.TOO_SLOW, reason, tiling)
                    # Again, because a compiler or an autotuner may have switched to other code by now.
                    max_error = self._check_result(job)
                    self._require_stream_order(job)
                return Outcome(tiling=tiling, max_error=max_error, call_us=self._end_to_end_us(job))
        except (Exception, SystemExit) as error:
            loaded.repair_inputs()
            return outcome_of(error, tiling)
        finally:
            context.settle()

    def _check_result(self, job: JobId) -> float:
        if self._is_copy(job):
            return math.nan
        case, variant, kernel = self._parts_of(job)
        context, loaded = self._variants[job.variant], self._loaded[job.case]

        def launch() -> Callable[..., Any]:
            return partial(context.call, context.run(kernel.launch, variant, case.op, loaded.inputs).function)

        return loaded.check(partial(context.call, self._functions[job]), launch)

    def _warm_up(self, job: JobId) -> str:
        """Warm a job up. Returns why it is too slow to time, or empty text."""
        context, loaded = self._variants[job.variant], self._loaded[job.case]
        budget_s = self._settings.effort.budget_s
        call_us = context.run(warm_up, self.device, self._call_of(job), budget_s, loaded.reset_updated)
        self._require_intact_inputs(loaded)
        return why_too_slow(call_us, budget_s)

    def _require_stream_order(self, job: JobId) -> None:
        if self._timer == "event" and isinstance(self.device, Accelerator) and not self._is_copy(job):
            function = partial(self._variants[job.variant].call, self._functions[job])
            self._loaded[job.case].require_stream_order(function, self.device)

    def _end_to_end_us(self, job: JobId) -> float | None:
        if self._timer == "wall":
            return None
        arguments = (
            self.device,
            self._call_of(job),
            self._settings.cache,
            self._loaded[job.case].reset_updated,
        )
        return self._variants[job.variant].run(end_to_end_us, *arguments)

    def time(self, job: JobId) -> Sample:
        loaded, check_result = self._loaded[job.case], partial(self._check_timed, job)
        with self._timing(job):
            call, cache = self._call_of(job), self._settings.cache
            return take_device_sample(
                self.device, call, cache, loaded.overwrite_outputs, check_result, loaded.reset_updated
            )

    def start_capture(self, group: str | None) -> None:
        markers, self._marked_calls = self._markers, []
        with ExitStack() as opening:
            self._folder = opening.enter_context(capture_folder())
            self._recording = opening.enter_context(ExitStack())
            self._recording.enter_context(self.device.profiling(self._folder, group))
            markers.begin()
            self._capture = opening.pop_all()

    def mark(self, job: JobId) -> Sample:
        """Call a job between markers. Its time comes with the capture's end."""
        call, loaded = self._call_of(job), self._loaded[job.case]
        start_s = time.perf_counter()
        with self._timing(job):
            loaded.overwrite_outputs()
            prepare_cache(self.device, call, self._settings.cache, loaded.reset_updated)
            result = self._markers.around(call)
            spent_s = time.perf_counter() - start_s
            self._check_timed(job, result)
        self._marked_calls.append(self._markers.calls - 1)
        return Sample(math.nan, spent_s)

    def finish_capture(self) -> tuple[list[Kernels], str]:
        """Return the kernels of each call that `mark` finished, and how the markers were found."""
        with self._capture:
            self._recording.close()
            calls = self._markers.split(self.device.read_recording(self._folder))
        return [calls[number] for number in self._marked_calls], self._markers.method

    def files_read(self) -> dict[str, str]:
        """Return a digest of each file that the variants and cases here have read."""
        return self._reads.digests()

    def file_digests(self, paths: Collection[str]) -> dict[str, str]:
        return {path: dependencies.path_digest(path) for path in paths}

    def triton_options(self) -> tuple[str, ...]:
        return backend_options(self.device.kind)

    def free_bytes(self) -> tuple[int, int]:
        """Return the free memory of the device and of its host."""
        return self.device.free_bytes(), find_device("cpu").free_bytes()

    def saw_others(self) -> bool | None:
        """Return whether another program used the device since the last call. The first call cannot tell."""
        if self._watch:
            return self._watch.saw_others()
        self._watch = Watch(self.device)
        return None

    def probe(self) -> None:
        """Raises if the device has faulted, after which every call in this process would fail."""
        torch.ones(1, device=self.device.name).add(1).item()
        self.device.synchronise()

    def exit(self) -> None:
        """End this process as a C program does. The NPU's runtime writes the rest of its log only then."""
        ctypes.pythonapi.exit(0)

    def wait_until_idle(self) -> None:
        let_threads_rest()

    def drop_variant(self, number: int) -> None:
        self._variants.pop(number, None)
        self._functions = {
            job: function for job, function in self._functions.items() if job.variant != number
        }

    def drop_cases(self) -> None:
        self._capture.close()
        self._cases, self._loaded, self._functions = {}, {}, {}
        # This also frees an accelerator's cached memory, for the other processes on it.
        self.device.free_bytes()

    def _restored(self, source: Snapshot | Context) -> Context:
        if isinstance(source, Context):
            return source
        if self._records_reads:
            self._reads.add_named(source.named_files)
        with self._recording_reads():
            try:
                return Copy(source)
            except Exception as error:
                raise NotCopied(
                    f"a worker could not load it ({outcome_of(error).reason}); try isolate=False"
                ) from None

    def _parts_of(self, job: JobId) -> tuple[Case, Variant, Kernel]:
        case, (variant, kernel) = self._cases[job.case].value, self._variants[job.variant].value
        return case, variant, kernel or find_kernel(type(case), variant.name, self.device.kind, case.op)

    def _call_of(self, job: JobId) -> Callable[[], Any]:
        return partial(self._functions[job], **self._loaded[job.case].inputs)

    def _is_copy(self, job: JobId) -> bool:
        return self._variants[job.variant].value[0].function is plain_copy

    def _check_timed(self, job: JobId, result: Any) -> None:
        if not self._is_copy(job):
            with self._variants[job.variant].paused():
                self._loaded[job.case].check_timed(result)

    def _case_context(self, number: int) -> AbstractContextManager[None]:
        return self._cases[number].active() if self._cases[number].has_globals else nullcontext()

    def _recording_reads(self) -> AbstractContextManager[None]:
        return self._reads.recording() if self._records_reads else nullcontext()

    @contextmanager
    def _timing(self, job: JobId) -> Iterator[None]:
        try:
            with self._case_context(job.case), self._recording_reads(), self._variants[job.variant].active():
                yield
        except Exception:
            # The other variants must not inherit any damage.
            self._loaded[job.case].repair_inputs()
            raise

    def _require_intact_inputs(self, loaded: LoadedCase) -> None:
        if changed := loaded.repair_inputs():
            raise Mismatch(f"in its warm-up, it changed its input {', '.join(changed)}")
