"""Judging a variant's result: its outputs, then their values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Mismatch(AssertionError):
    """A result is wrong. The message says where."""


class Output(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Checker(ABC):
    """Judges results for one set of inputs, and keeps the reference values between variants."""

    outputs: Sequence[Output]

    def __call__(self, result: Any) -> float:
        """The largest scaled error in `result`. Raises `Mismatch` if the result is wrong."""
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
        return self.compare([tensor.detach() for tensor in tensors])

    @abstractmethod
    def compare(self, tensors: Sequence[Tensor]) -> float:
        """Judge the values of outputs whose shapes and dtypes are right."""


def sample(count: int, most: int) -> Tensor:
    """All of `range(count)` if that is at most `most`; otherwise both ends and a fixed random draw."""
    if count <= most:
        return torch.arange(count)
    end = torch.arange(max(1, most // 8))
    drawn = torch.from_numpy(np.random.default_rng(0).integers(count, size=most - 2 * len(end)))
    return torch.cat([end, drawn, count - 1 - end])


def scaled_error(name: str, actual: Tensor, expected: Tensor, scale: Tensor, tolerance: float) -> float:
    """The largest `|actual - expected| / scale`. NaN and infinity must be exactly where they are expected."""
    actual, expected = actual.cpu().double(), expected.double()
    identical = (actual == expected) | (actual.isnan() & expected.isnan())
    error = ((actual - expected).abs() / scale).nan_to_num(nan=torch.inf, posinf=torch.inf)
    error = error.masked_fill(identical, 0).flatten()
    if len(error) == 0:
        return 0.0
    worst = int(error.argmax())
    if error[worst] > tolerance:
        raise Mismatch(
            f"{name}: expected {expected.flatten()[worst]:.8g}, got {actual.flatten()[worst]:.8g}; "
            f"scaled error {error[worst]:.2g} is over {tolerance:.2g} "
            f"({int((error > tolerance).sum())} of {len(error)} values checked are off)"
        )
    return float(error[worst])
