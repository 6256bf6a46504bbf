"""The result check of an operator that has only a reference function. docs/checking.md gives the limits."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit.core.checker import Checker, Mismatch, Output, scaled_error
from perfkit.core.rules import Arguments
from perfkit.core.tensors import checksum, copied, map_tensors, moved_bytes, path_name, tensors_in, walk
from perfkit.errors import Refused

Tolerance = float | Sequence[float | None] | None
"""One value for all outputs, or one for each."""


class Limits(NamedTuple):
    """On the scaled error. A fault in a few values exceeds `largest`, and a bias in all exceeds `mean`."""

    largest: float
    mean: float


_LIMITS = {
    torch.float64: Limits(1e-10, 1e-11),
    torch.float32: Limits(1e-4, 1e-5),
    torch.float16: Limits(2**-6, 2**-10),
    torch.bfloat16: Limits(2**-3, 2**-7),
}
_FLOAT8_LIMITS = Limits(2**-2, 2**-5)
# torch.testing.assert_close's defaults, for a user who gives only one of rtol and atol.
_RTOL = {torch.float64: 1e-7, torch.float32: 1.3e-6, torch.float16: 1e-3, torch.bfloat16: 1.6e-2}
_ATOL = 1e-5
# A kernel may round as badly as the reference does, and in the other direction.
_ROUNDING_FACTOR = 3
# A reference that is further than this from its float64 run computes something else in float64.
_WIDEST = Limits(0.5, 0.06)
_SHORTEST_ROW = 16
_ADVICE = "If this is only rounding, give the operator rtol and atol"


class ReferenceChecker(Checker):
    """Compares every value with what `reference` gives on the CPU, and with the inputs that it updates."""

    def __init__(
        self,
        op: str,
        reference: Callable[..., Any],
        inputs: Arguments,
        rtol: Tolerance = None,
        atol: Tolerance = None,
    ) -> None:
        self._reference, self._inputs = reference, inputs
        arguments = copied(inputs, "cpu")
        tensors = tensors_in(arguments)
        before = {path: _state_of(tensor) for path, tensor in tensors.items()}
        try:
            result = reference(**arguments)
        except Exception as error:
            raise RuntimeError(
                f"the reference of {op} raised {type(error).__name__} on the CPU: {error}"
            ) from error
        self.updated = [path for path, tensor in tensors.items() if before[path] != _state_of(tensor)]
        for _, item in walk(result):
            if not isinstance(item, Tensor | Mapping | list | tuple | None):
                raise Refused(
                    op, f"the reference must return tensors, and it returned a {type(item).__name__}"
                )
        self._returned = tensors_in(result)
        self.outputs = [
            Output(f"output {path_name(path)}" if path else "the output", tuple(tensor.shape), tensor.dtype)
            for path, tensor in self._returned.items()
        ]
        updated = [tensors[path] for path in self.updated]
        if not (self.outputs or updated):
            raise Refused(
                op, "the reference returns no tensor and updates no input, so nothing can be checked"
            )
        self._may_return_none = all(
            any(tensor is other for other in updated) for tensor in self._returned.values()
        )
        self._names = [output.name for output in self.outputs] + [
            f"the updated {path_name(path)}" for path in self.updated
        ]
        # A copy, since the reference may write its next result into the same buffer.
        self._expected = [
            tensor.detach().to("cpu", copy=True) for tensor in (*self._returned.values(), *updated)
        ]
        self._rtols, self._atols = (
            self._for_each_output(op, "rtol", rtol),
            self._for_each_output(op, "atol", atol),
        )
        self._written_bytes = moved_bytes([list(self._returned.values()), updated])

    @property
    def written_bytes(self) -> int:
        return self._written_bytes

    def tensors_of(self, result: Any) -> list[Tensor]:
        if not self.outputs or (result is None and self._may_return_none):
            return []
        if list(self._returned) == [()] and isinstance(result, Tensor):
            return super().tensors_of(result)
        items = dict(walk(result))
        if self._returned.keys() <= items.keys() and len(tensors_in(result)) <= len(self._returned):
            return super().tensors_of([items[path] for path in self._returned])
        if isinstance(result, Mapping):
            names = ", ".join(output.name for output in self.outputs)
            raise Mismatch(f"expected {names}, got a dict with the keys {list(result)}")
        return super().tensors_of(result)

    def compare(self, tensors: Sequence[Tensor]) -> float:
        # A kernel that works in place may have returned nothing.
        numbered = enumerate(tensors, len(self._expected) - len(tensors))
        return max(self._compare_output(number, tensor.cpu()) for number, tensor in numbered)

    def _for_each_output(self, op: str, argument: str, given: Tolerance) -> list[float | None]:
        if not isinstance(given, Sequence):
            return [given] * len(self._names)
        if len(given) != len(self._names):
            raise Refused(
                op, f"{argument} has {len(given)} values, and needs one for each of: {', '.join(self._names)}"
            )
        return list(given)

    def _compare_output(self, number: int, actual: Tensor) -> float:
        name, expected = self._names[number], self._expected[number]
        rtol, atol = self._rtols[number], self._atols[number]
        if not (expected.is_floating_point() or expected.is_complex()):
            _require_equal(name, actual, expected, int(atol or 0))
            return 0.0
        dtype = expected.dtype.to_real() if expected.is_complex() else expected.dtype
        actual, expected = _as_real(actual), _as_real(expected)
        if self.tolerance is None and (rtol, atol) != (None, None):
            rtol, atol = _RTOL.get(dtype, 2**-3) if rtol is None else rtol, _ATOL if atol is None else atol
            scale = expected.abs() + atol / rtol if rtol else torch.ones_like(expected)
            return scaled_error(name, actual, expected, scale, rtol or atol)
        scale = _scale_of(expected, dtype)
        if self.tolerance is not None:
            return scaled_error(name, actual, expected, scale, self.tolerance)
        limits = _LIMITS.get(dtype, _FLOAT8_LIMITS)
        try:
            return _require_within(name, actual, expected, scale, limits)
        except Mismatch:
            return _require_within(name, actual, expected, scale, self._widened(limits, number, scale))

    def _widened(self, limits: Limits, number: int, scale: Tensor) -> Limits:
        """Add the reference's own rounding error, which a run in float64 shows."""
        expected = self._expected[number]
        if len(self._in_float64) != len(self._expected) or self._in_float64[number].shape != expected.shape:
            return limits
        errors = _errors(_as_real(expected), _as_real(self._in_float64[number]), scale)
        mean = limits.mean + _ROUNDING_FACTOR * float(errors.mean())
        if mean > _WIDEST.mean:
            return limits
        return Limits(min(limits.largest + _ROUNDING_FACTOR * float(errors.max()), _WIDEST.largest), mean)

    @cached_property
    def _in_float64(self) -> list[Tensor]:
        """The reference's outputs for float64 inputs, or none if it does not take them."""
        arguments = map_tensors(_widest_dtype, copied(self._inputs, "cpu"))
        try:
            returned = tensors_in(self._reference(**arguments))
        except Exception:
            return []
        outputs = list(returned.values()) if self.outputs else []
        return [tensor.detach().to("cpu", copy=True) for tensor in (*outputs, *self.updated_in(arguments))]


def _state_of(tensor: Tensor) -> tuple[int, int]:
    """Return torch's count of writes, and a checksum, which also shows a write through a raw pointer."""
    return 0 if tensor.is_inference() else tensor._version, checksum(tensor)


def _widest_dtype(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def _as_real(tensor: Tensor) -> Tensor:
    """Return the values in at least float32. A complex value becomes two neighbours in its row."""
    if tensor.is_complex():
        tensor = torch.view_as_real(torch.atleast_1d(tensor.resolve_conj())).flatten(-2)
    return torch.atleast_1d(tensor if tensor.dtype == torch.float64 else tensor.float())


def _scale_of(expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each value's size plus the usual size in its row. A value near 0 has the error of its terms."""
    sizes = expected.abs().nan_to_num_(nan=0, posinf=0)
    if not sizes.numel():
        return sizes
    usual = overall = _usual_size(sizes.flatten())
    if sizes.shape[-1] >= _SHORTEST_ROW:
        usual = torch.maximum(_usual_size(sizes), overall * torch.finfo(dtype).eps)
    return sizes.add_(usual).add_(torch.finfo(dtype).tiny)


def _usual_size(sizes: Tensor) -> Tensor:
    """Return each row's mean without its zeros and its largest value, which may be a mask such as -1e9."""
    is_counted = (sizes > 0) & (sizes < sizes.amax(-1, keepdim=True))
    return (sizes * is_counted / is_counted.sum(-1, keepdim=True).clamp(min=1)).sum(-1, keepdim=True)


def _errors(actual: Tensor, expected: Tensor, scale: Tensor) -> Tensor:
    return (actual - expected).abs_().div_(scale).nan_to_num_(nan=0, posinf=0)


def _require_within(name: str, actual: Tensor, expected: Tensor, scale: Tensor, limits: Limits) -> float:
    try:
        largest = scaled_error(name, actual, expected, scale, limits.largest)
    except Mismatch as error:
        is_close = actual.isfinite().all() and float(_errors(actual, expected, scale).max()) < _WIDEST.largest
        raise Mismatch(f"{error}. {_ADVICE}" if is_close else str(error)) from None
    # The mean of a few values is uncertain, so it gets more room.
    mean_limit = limits.mean * (1 + 8 / math.sqrt(max(1, actual.numel())))
    if largest > mean_limit and (mean := float(_errors(actual, expected, scale).mean())) > mean_limit:
        raise Mismatch(f"{name}: the mean scaled error {mean:.2g} is over {mean_limit:.2g}. {_ADVICE}")
    return largest


def _require_equal(name: str, actual: Tensor, expected: Tensor, atol: int) -> None:
    """Integers are often positions or counts, so no relative limit applies to them."""
    actual, expected = actual.long().flatten(), expected.long().flatten()
    is_off = (actual != expected) & ((actual.double() - expected.double()).abs().clamp(min=1) > atol)
    if is_off.any():
        first = int(is_off.nonzero()[0])
        raise Mismatch(
            f"{name}: expected {int(expected[first])}, got {int(actual[first])} at flat index {first} "
            f"({int(is_off.sum())} of {len(actual)} values are off)"
        )
