"""The check of a top-k result."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from perfkit.core.checker import Mismatch
from perfkit.operators.batch.checker import RowChecker
from perfkit.operators.batch.layout import Request
from perfkit.operators.indexer.reference import IndexerCall

# The "cut" is the lowest score in a row's top-k. Two keys may swap there if their scores are this close, as a
# fraction of the row's largest score. int8 allows for a kernel that skips the float16 roundings, and the
# float8 formats allow for one bfloat16 step.
TIE_BANDS = {None: 1e-5, "int8": 2e-3, "fp8": 2**-7, "hifloat8": 2**-7}
# vllm-ascend's build for the 950 ranks on bfloat16 scores, which tie when they are this close.
BFLOAT16_STEP = torch.finfo(torch.bfloat16).eps


class TopKChecker(RowChecker):
    """Checks that all rows are valid, and compares some as sets. The error is relative to the top score."""

    def __init__(self, call: IndexerCall, sample_size: int) -> None:
        super().__init__(call.batch, sample_size)
        self.outputs = call.outputs
        self._call = call
        self._visible = np.zeros((call.batch.row_count, 1), np.int32)
        for row, request in self._request_of.items():
            self._visible[row] = request.visible(row)
        self._scores: dict[int, Tensor] = {}
        self._plain_errors: dict[int, float] = {}
        self._last_keys: dict[Request, tuple[Tensor, Tensor | None]] = {}

    def by_row(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.cpu().reshape(-1, self._call.topk) for tensor in tensors if tensor.numel()]

    def scan(self, result: Sequence[Tensor]) -> Tensor:
        filled = np.arange(self._call.topk) < self._visible
        self._check_valid_indices(result[0].numpy(), filled)
        if len(result) == 1:
            return torch.zeros(len(filled), dtype=torch.bool)
        values = result[1]
        has_key = torch.from_numpy(filled)
        if (values[~has_key] != -torch.inf).any():
            raise Mismatch("sparse_values: expected -inf wherever sparse_indices is -1")
        return (has_key & (~values.isfinite() | (values == 0))).any(1)

    def distances(self, result: Sequence[Tensor], earlier: Sequence[Tensor]) -> Tensor:
        # Both rows have the same number of positions. A position that is in both appears twice here.
        both = np.sort(np.concatenate([result[0].numpy(), earlier[0].numpy()], 1))
        shared = ((both[:, 1:] == both[:, :-1]) & (both[:, 1:] >= 0)).sum(1)
        distances = torch.from_numpy(self._visible[:, 0].clip(max=self._call.topk) - shared).float()
        if len(result) == 2:
            now, before = (
                values.float().nan_to_num(0, 0, 0).sort().values for values in (result[1], earlier[1])
            )
            change = (now - before).abs().amax(1) / before.abs().amax(1)
            distances += self._call.topk * change.nan_to_num(0)
        return distances

    def check_row(self, row: int, result: Sequence[Tensor]) -> float:
        scores = self._scores_of(row)
        chosen = result[0][row, : len(scores)].long()
        largest = scores.nan_to_num(0, 0, 0).abs().max()
        error = self._check_set(row, chosen, scores, largest)
        if len(result) == 2:
            values = result[1][row, : len(scores)]
            limits = torch.finfo(values.dtype)
            scale = largest.clamp(min=limits.tiny)
            self.judge(
                f"sparse_values[row {row}]",
                values,
                scores[chosen].to(values.dtype),
                scale,
                limits.eps,
                lambda: limits.eps + 2 * self._plain_error(row, scores) / scale,
            )
        return error

    def compare(self, tensors: Sequence[Tensor]) -> float:
        try:
            return super().compare(tensors)
        finally:
            # A request's keys as float32 are large, and the check of the next result rarely needs them.
            self._last_keys = {}

    def _check_valid_indices(self, indices: np.ndarray, filled: np.ndarray) -> None:
        is_valid = np.where(filled, (indices >= 0) & (indices < self._visible), indices == -1)
        if not is_valid.all():
            row, column = np.argwhere(~is_valid)[0]
            expected = f"a position below {self._visible[row, 0]}" if filled[row, column] else "-1"
            raise Mismatch(
                f"sparse_indices[row {row}, {column}]: expected {expected}, got {indices[row, column]}"
            )
        ordered = np.sort(indices)
        repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
        if repeats.any():
            row, column = np.argwhere(repeats)[0]
            raise Mismatch(f"sparse_indices[row {row}]: position {ordered[row, column]} is listed twice")

    def _check_set(self, row: int, chosen: Tensor, scores: Tensor, largest: Tensor) -> float:
        values = scores.numpy()
        # The rank of a NaN is undefined, so any selection is accepted in a row with a NaN score.
        if np.isnan(values).any():
            return 0.0
        cut = np.partition(values, -len(chosen))[-len(chosen)]
        is_chosen = np.zeros(len(values), bool)
        is_chosen[chosen.numpy()] = True
        swapped = torch.from_numpy(values[np.where(is_chosen, values < cut, values > cut)])
        return self.judge(
            f"sparse_indices[row {row}], score of a key swapped at the cut",
            swapped,
            torch.full_like(swapped, float(cut)),
            largest,
            TIE_BANDS[self._call.quant],
            lambda: self._widest_tie(row, scores, float(cut), largest),
        )

    def _widest_tie(self, row: int, scores: Tensor, cut: float, largest: Tensor) -> Tensor:
        band = (2 * self._plain_error(row, scores) + BFLOAT16_STEP * abs(cut)) / largest
        # An infinite cut must not make every choice right.
        return band.nan_to_num(0, 0, 0)

    def _scores_of(self, row: int) -> Tensor:
        if row in self._scores:
            return self._scores[row]
        scores = self._call.scores(row, int(self._visible[row, 0]), *self._keys_of(row))
        if row in self.sample:
            self._scores[row] = scores
        return scores

    def _plain_error(self, row: int, scores: Tensor) -> float:
        """Return the largest error in a plain implementation's scores, leaving out any that overflow."""
        if row not in self._plain_errors:
            plain = self._call.plain_scores(row, len(scores), *self._keys_of(row))
            self._plain_errors[row] = float((plain - scores).nan_to_num(0, 0, 0).abs().max())
        return self._plain_errors[row]

    def _keys_of(self, row: int) -> tuple[Tensor, Tensor | None]:
        request = self._request_of[row]
        if request not in self._last_keys:
            self._last_keys = {request: self._call.keys(request)}
        return self._last_keys[request]
