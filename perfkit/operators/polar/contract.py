"""The rules that polar's arguments must meet."""

from functools import lru_cache
from itertools import zip_longest

import torch

from perfkit.core.rules import Operator, Rules
from perfkit.errors import ContractError

Shape = tuple[int, ...]

MAX_RANK = 8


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
