"""A case's inputs on a device, and the result check of each variant."""

import math
from collections.abc import Callable
from typing import Any

import torch

from perfkit.devices import Device
from perfkit.specs import Case
from perfkit.specs.tensors import checksum, copied
from perfkit.workers.settings import Settings

# A larger output is judged by a sample, which is quicker than copying all of it to the host.
_REMEMBERED_BYTES = 2**25


class LoadedCase:
    def __init__(self, case: Case, device: Device, settings: Settings) -> None:
        on_host = case.operator.check(case.inputs("cpu", settings.seed), settings.soc or device.soc)
        self.case, self._device, self._checker = case, device, case.checker(on_host)
        self.inputs = on_host if device.kind == "cpu" else copied(on_host, device.name)
        self._written = [output.name for output in self._checker.outputs if output.name in on_host]
        self._errors: dict[tuple[int, ...], float] = {}
        self._checksums = {
            name: checksum(value) for name, value in on_host.items() if name not in self._written
        }

    def check(self, function: Callable[..., Any]) -> float:
        self._spoil_outputs()
        result = function(**self.inputs)
        self._device.synchronise()
        error = self._error_of(result)
        # An output that is passed in must hold the result too, whatever the variant returned.
        passed_in = [self.inputs[name] for name in self._written]
        return self._error_of(passed_in) if any(tensor is not result for tensor in passed_in) else error

    def _error_of(self, result: Any) -> float:
        """Most tilings give the same bits, and a checksum costs far less than judging them again."""
        tensors = result if isinstance(result, tuple | list) else [result]
        if not all(isinstance(one, torch.Tensor) and one.nbytes <= _REMEMBERED_BYTES for one in tensors):
            return self._checker(result)
        if (sums := tuple(map(checksum, tensors))) not in self._errors:
            self._errors[sums] = self._checker(result)
        return self._errors[sums]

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
