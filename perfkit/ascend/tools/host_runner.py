"""Where a variant's host code runs while its launches are recorded.

A user's code runs in a worker, on a new copy of its globals each time. What it keeps, such as a workspace
without values or one chip's core count, then reaches neither the caller nor the next check.
"""

from functools import cache

from perfkit.ascend.tools.recording import NeedsValues, Recording, record
from perfkit.ascend.tools.triton_source import OP
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.rules import Arguments
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, Refused
from perfkit.plain import plain
from perfkit.snapshot.caller import Caller
from perfkit.snapshot.contents import Snapshot
from perfkit.snapshot.placeholders import ModuleNeeded, WorkerNeeded
from perfkit.snapshot.restore import Context
from perfkit.workers.handle import Env, InProcess, RequestFailed, WorkerHandle
from perfkit.workers.process import LocalLauncher
from perfkit.workers.settings import Effort, Settings
from perfkit.workers.snapshots import Snapshots, env_of
from perfkit.workers.worker import Worker

# Starting a worker and making inputs count, so a short limit for the compiler must not apply.
MIN_TIMEOUT_S = 60
_SETTINGS = Settings("warm", None, (), Effort(), 0, None)


class HostRunner:
    """Records the launches of many jobs. Call `close` at the end."""

    def __init__(self, isolate: bool, timeout_s: float) -> None:
        self._launcher = LocalLauncher("cpu") if isolate else InProcess("cpu")
        self._timeout_s = max(timeout_s, MIN_TIMEOUT_S)
        self._snapshots = cache(lambda: Snapshots(self._launcher, _SETTINGS, Caller()))
        self._case_numbers: dict[Case, int] = {}
        self._handles: dict[tuple[Env, str], WorkerHandle] = {}
        """Each chip has its own worker, since an installed module may also keep a core count."""

    def record(self, case: Case, variant: Variant, kernel: Kernel, chip: Chip) -> Recording:
        if kernel.built_in:
            # perfkit's own host code reads only shapes, and keeps nothing.
            return record(case, case.outline(), "meta", kernel, variant, chip)
        key = env_of(variant), chip.name
        while True:
            is_new = key not in self._handles
            try:
                answer = self._ask(key, case, variant, kernel, chip)
            except RequestFailed as failure:
                if key in self._handles:
                    self._handles.pop(key).stop()
                cause = failure.cause
                if isinstance(cause, ModuleNeeded) and self._snapshots().include(cause.args[0], variant):
                    continue
                if isinstance(cause, WorkerNeeded) and not is_new:
                    continue
                raise Refused(OP, f"{variant.label} was not checked: {failure.outcome.reason}") from None
            if isinstance(answer, ContractError):
                raise answer
            return answer

    def close(self) -> None:
        for handle in self._handles.values():
            handle.stop()

    def _ask(
        self, key: tuple[Env, str], case: Case, variant: Variant, kernel: Kernel, chip: Chip
    ) -> Recording | ContractError:
        if key not in self._handles:
            self._handles[key] = WorkerHandle(_HostWorker("cpu", _SETTINGS), self._launcher.launch(key[0]))
        sources = self._snapshots().case_to_send(case), self._snapshots().variant_to_send(variant, kernel)
        number = self._case_numbers.setdefault(case, len(self._case_numbers))
        request = number, *sources, chip
        return self._handles[key].call(self._timeout_s, _HostWorker.record, *request)  # type: ignore[arg-type]


class _HostWorker(Worker):
    _outline: tuple[int, Arguments] | None = None
    """The last case's. A user's case makes its inputs to learn their shapes, so it does that once."""

    def record(
        self,
        number: int,
        case_source: Snapshot | Context,
        variant_source: Snapshot | Context,
        chip: Chip,
    ) -> Recording | ContractError:
        def attempt(inputs: Arguments, device: str) -> Recording:
            copy = self._restored(variant_source)
            variant, kernel = copy.value
            return copy.run(record, case.value, inputs, device, kernel, variant, chip)

        try:
            case = self._restored(case_source)
            if not self._outline or self._outline[0] != number:
                self._outline = number, case.run(case.value.outline)
            try:
                return attempt(self._outline[1], "meta")
            except NeedsValues:
                return attempt(case.run(case.value.inputs), "cpu")
        except Refused as error:
            return error
        except ContractError as error:
            # The value may be of a class that only this copy has.
            return type(error)(error.op, error.argument, plain(error.value), error.reason)
