"""A worker holds cases' inputs on a device, checks variants, and calls them.

Each request runs at most one variant, so a crash or a hang names its own culprit.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from numba.core.dispatcher import Dispatcher

from perfkit.devices import find_device
from perfkit.devices.folders import capture_folder
from perfkit.devices.markers import Markers, split_by_call
from perfkit.devices.sampling import Sample, let_threads_rest, prepare_cache, take_sample, warm_up
from perfkit.errors import ContractError, Unavailable, require_among
from perfkit.kernels import Kernel, Variant, find_kernel
from perfkit.kernels.registry import Launch
from perfkit.kernels.variant import build_tiling
from perfkit.plain import plain
from perfkit.privacy import anonymous, anonymous_if_path
from perfkit.results import Status
from perfkit.specs import Case
from perfkit.specs.accuracy import Mismatch
from perfkit.workers.checking import LoadedCase
from perfkit.workers.identity import code_digest, installed_digest
from perfkit.workers.limits import why_too_large, why_too_slow
from perfkit.workers.operator_packages import require_exported_packages
from perfkit.workers.settings import Settings

_STATUS_OF = {Mismatch: Status.WRONG, Unavailable: Status.SKIPPED, ContractError: Status.REJECTED}
_TORCH_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
)


@dataclass(frozen=True)
class Outcome:
    """Whether a variant may be timed, and if not, why."""

    status: Status
    reason: str = ""
    tiling: dict[str, Any] = field(default_factory=dict)
    max_error: float = math.nan
    call_us: float = math.nan


class Description(NamedTuple):
    """What a worker adds to each of its rows, and a digest of the installed code that it would run."""

    columns: dict[str, Any]
    installed: str


class Worker:
    """The caller numbers cases and jobs. A job is one variant on one case."""

    def __init__(self, device: str, settings: Settings, threads: int | None) -> None:
        self._device, self._settings = find_device(device), settings
        self._timer = self._device.timers[0] if settings.timer is None else settings.timer
        require_among("sweep", "timer", self._timer, self._device.timers)
        if self._device.kind == "npu":
            require_exported_packages()
        if threads not in (None, torch.get_num_threads()):
            torch.set_num_threads(threads)
        # Numba would answer a function that it has been sent before with the code compiled then.
        Dispatcher._memo.clear()  # type: ignore[attr-defined]
        self._capture = ExitStack()
        self.release()

    def serve(self, method: str, *arguments: Any) -> Any:
        with self._device.current(), _torch_settings_kept():
            return getattr(self, method)(*arguments)

    def describe(self) -> Description:
        device = self._device
        columns = {"device": device.name, "chip": device.chip, "timer": self._timer}
        software = plain(device.software(), anonymous_if_path)
        return Description(
            columns | software | {"torch_threads": torch.get_num_threads()}, installed_digest()
        )

    def identify(self, kernel: Kernel) -> str:
        return code_digest(kernel.function, kernel.tiling)

    def add_case(self, number: int, case: Case) -> None:
        self._cases[number] = case

    def admit(self, job: int, number: int, variant: Variant, kernel: Kernel | None) -> Outcome | None:
        """What can be said against a job without making its inputs. A built-in kernel is not sent."""
        case, budget_s = self._cases[number], self._settings.effort.budget_s
        kernel = kernel or find_kernel(type(case), variant.name, self._device.kind, case.op)
        tiling = build_tiling(kernel.tiling, variant, case.op)
        self._jobs[job] = number, variant, kernel
        reason = why_too_large(case, kernel, tiling, self._device, budget_s, number in self._loaded)
        return Outcome(Status.SKIPPED, reason, plain(variant.tiling)) if reason else None

    def load(self, number: int) -> None:
        """Make the inputs and check the contract, once for a case."""
        if number not in self._loaded:
            self._loaded[number] = LoadedCase(self._cases[number], self._device, self._settings)

    def check(self, job: int, warm: bool) -> Outcome:
        """Check a job's result. With `warm`, warm it up and check it again."""
        number = self._jobs[job][0]
        outcome = self._try_out(job, warm)
        if changed := self._loaded[number].changed_inputs():
            # The other variants must not inherit the damage.
            del self._loaded[number]
            self.load(number)
            return Outcome(Status.WRONG, f"it changed its input {', '.join(changed)}", outcome.tiling)
        return outcome

    def time(self, job: int) -> Sample:
        return take_sample(self._device, self._call(job), self._settings.cache)

    def passes(self) -> list[str | None]:
        groups = self._settings.counter_groups
        return list(self._device.passes(groups)) if groups else []

    def start_capture(self, group: str | None) -> None:
        # The markers are made first: filling one is itself a kernel on it, and would read as a mark.
        self._markers = Markers(self._device)
        with ExitStack() as opening:
            self._folder = opening.enter_context(capture_folder())
            self._recording = opening.enter_context(ExitStack())
            self._recording.enter_context(self._device.profiling(self._folder, group))
            self._capture = opening.pop_all()

    def mark(self, job: int) -> Sample:
        """Call a job between markers. Its time comes with the capture's end."""
        call, start_s = self._call(job), time.perf_counter()
        self._markers.around(call, before=partial(prepare_cache, self._device, call, self._settings.cache))
        return Sample(math.nan, time.perf_counter() - start_s)

    def finish_capture(self, calls: int) -> list[pd.DataFrame]:
        with self._capture:
            self._recording.close()
            return split_by_call(self._device.read_recording(self._folder), calls)

    def probe(self) -> None:
        """Raises if the device has faulted, after which every call in this process would fail."""
        torch.ones(1, device=self._device.name).add(1).item()
        self._device.synchronise()

    def rest(self) -> None:
        let_threads_rest()

    def release(self) -> None:
        self._capture.close()
        self._cases: dict[int, Case] = {}
        self._loaded: dict[int, LoadedCase] = {}
        self._jobs: dict[int, tuple[int, Variant, Kernel]] = {}
        self._launches: dict[int, Launch] = {}
        # Asking also hands an accelerator's cached blocks back, for the other processes on it.
        self._device.free_bytes()

    def _try_out(self, job: int, warm: bool) -> Outcome:
        number, variant, kernel = self._jobs[job]
        loaded, budget_s, tiling = self._loaded[number], self._settings.effort.budget_s, plain(variant.tiling)
        try:
            launch = self._launches[job] = kernel.launch(variant, loaded.case.op, loaded.inputs)
            tiling = plain(launch.tiling)
            max_error = loaded.check(launch.function)
            if not warm:
                return Outcome(Status.OK, "", tiling, max_error)
            call_us = warm_up(self._device, self._call(job), budget_s)
            if reason := why_too_slow(call_us, budget_s):
                return Outcome(Status.SKIPPED, reason, tiling)
            # Again, because a compiler or an autotuner may have switched to other code by now.
            return Outcome(Status.OK, "", tiling, loaded.check(launch.function), call_us)
        except (Exception, SystemExit) as error:
            return outcome_of(error, tiling)

    def _call(self, job: int) -> Callable[[], Any]:
        return partial(self._launches[job].function, **self._loaded[self._jobs[job][0]].inputs)


@contextmanager
def _torch_settings_kept() -> Iterator[None]:
    """A variant that changes one of these must not change it for the others."""
    before = [(get, put, get()) for get, put in _TORCH_SETTINGS]
    try:
        yield
    finally:
        for get, put, value in before:
            if get() != value:
                put(value)


def outcome_of(error: BaseException, tiling: dict[str, Any] | None = None) -> Outcome:
    for kind, status in _STATUS_OF.items():
        if isinstance(error, kind):
            return Outcome(status, anonymous(str(error)), tiling or {})
    return Outcome(Status.FAILED, anonymous(f"{type(error).__name__}: {error}"), tiling or {})
