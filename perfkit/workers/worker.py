"""A worker holds cases' inputs on a device, checks variants, and calls them.

Each request runs at most one variant, so the cause of a crash or a hang is known.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import pandas as pd
import torch

from perfkit.core.case import Case
from perfkit.core.checker import Mismatch
from perfkit.core.kernel import Kernel
from perfkit.core.registry import find_kernel
from perfkit.core.results import ReasonCode
from perfkit.core.variant import Variant
from perfkit.devices import Device, find_device
from perfkit.devices.folders import capture_folder
from perfkit.devices.markers import Markers, split_by_call
from perfkit.devices.sampling import Sample, let_threads_rest, prepare_cache, take_sample, warm_up
from perfkit.errors import require_among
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


class Worker:
    """It is made in the caller and sent to its process, where `describe` opens the device."""

    def __init__(self, device_name: str, settings: Settings, records_reads: bool = False) -> None:
        self._device_name, self._settings, self._records_reads = device_name, settings, records_reads
        self._cases: dict[int, Context] = {}
        self._variants: dict[int, Context] = {}
        self._loaded: dict[int, LoadedCase] = {}
        self._functions: dict[JobId, Callable[..., Any]] = {}
        self._capture = ExitStack()

    @cached_property
    def device(self) -> Device:
        return find_device(self._device_name)

    @cached_property
    def _reads(self) -> dependencies.Reads:
        return dependencies.Reads()

    def describe(self, threads: tuple[int, int] | None) -> Description:
        """Open the device. `threads` has torch's thread counts within an operator and between operators."""
        forget_changes()
        device, groups = self.device, self._settings.counter_groups
        timer = device.timers[0] if self._settings.timer is None else self._settings.timer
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
                max_error = loaded.check(partial(context.call, launch.function))
                if not warm:
                    return Outcome(tiling=tiling, max_error=max_error)
                budget_s = self._settings.effort.budget_s
                call_us = context.run(
                    warm_up, self.device, self._call_of(job), budget_s, loaded.reset_updated
                )
                self._require_intact_inputs(loaded)
                if reason := why_too_slow(call_us, budget_s):
                    return Outcome(ReasonCode.TOO_SLOW, reason, tiling)
                # Again, because a compiler or an autotuner may have switched to other code by now.
                max_error = loaded.check(partial(context.call, launch.function))
                return Outcome(tiling=tiling, max_error=max_error, call_us=call_us)
        except (Exception, SystemExit) as error:
            loaded.repair_inputs()
            return outcome_of(error, tiling)
        finally:
            context.settle()

    def time(self, job: JobId) -> Sample:
        context, loaded = self._variants[job.variant], self._loaded[job.case]

        def check_result(result: Any) -> None:
            with context.paused():
                loaded.check_timed(result)

        with self._timing(job):
            call, cache = self._call_of(job), self._settings.cache
            return take_sample(
                self.device, call, cache, loaded.overwrite_outputs, check_result, loaded.reset_updated
            )

    def start_capture(self, group: str | None) -> None:
        # The markers are made first: filling one is itself a kernel on it, and would read as a mark.
        self._markers = Markers(self.device)
        with ExitStack() as opening:
            self._folder = opening.enter_context(capture_folder())
            self._recording = opening.enter_context(ExitStack())
            self._recording.enter_context(self.device.profiling(self._folder, group))
            self._markers.lead_in()
            self._capture = opening.pop_all()

    def mark(self, job: JobId) -> Sample:
        """Call a job between markers. Its time comes with the capture's end."""
        call, loaded = self._call_of(job), self._loaded[job.case]
        start_s = time.perf_counter()

        def prepare() -> None:
            loaded.overwrite_outputs()
            prepare_cache(self.device, call, self._settings.cache, loaded.reset_updated)

        with self._timing(job):
            result = self._markers.around(call, before=prepare)
            spent_s = time.perf_counter() - start_s
            with self._variants[job.variant].paused():
                loaded.check_timed(result)
        return Sample(math.nan, spent_s)

    def finish_capture(self, calls: int) -> list[pd.DataFrame]:
        with self._capture:
            self._recording.close()
            return split_by_call(self.device.read_recording(self._folder), calls)

    def files_read(self) -> dict[str, str]:
        """Return a digest of each file that the variants and cases here have read."""
        return self._reads.digests()

    def file_digests(self, paths: Collection[str]) -> dict[str, str]:
        return {path: dependencies.path_digest(path) for path in paths}

    def probe(self) -> None:
        """Raises if the device has faulted, after which every call in this process would fail."""
        torch.ones(1, device=self.device.name).add(1).item()
        self.device.synchronise()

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
