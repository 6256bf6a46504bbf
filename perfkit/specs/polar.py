"""Polar: `abs * exp(i * angle)`, with broadcasting."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import Any, Self

import torch
from torch import Tensor

from perfkit.errors import ContractError, is_real
from perfkit.specs.accuracy import Checker, Output
from perfkit.specs.case import Case
from perfkit.specs.rules import Arguments, Operator, Rules
from perfkit.specs.tensors import POOL_SIZE, repeated

Shape = tuple[int, ...]

MAX_RANK = 8
TOLERANCE = 4e-7
# The vendor's own criterion. Its sine and cosine promise no more.
NPU_TOLERANCE = 1e-4
# The range for which the vendor documents its vector sine and cosine.
MAX_ANGLE = 65504.0
_DENSE_ANGLES = 2**13
_BLOCK_ELEMENTS = 2**16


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
    """Polar on inputs of two shapes.

    With `preallocate`, inputs include `out`, so no call allocates. The result check tries angles up to
    ± `max_angle`. The timed angles lie within ± pi, whatever it is.
    """

    operators = (POLAR,)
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
        checking = 160 * min(self.elements, _BLOCK_ELEMENTS)
        return self._stored_bytes(self.bytes - output_bytes) + 2 * output_bytes + checking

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

    def _hard_values(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
        def uniform(low: float, high: float) -> Tensor:
            return torch.empty(POOL_SIZE, dtype=torch.float32).uniform_(low, high, generator=generator)

        lengths = uniform(-1, 1).sign() * 10 ** uniform(-6, 6)
        lengths[7::31] = 0
        angles = uniform(-self.max_angle / 2, self.max_angle / 2) * 2
        angles[2::3] *= 10 ** uniform(-8, 0)[2::3]
        # Range reduction changes its quadrant at the multiples of pi / 4.
        angles[3::7] = (angles[3::7].double() / (math.pi / 4)).trunc() * (math.pi / 4)
        # Library sines are several times slower on large angles, so a large input gets fewer of them.
        angles[_DENSE_ANGLES:] = uniform(-1, 1)[_DENSE_ANGLES:] * min(self.max_angle, math.pi / 4)
        # An input may have only one or two elements, so the hardest values come first.
        lengths[0], lengths[1] = -1 - lengths[0].abs(), 1e-3
        angles[0], angles[1], angles[4] = -self.max_angle, self.max_angle, 0
        angle = repeated(angles, self.angle)
        # Kernels often have separate code for the tail, so it gets hard angles too.
        tail = min(angle.numel() // 2, _DENSE_ANGLES // 2)
        angle.view(-1)[angle.numel() - tail :] = angles[_DENSE_ANGLES - tail : _DENSE_ANGLES]
        return {"abs": repeated(lengths, self.abs), "angle": angle}

    def checker(self, inputs: Arguments) -> Checker:
        return _PolarChecker(inputs["abs"], inputs["angle"])


class _PolarChecker(Checker):
    """Compares every element with float64. The error is a fraction of `|abs|`."""

    def __init__(self, abs: Tensor, angle: Tensor) -> None:
        self._abs, self._angle = torch.broadcast_tensors(abs, angle)
        self.outputs = [Output("out", tuple(self._abs.shape), torch.complex64)]

    def compare(self, tensors: Sequence[Tensor]) -> float:
        (out,) = tensors
        limit = NPU_TOLERANCE if out.device.type == "npu" else TOLERANCE
        largest = 0.0
        for abs, angle, block in _blocks(self._abs, self._angle, out.cpu().resolve_conj()):
            abs, angle = _without_repeats(abs).double(), _without_repeats(angle).double()
            # Below the smallest normal float32, rounding error stops shrinking with the value.
            scale = abs.abs().clamp_(min=torch.finfo(torch.float32).tiny)
            for name, part, trig in (
                ("out.real", block.real, angle.cos()),
                ("out.imag", block.imag, angle.sin()),
            ):
                largest = max(largest, self.judge(name, part, (abs * trig).expand(block.shape), scale, limit))
        return largest


def _blocks(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Split tensors of one shape into blocks that fit in the processor's cache."""
    elements = tensors[0].numel()
    if elements <= _BLOCK_ELEMENTS:
        yield tensors
        return
    axis = next(axis for axis, size in enumerate(tensors[0].shape) if size > 1)
    step = max(1, _BLOCK_ELEMENTS * tensors[0].shape[axis] // elements)
    for parts in zip(*(tensor.split(step, axis) for tensor in tensors), strict=True):
        yield from _blocks(*parts)


def _without_repeats(tensor: Tensor) -> Tensor:
    """Undo broadcasting, so that each sine is computed once."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
