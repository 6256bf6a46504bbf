"""Polar's result check."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from perfkit.core.checker import Checker, Output

TOLERANCE = 4e-7
# The vendor's limit. Its sine and cosine guarantee no better accuracy.
NPU_TOLERANCE = 1e-4
BLOCK_ELEMENTS = 2**16


class PolarChecker(Checker):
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
    if elements <= BLOCK_ELEMENTS:
        yield tensors
        return
    axis = next(axis for axis, size in enumerate(tensors[0].shape) if size > 1)
    step = max(1, BLOCK_ELEMENTS * tensors[0].shape[axis] // elements)
    for parts in zip(*(tensor.split(step, axis) for tensor in tensors), strict=True):
        yield from _blocks(*parts)


def _without_repeats(tensor: Tensor) -> Tensor:
    """Undo broadcasting, so that each sine is computed once."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
