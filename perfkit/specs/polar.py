"""Polar: `abs * exp(i * angle)`, with broadcasting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any, Self

import torch
from torch import Tensor

from perfkit.errors import ContractError
from perfkit.specs.accuracy import Checker, Output, sample, scaled_error
from perfkit.specs.case import Case
from perfkit.specs.rules import Arguments, Operator, Rules

Shape = tuple[int, ...]

MAX_RANK = 8
TOLERANCE = 4e-7
# The vendor's own criterion. Its sine and cosine promise no more.
NPU_TOLERANCE = 1e-4
CHECKED_ELEMENTS = 2**21


def reference(abs: Tensor, angle: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.complex(abs * angle.cos(), abs * angle.sin(), out=out)


@lru_cache(maxsize=256)
def broadcast_shape(abs: Shape, angle: Shape) -> Shape:
    pairs = list(zip_longest(reversed(abs), reversed(angle), fillvalue=1))
    for axis, (left, right) in enumerate(pairs, 1):
        if left != right and 1 not in (left, right):
            reason = (
                f"expected size 1 or {left} on axis -{axis} to broadcast with abs {tuple(abs)}, got {right}"
            )
            raise ContractError("polar", "angle", tuple(angle), reason)
    return tuple(right if left == 1 else left for left, right in reversed(pairs))


def _contract(rules: Rules) -> None:
    has_out = rules.arguments["out"] is not None
    rules.dtype("abs", (torch.float32,))
    rules.dtype("angle", (torch.float32,))
    if has_out:
        rules.dtype("out", (torch.complex64,))
    rules.rank("abs", range(MAX_RANK + 1))
    rules.rank("angle", range(MAX_RANK + 1))
    shape = broadcast_shape(rules.shape_of("abs"), rules.shape_of("angle"))
    if has_out:
        rules.shape("out", shape)
        strides = rules.tensor("out").stride()
        if 0 not in shape and any(size > 1 and not step for size, step in zip(shape, strides, strict=True)):
            rules.fail("out", strides, f"expected each element to have its own memory, got strides {strides}")


POLAR = Operator("polar", ("abs", "angle"), {"out": None}, _contract)


@dataclass(frozen=True, repr=False)
class Polar(Case):
    """Polar on inputs of two shapes. With `preallocate`, inputs include `out`, so no call allocates."""

    operators = (POLAR,)
    derived = ("elements", "rank")

    abs: Shape
    angle: Shape
    preallocate: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("abs", "angle"):
            self._integers(name, 0)
            if isinstance(getattr(self, name), int):
                self._set(name, (getattr(self, name),))
        self._among("preallocate", (True, False))
        broadcast_shape(self.abs, self.angle)

    @classmethod
    def describing(cls, arguments: Arguments) -> Self:
        return cls(arguments["abs"].shape, arguments["angle"].shape, preallocate="out" in arguments)

    @property
    def shape(self) -> Shape:
        return broadcast_shape(self.abs, self.angle)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def flops(self) -> int:
        """A sine, a cosine and two products for each element."""
        return 4 * self.elements

    @property
    def bytes(self) -> int:
        return 4 * (math.prod(self.abs) + math.prod(self.angle)) + 8 * self.elements

    @property
    def memory_bytes(self) -> int:
        return self.bytes + 160 * min(self.elements, CHECKED_ELEMENTS)

    def _outline(self) -> dict[str, Any]:
        arguments = {name: self._blank(torch.float32, *getattr(self, name)) for name in ("abs", "angle")}
        return arguments | ({"out": self._blank(torch.complex64, *self.shape)} if self.preallocate else {})

    def _generate(self, generator: torch.Generator) -> dict[str, Any]:
        arguments = {
            "abs": torch.empty(self.abs, dtype=torch.float32).uniform_(0.25, 4, generator=generator),
            "angle": torch.empty(self.angle, dtype=torch.float32).uniform_(
                -math.pi, math.pi, generator=generator
            ),
        }
        if self.preallocate:
            arguments["out"] = torch.zeros(self.shape, dtype=torch.complex64)
        return arguments

    def checker(self, inputs: Arguments) -> Checker:
        return _PolarChecker(inputs["abs"], inputs["angle"])


class _PolarChecker(Checker):
    """Compares with float64. The error is a fraction of `|abs|`."""

    def __init__(self, abs: Tensor, angle: Tensor) -> None:
        abs, angle = torch.broadcast_tensors(abs, angle)
        self.outputs = [Output("out", tuple(abs.shape), torch.complex64)]
        self._places = sample(abs.numel(), CHECKED_ELEMENTS)
        abs, angle = abs.take(self._places).double(), angle.take(self._places).double()
        self._expected = torch.view_as_real(reference(abs, angle))
        # Below the smallest normal float32, rounding error stops shrinking with the value.
        self._scale = abs.abs().clamp(min=torch.finfo(torch.float32).tiny)[:, None]

    def compare(self, tensors: Sequence[Tensor]) -> float:
        (out,) = tensors
        actual = torch.view_as_real(out.cpu().resolve_conj().take(self._places))
        tolerance = NPU_TOLERANCE if out.device.type == "npu" else TOLERANCE
        return scaled_error("out", actual, self._expected, self._scale, tolerance)
