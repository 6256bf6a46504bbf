"""The check of a pipeline result."""

from collections.abc import Sequence

from torch import Tensor
from typing_extensions import Self

from perfkit.core.checker import Checker
from perfkit.operators.attention.checker import AttentionChecker


class PipelineChecker(Checker):
    """Checks attention on the indices that the variant chose, since close scores allow several choices."""

    def __init__(self, selection: Checker, attention: AttentionChecker) -> None:
        self._selection, self._attention = selection, attention
        self.outputs = [selection.outputs[0], attention.outputs[0]]

    def using(self, seed: int, tolerance: float | None) -> Self:
        self._selection.using(seed, tolerance)
        self._attention.using(seed, tolerance)
        return self

    def compare(self, tensors: Sequence[Tensor]) -> float:
        indices, out = (tensor.cpu() for tensor in tensors)
        try:
            selection_error = self._selection.compare([indices])
            self._attention.use_indices(indices)
            return max(selection_error, self._attention.compare([out]))
        finally:
            self.revision = self._selection.revision + self._attention.revision
