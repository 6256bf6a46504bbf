"""A case's inputs on a device, and the result check of each variant."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit.core.case import Case
from perfkit.core.checker import Mismatch
from perfkit.core.tensors import Path, copied, map_tensors, same_view
from perfkit.devices import Device
from perfkit.devices.accelerator import Accelerator
from perfkit.devices.sampling import let_threads_rest
from perfkit.errors import ContractError, Unavailable
from perfkit.workers.inputs import InputMemory, fill_with_garbage
from perfkit.workers.limits import refusing_large_inputs
from perfkit.workers.passed import PassedResults
from perfkit.workers.settings import Settings

# Inputs up to this size are compared after every timed call. Larger ones only when there is a reason.
ALWAYS_COMPARED_BYTES = 2**22


class InputSet(NamedTuple):
    """One set of input values on the host, and the checker of results for it."""

    name: str
    values: dict[Path, Tensor]
    results: PassedResults


class LoadedCase:
    """`inputs` are the timed inputs on the device. They stay the same tensor objects."""

    def __init__(self, case: Case, device: Device, settings: Settings) -> None:
        self._device = device
        with refusing_large_inputs(case):
            timed = case.check_inputs(case.inputs("cpu", settings.seed), settings.soc or device.soc)
        self.inputs = copied(timed, device.name)
        hard_sets = case.hard_sets(timed, settings.seed)
        checker = case.checker(timed).using(settings.seed, settings.tolerance)
        # Another seed, so that the two sets are checked on different rows.
        hard_checkers = [
            case.checker(hard).using(settings.seed + 1, settings.tolerance) for hard in hard_sets.values()
        ]
        self.moved_bytes = case.bytes_for(timed, checker)
        self._outputs = checker.outputs
        self._passed_in = [output.name for output in self._outputs if output.name in timed]
        writable = {*checker.updated, *hard_checkers[0].updated, *checker.scratch}
        self._memory = InputMemory(self.inputs, self._passed_in, writable)
        self._timed = InputSet("timed inputs", self._memory.values_in(timed), PassedResults(checker))
        self._hard, *self._more_hard = (
            InputSet(name, self._memory.values_in(hard), PassedResults(hard_checker))
            for (name, hard), hard_checker in zip(hard_sets.items(), hard_checkers, strict=True)
        )
        # A copy from the host would make the host wait for the device, just before a timed call.
        self._updated_values = {path: self._timed.values[path].to(device.name) for path in writable}
        self._compares_every_call = self._memory.nbytes <= ALWAYS_COMPARED_BYTES
        self._has_uncompared_calls = False

    def check(
        self, function: Callable[..., Any], launch: Callable[[], Callable[..., Any]] | None = None
    ) -> float:
        """Call `function` on the timed and on the hard inputs, and return its largest scaled error.

        Raises `Mismatch` if a result is wrong or an input was changed. `inputs` are always restored.
        `launch` makes the function again from `inputs`, for the sets that may have other lengths.
        """
        if self._has_uncompared_calls:
            # Any damage is from another variant's timed calls.
            self.repair_inputs()
        errors = [self._check_on(self._timed, function)]
        try:
            for input_set in (self._hard, *self._more_hard):
                self._memory.write(input_set.values)
                if launch and input_set is not self._hard:
                    function = launch()
                errors.append(self._check_on(input_set, function))
        except (Mismatch, ContractError):
            raise
        except Exception as error:
            raise RuntimeError(f"on the {input_set.name}, {type(error).__name__}: {error}") from error
        finally:
            # A faulted device fails every copy. The variant's own error is the one to report.
            with suppress(RuntimeError):
                self._memory.write(self._timed.values)
        if launch and self._more_hard:
            # A kernel's `prepare` may write into the same buffer each time, and the timed calls read that.
            launch()
        return max(errors)

    def require_stream_order(self, function: Callable[..., Any], device: Accelerator) -> None:
        """Raise unless all of a call's work is between two events on the current stream.

        The inputs arrive late on that stream, and the result is copied at once. So work on another stream,
        which does not wait or is not waited for, gives a wrong result.
        """
        values = {
            path: value.to(device.name)
            for path, value in self._timed.values.items()
            if path not in self._updated_values
        }

        def call_in_queue(**inputs: Any) -> Any:
            self._memory.write(self._hard.values)
            self._memory.reset_updated(self._hard.values)
            device.keep_busy()
            self._memory.write(values)
            self.reset_updated()
            result = map_tensors(torch.clone, function(**inputs))
            updated = self._memory.updated_values()
            device.synchronise()
            self._memory.reset_updated(updated)
            return result

        try:
            self._check_on(self._timed, call_in_queue)
        except Mismatch:
            reason = (
                "events would miss part of the call, since it works on another stream. Make that stream wait "
                "for the current one, and the current one for it, or pass timer='kernel'"
            )
            raise Unavailable("sweep", "timer", "event", reason) from None

    def overwrite_outputs(self) -> None:
        """Overwrite the outputs that are passed in, so that a call cannot pass on an earlier result."""
        self._has_uncompared_calls = True
        self._memory.overwrite_outputs()
        self.reset_updated()

    def reset_updated(self) -> None:
        """Restore the inputs that the operator updates in place, so that every call does the same work."""
        self._memory.reset_updated(self._updated_values)

    def check_timed(self, result: Any) -> None:
        """Raise `Mismatch` if a timed call's `result` is wrong, or if the call changed its inputs."""
        self._device.synchronise()
        judged_before = self._timed.results.judged
        try:
            self._judge_timed(result)
        finally:
            if self._timed.results.judged != judged_before:
                let_threads_rest()

    def repair_inputs(self) -> list[str]:
        """Restore the timed inputs that were changed, and return their names."""
        self._has_uncompared_calls = False
        with suppress(RuntimeError):
            return self._memory.repair(self._timed.values)
        return []

    def _check_on(self, input_set: InputSet, function: Callable[..., Any]) -> float:
        self._memory.overwrite_outputs(use_threads=True)
        self._memory.reset_updated(input_set.values)
        self._overwrite_free_memory()
        try:
            result = function(**self.inputs)
            self._device.synchronise()
        except BaseException:
            with suppress(RuntimeError):
                self._memory.repair(input_set.values)
            raise
        try:
            if changed := self._memory.repair(input_set.values):
                raise Mismatch(f"it changed its input {', '.join(changed)}")
            return self._error_of(result, input_set)
        except Mismatch as error:
            raise Mismatch(f"on the {input_set.name}, {error}") from None

    def _judge_timed(self, result: Any) -> None:
        if not (self._compares_every_call or self._memory.were_touched()):
            self._has_uncompared_calls = True
        elif changed := self.repair_inputs():
            raise Mismatch(f"in a timed call, it changed its input {', '.join(changed)}")
        try:
            self._error_of(result, self._timed, keep_copy=self._device.kind != "cpu")
        except Mismatch as error:
            if self._has_uncompared_calls and self.repair_inputs():
                # Any variant may have changed them, so none fails yet. The next change will show which.
                self._compares_every_call = True
                return
            raise Mismatch(f"a timed call's output was wrong: {error}") from None

    def _error_of(self, result: Any, input_set: InputSet, keep_copy: bool = False) -> float:
        checker = input_set.results.checker
        returned, updated = checker.tensors_of(result), checker.updated_in(self.inputs)
        checker.require_new_memory(returned, self.inputs)
        error = input_set.results.error_of([*returned, *updated], keep_copy)
        # An output that is passed in must hold the result too, whatever the variant returned.
        passed_in = [
            self.inputs[output.name].detach() if output.name in self._passed_in else tensor
            for output, tensor in zip(checker.outputs, returned, strict=False)
        ]
        if not all(map(same_view, passed_in, returned)):
            error = max(error, input_set.results.error_of([*passed_in, *updated], keep_copy))
        return error

    def _overwrite_free_memory(self) -> None:
        """Overwrite the memory that new outputs will probably get, since it may hold an earlier result."""
        blocks = [
            torch.empty(shape, dtype=dtype, device=self._device.name)
            for name, shape, dtype in self._outputs
            if name not in self._passed_in
        ]
        for block in blocks:
            fill_with_garbage(block, use_threads=True)
