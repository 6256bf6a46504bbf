"""Checks a result by query row, since the reference for every row of a batch would take too long."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from perfkit.core.checker import Checker, Mismatch
from perfkit.operators.batch.layout import Batch

MOST_DIFFERENT_ROWS = 4


class RowChecker(Checker):
    """Scans every element, and compares three kinds of row with the reference.

    They are a sample that covers every request, the rows that look unwritten, and the rows that differ most
    from an earlier result that passed.
    """

    def __init__(self, batch: Batch, sample_size: int) -> None:
        self._batch, self._sample_size = batch, sample_size
        self._request_of = {row: request for request, row in batch.seeing_rows()}
        self._earlier: list[Tensor] = []

    @abstractmethod
    def by_row(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs that hold values, on the CPU, with one leading axis of rows."""

    @abstractmethod
    def scan(self, result: Sequence[Tensor]) -> Tensor:
        """Apply the rules that need no reference to all rows. Return which rows look unwritten."""

    @abstractmethod
    def distances(self, result: Sequence[Tensor], earlier: Sequence[Tensor]) -> Tensor:
        """Return how much each row differs between two results: 0 if only by rounding."""

    @abstractmethod
    def check_row(self, row: int, result: Sequence[Tensor]) -> float:
        """Compare a row with the reference, and return its scaled error."""

    @cached_property
    def sample(self) -> set[int]:
        """The rows that every result is checked on."""
        rows = list(self._request_of)
        if len(rows) <= self._sample_size:
            return set(rows)
        rng = np.random.default_rng(self.seed)
        request_rows = [span.seeing_rows for span in self._batch.requests if span.seeing_rows]
        sample = {rows[0], rows[-1], *(int(rng.choice(span)) for span in request_rows)}
        # Bugs are most common in a request's first and last rows, so these are chosen first.
        ends = [row for span in request_rows for row in (span[0], span[-1])]
        candidates = [*rng.permutation(ends)[: self._sample_size // 2], *rng.permutation(rows)]
        for row in candidates:
            if len(sample) >= self._sample_size:
                break
            sample.add(int(row))
        return sample

    def compare(self, tensors: Sequence[Tensor]) -> float:
        result = self.by_row(tensors)
        unwritten = self._request_of.keys() & self.scan(result).nonzero().flatten().tolist()
        different = self._most_different(result)
        errors = [self.check_row(row, result) for row in sorted(self.sample | unwritten | different)]
        self._check_earlier(different)
        if not self._earlier and len(self.sample) < len(self._request_of):
            self._earlier = [tensor.clone() for tensor in result]
        return max(errors, default=0.0)

    def _most_different(self, result: Sequence[Tensor]) -> set[int]:
        if not self._earlier:
            return set()
        rows = list(self._request_of)
        largest = self.distances(result, self._earlier)[rows].topk(min(MOST_DIFFERENT_ROWS, len(rows)))
        return {rows[index] for index in largest.indices[largest.values != 0].tolist()} - self.sample

    def _check_earlier(self, rows: set[int]) -> None:
        """Check the earlier result on these rows. If it is wrong in one, add that row to the sample."""
        for row in sorted(rows):
            try:
                self.check_row(row, self._earlier)
            except Mismatch:
                self.sample.add(row)
                self.revision += 1
                self._earlier = []
                return
