"""How close one output must be to the reference's. docs/your-operator.md explains the limits."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from perfkit.core.checker import Mismatch, scaled_error

Tolerance = float | Sequence[float | None] | None
"""One value for all outputs, or one for each."""


class Limits(NamedTuple):
    """On the scaled error. A fault in a few values exceeds `largest`, and a bias in all exceeds `mean`."""

    largest: float
    mean: float


_LIMITS = {
    torch.float64: Limits(1e-10, 1e-11),
    torch.float32: Limits(1e-4, 1e-5),
    torch.float16: Limits(2**-5, 2**-10),
    torch.bfloat16: Limits(2**-3, 2**-7),
}
_FLOAT8_LIMITS = Limits(2**-2, 2**-4)
# torch.testing.assert_close's defaults, for a user who gives only one of rtol and atol.
_RTOL = {torch.float64: 1e-7, torch.float32: 1.3e-6, torch.float16: 1e-3, torch.bfloat16: 1.6e-2}
_ATOL = 1e-5
# A kernel may round as badly as the reference does, and in the other direction.
_ROUNDING_FACTOR = 3
# A reference that is further than this from its float64 run computes something else in float64.
_WIDEST = Limits(0.5, 0.06)
_SHORTEST_ROW = 16
_INTEGER_ADVICE = (
    "To allow other rounding, give the operator atol=1. If ties allow several results, write a pk.Checker"
)
_ADVICE = "If this is only rounding, give the operator rtol and atol"


class Expected(NamedTuple):
    """One output of the reference, and the user's limits for it."""

    name: str
    values: Tensor
    rtol: float | None
    atol: float | None


def compare_output(
    actual: Tensor, expected: Expected, tolerance: float | None, in_float64: Callable[[], Tensor | None]
) -> float:
    """Return the largest scaled error. Raises `Mismatch` if `actual` is wrong.

    `in_float64` runs the reference in float64. It is called only if a limit is exceeded.
    """
    name, values, rtol, atol = expected
    if not (values.is_floating_point() or values.is_complex()):
        _require_equal(name, actual, values, int(atol or 0))
        return 0.0
    dtype = values.dtype.to_real() if values.is_complex() else values.dtype
    actual, values = _as_real(actual), _as_real(values)
    if tolerance is None and (rtol, atol) != (None, None):
        rtol = _RTOL.get(dtype, 2**-3) if rtol is None else rtol
        atol = _ATOL if atol is None else atol
        scale = values.abs() + atol / rtol if rtol else torch.ones_like(values)
        return scaled_error(name, actual, values, scale, rtol or atol)
    scale = _scale_of(values, dtype)
    if tolerance is not None:
        return scaled_error(name, actual, values, scale, tolerance)
    limits = _LIMITS.get(dtype, _FLOAT8_LIMITS)
    try:
        return _require_within(name, actual, values, scale, limits)
    except Mismatch:
        if (exact := in_float64()) is None or exact.shape != expected.values.shape:
            raise
    return _require_within(
        name, actual, values, scale, _widened(limits, _errors(values, _as_real(exact), scale))
    )


def _widened(limits: Limits, reference_errors: Tensor) -> Limits:
    mean = limits.mean + _ROUNDING_FACTOR * _mean_of_nonzero(reference_errors)
    if mean > _WIDEST.mean:
        return limits
    return Limits(
        min(limits.largest + _ROUNDING_FACTOR * float(reference_errors.max()), _WIDEST.largest), mean
    )


def _mean_of_nonzero(errors: Tensor) -> float:
    """Equal values are left out, or the rest of a large cache would hide an error in the rows written."""
    return float(errors.sum() / errors.count_nonzero().clamp(min=1))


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
    if largest > limits.mean:
        errors = _errors(actual, expected, scale)
        # The mean of a few values is uncertain, so it gets more room.
        mean_limit = limits.mean * (1 + 8 / math.sqrt(int(errors.count_nonzero())))
        if (mean := _mean_of_nonzero(errors)) > mean_limit:
            raise Mismatch(f"{name}: the mean scaled error {mean:.3g} is over {mean_limit:.3g}. {_ADVICE}")
    return largest


def _require_equal(name: str, actual: Tensor, expected: Tensor, atol: int) -> None:
    """Integers are often positions or counts, so no relative limit applies to them."""
    actual, expected = actual.long().flatten(), expected.long().flatten()
    is_off = (actual != expected) & ((actual.double() - expected.double()).abs().clamp(min=1) > atol)
    if is_off.any():
        first = int(is_off.nonzero()[0])
        raise Mismatch(
            f"{name}: expected {int(expected[first])}, got {int(actual[first])} at flat index {first} "
            f"({int(is_off.sum())} of {len(actual)} values are off). {_INTEGER_ADVICE}"
        )
