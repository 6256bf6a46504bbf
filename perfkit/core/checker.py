"""Judging a variant's result: its outputs, then their values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from perfkit.core.rules import Arguments
from perfkit.core.tensors import Path, moved_bytes, tensors_in
from perfkit.errors import ContractError, is_real

Limit = float | Tensor


class Mismatch(AssertionError):
    """A result is wrong. The message says where."""


class Output(NamedTuple):
    """One tensor that a kernel must return.

    Args:
        name: Its name in messages. If an input has this name, the kernel must write the result there too.
        shape, dtype: What the tensor must have.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Checker(ABC):
    """Judges results for one set of inputs, and keeps the reference values between variants.

    A subclass sets `outputs` and defines `compare`.
    """

    outputs: Sequence[Output]
    updated: Sequence[Path] = ()
    """The inputs that a call must update in place, such as `("cache",)`. `compare` gets them last."""
    scratch: Sequence[Path] = ()
    """The inputs that a call may use as working memory. Their values are not checked."""
    seed = 0
    tolerance: float | None = None
    revision = 0
    """Rises when the checker has become stricter, so that a result that passed before may now fail."""

    def moved_bytes(self, inputs: Arguments) -> int:
        """Return the bytes of the inputs and the outputs."""
        return moved_bytes(inputs) + sum(
            math.prod(shape) * dtype.itemsize for _, shape, dtype in self.outputs
        )

    def require_new_memory(self, tensors: Sequence[Tensor], inputs: Arguments) -> None:
        """Raise `Mismatch` if an output is only a view, where the operator has to write it."""
        return

    def using(self, seed: int, tolerance: float | None) -> Self:
        """Set the seed of any sampling, and a limit that replaces the default ones. Call it first."""
        self.seed, self.tolerance = seed, tolerance
        return self

    def __call__(self, result: Any, inputs: Arguments | None = None) -> float:
        """Return the largest scaled error in `result`, and in `inputs` as the call left them.

        Raises `Mismatch` if the result is wrong.
        """
        tensors = self.tensors_of(result)
        self.require_new_memory(tensors, inputs or {})
        return self.compare([*tensors, *self.updated_in(inputs)])

    def updated_in(self, inputs: Arguments | None) -> list[Tensor]:
        tensors = tensors_in(inputs) if self.updated else {}
        return [tensors[path].detach() for path in self.updated]

    def tensors_of(self, result: Any) -> list[Tensor]:
        """Return the outputs in `result`. Raises `Mismatch` for a wrong count, shape or dtype."""
        tensors = result if isinstance(result, tuple | list) else (result,)
        if len(tensors) != len(self.outputs):
            names = ", ".join(output.name for output in self.outputs)
            raise Mismatch(f"expected {len(self.outputs)} output(s) ({names}), got {len(tensors)}")
        for (name, shape, dtype), tensor in zip(self.outputs, tensors, strict=True):
            if not isinstance(tensor, Tensor):
                raise Mismatch(f"{name}: expected a tensor, got {type(tensor).__name__}")
            if tensor.shape != shape:
                raise Mismatch(f"{name}: expected shape {shape}, got {tuple(tensor.shape)}")
            if tensor.dtype != dtype:
                raise Mismatch(f"{name}: expected dtype {dtype}, got {tensor.dtype}")
        return [tensor.detach() for tensor in tensors]

    @abstractmethod
    def compare(self, tensors: Sequence[Tensor]) -> float:
        """Return the largest error in the outputs, whose shapes and dtypes are right.

        Raises `Mismatch` if the values are wrong.

        Args:
            tensors: The outputs and then the updated inputs, on the device that was measured.
        """

    def judge(
        self,
        name: str,
        actual: Tensor,
        expected: Tensor,
        scale: Tensor,
        limit: float,
        wider_limit: Callable[[], Limit] | None = None,
    ) -> float:
        """Return the largest scaled error. Raises `Mismatch` if it is over both limits.

        `wider_limit` is called only if `limit` is exceeded, because it runs a plain implementation.
        """
        if self.tolerance is not None:
            return scaled_error(name, actual, expected, scale, self.tolerance)
        try:
            return scaled_error(name, actual, expected, scale, limit)
        except Mismatch:
            if wider_limit is None:
                raise
        return scaled_error(name, actual, expected, scale, torch.as_tensor(wider_limit()).clamp(min=limit))


def checked_tolerance(op: str, tolerance: Any) -> float | None:
    """Return a user's `tolerance` argument as a float, or None."""
    if tolerance is None:
        return None
    if not (is_real(tolerance) and 0 <= tolerance < math.inf):
        reason = f"expected None or a finite number of at least 0, got {tolerance!r}"
        raise ContractError(op, "tolerance", tolerance, reason)
    return float(tolerance)


def scaled_error(name: str, actual: Tensor, expected: Tensor, scale: Tensor, tolerance: Limit) -> float:
    """Return the largest `|actual - expected| / scale`. Raises `Mismatch` if any is over `tolerance`.

    NaN and infinity must be exactly where they are expected.
    """
    if actual.numel() == 0:
        return 0.0
    actual = actual.cpu().to(torch.promote_types(expected.dtype, torch.float32))
    error = (actual - expected).abs_().div_(scale)
    # Most results pass here. A NaN does not, and takes the slower path below.
    largest = float(error.max())
    if largest <= float(torch.as_tensor(tolerance, dtype=torch.float64).min()):
        return largest

    identical = (actual == expected) | (actual.isnan() & expected.isnan())
    error = error.double().nan_to_num(nan=torch.inf, posinf=torch.inf).masked_fill(identical, 0).flatten()
    limits = torch.as_tensor(tolerance, dtype=torch.float64).expand(actual.shape).flatten()
    is_off = error > limits
    if is_off.any():
        worst = int(error.masked_fill(~is_off, 0).argmax())
        raise Mismatch(
            f"{name}: expected {expected.flatten()[worst]:.8g}, got {actual.flatten()[worst]:.8g}; "
            f"scaled error {error[worst]:.2g} is over {limits[worst]:.2g} "
            f"({int(is_off.sum())} of {len(error)} values compared are off)"
        )
    return float(error.max())
