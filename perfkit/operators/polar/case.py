"""Polar's case: two shapes, and the inputs that go with them."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from perfkit.chips import Family
from perfkit.core.case import Case
from perfkit.core.checker import Checker
from perfkit.core.rules import Arguments
from perfkit.core.tensors import POOL_SIZE, repeated
from perfkit.errors import ContractError, is_real
from perfkit.operators.polar.checker import BLOCK_ELEMENTS, PolarChecker
from perfkit.operators.polar.contract import POLAR, Shape, broadcast_shape

# The range for which the vendor documents its vector sine and cosine.
MAX_ANGLE = 65504.0
COMPOSITE_KERNELS = ("Sin", "Cos", "Mul", "Mul", "Complex")
_HARD_ANGLE_COUNT = 2**13


@dataclass(frozen=True, repr=False)
class Polar(Case):
    """A case of polar, on inputs of two shapes.

    Args:
        abs, angle: The inputs' shapes, which must broadcast. An integer is a shape with one axis.
        preallocate: Include `out` in the inputs, so that allocating it is not timed.
        max_angle: The result check tries angles up to ± this value. The timed angles always lie within ± pi.
        name: The case's name in tables.
        given: Your tensors. Only `Case.from_inputs` sets it.
    """

    operators = (POLAR,)
    composite_kernels: ClassVar = {Family.A2_A3: COMPOSITE_KERNELS}
    derived = ("elements", "rank")
    free_fields = ("name", "max_angle")

    abs: Shape
    angle: Shape
    preallocate: bool = False
    max_angle: float = field(default=MAX_ANGLE, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("abs", "angle"):
            self._integers(name, 0)
            if isinstance(getattr(self, name), int):
                self._set(name, (getattr(self, name),))
        self._among("preallocate", (True, False))
        if not (is_real(self.max_angle) and 0 < self.max_angle <= torch.finfo(torch.float32).max):
            reason = f"expected a number above 0 that fits in float32, got {self.max_angle!r}"
            raise ContractError(type(self).__name__, "max_angle", self.max_angle, reason)
        self._set("max_angle", float(self.max_angle))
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
        output_bytes = 8 * self.elements
        checking = 160 * min(self.elements, BLOCK_ELEMENTS)
        return self._stored_bytes(self.bytes - output_bytes) + 2 * output_bytes + checking

    def _outline(self) -> dict[str, Any]:
        arguments = {name: self._blank(torch.float32, *getattr(self, name)) for name in ("abs", "angle")}
        if self.preallocate:
            arguments["out"] = self._blank(torch.complex64, *self.shape)
        return arguments

    def make_inputs(self, generator: torch.Generator) -> dict[str, Any]:
        abs = torch.empty(self.abs, dtype=torch.float32).uniform_(0.25, 4, generator=generator)
        angle = torch.empty(self.angle, dtype=torch.float32).uniform_(-math.pi, math.pi, generator=generator)
        arguments = {"abs": abs, "angle": angle}
        if self.preallocate:
            arguments["out"] = torch.zeros(self.shape, dtype=torch.complex64)
        return arguments

    def hard_values(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
        def uniform(low: float, high: float) -> Tensor:
            return torch.empty(POOL_SIZE, dtype=torch.float32).uniform_(low, high, generator=generator)

        lengths = uniform(-1, 1).sign() * 10 ** uniform(-6, 6)
        lengths[7::31] = 0
        angles = uniform(-self.max_angle / 2, self.max_angle / 2) * 2
        angles[2::3] *= 10 ** uniform(-8, 0)[2::3]
        # Range reduction changes its quadrant at the multiples of pi / 4.
        angles[3::7] = (angles[3::7].double() / (math.pi / 4)).trunc() * (math.pi / 4)
        # Library sines are several times slower on large angles, so a large input gets fewer of them.
        angles[_HARD_ANGLE_COUNT:] = uniform(-1, 1)[_HARD_ANGLE_COUNT:] * min(self.max_angle, math.pi / 4)
        # An input may have only one or two elements, so the hardest values come first.
        lengths[0], lengths[1] = -1 - lengths[0].abs(), 1e-3
        angles[0], angles[1], angles[4] = -self.max_angle, self.max_angle, 0
        angle = repeated(angles, self.angle)
        # Kernels often have separate code for the tail, so it gets hard angles too.
        tail = min(angle.numel() // 2, _HARD_ANGLE_COUNT // 2)
        angle.view(-1)[angle.numel() - tail :] = angles[_HARD_ANGLE_COUNT - tail : _HARD_ANGLE_COUNT]
        return {"abs": repeated(lengths, self.abs), "angle": angle}

    def checker(self, inputs: Arguments) -> Checker:
        return PolarChecker(inputs["abs"], inputs["angle"])
