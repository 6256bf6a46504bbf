"""The check of a sparse attention result."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from perfkit.core.checker import Mismatch
from perfkit.core.sizes import ceil_div
from perfkit.operators.attention.reference import Attended, AttentionCall
from perfkit.operators.batch.checker import RowChecker
from perfkit.operators.batch.quant import LATENT_DIM

STATISTICS_TOLERANCE = 1e-4
# A limit needs the errors of at least this many heads. With fewer, the largest error varies too much.
PLAIN_HEADS = 256
# A head's limit comes from the heads whose logits are at most this many times as large as its own.
SIMILAR_LOGITS = 4
_HEADS_AT_ONCE = 1024


class AttentionChecker(RowChecker):
    """Checks attention. The error is a fraction of the largest magnitude in that head's output."""

    def __init__(self, call: AttentionCall, sample_size: int) -> None:
        super().__init__(call.batch, sample_size)
        self.outputs = call.outputs
        self._call = call
        self._limits = torch.finfo(call.query.dtype)
        self._rows_at_once = max(1, _HEADS_AT_ONCE // call.heads)
        self._expected: dict[int, Attended] = {}
        self._plain_errors: dict[int, Tensor] = {}

    def use_indices(self, indices: Tensor) -> None:
        """Judge the next results on these `sparse_indices`, in which every entry must be visible or -1."""
        ordered = torch.from_numpy(np.sort(self._batch.by_row(indices)[:, 0].numpy())).flip(1)
        for row in (ordered != self._call.indices).any(1).nonzero().flatten().tolist():
            self._expected.pop(row, None)
            self._plain_errors.pop(row, None)
        self._call.indices = ordered

    def by_row(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        shape = self._batch.row_count, self._call.heads, -1
        return [tensor.cpu().reshape(shape) for tensor in tensors if tensor.numel()]

    def scan(self, result: Sequence[Tensor]) -> Tensor:
        batch = self._batch
        # The output is undefined in the TND rows after the last prefix sum.
        defined_rows = batch.requests[-1].rows.stop if batch.layout_query == "TND" else batch.row_count
        without_keys = [row for row in range(defined_rows) if row not in self._request_of]
        is_suspect = torch.zeros(batch.row_count, dtype=torch.bool)
        for tensor, output in zip(result, self.outputs, strict=False):
            smallest, largest = _magnitudes(tensor, self._rows_at_once)
            not_zero = (largest[without_keys] != 0).nonzero()
            if len(not_zero):
                row = without_keys[int(not_zero[0])]
                raise Mismatch(f"{output.name}[row {row}]: expected 0 in a row that sees no key")
            # Memory that was never written holds zeros, NaN, or values of a very different size.
            typical = largest[list(self.sample)].nan_to_num(0, 0, 0).max() if self.sample else 0
            is_suspect |= (smallest == 0) | ~(largest <= 4 * typical)
        return is_suspect

    def distances(self, result: Sequence[Tensor], earlier: Sequence[Tensor]) -> Tensor:
        distances = torch.zeros(self._batch.row_count, dtype=torch.float32)
        for tensor, earlier_tensor in zip(result, earlier, strict=True):
            parts = (whole.split(self._rows_at_once) for whole in (distances, tensor, earlier_tensor))
            for distance, now, before in zip(*parts, strict=True):
                change = (now - before).abs_().amax(2).float() / before.abs().amax(2)
                torch.maximum(distance, change.nan_to_num(0).amax(1), out=distance)
        return distances.masked_fill(distances <= 2 * self._limits.eps, 0)

    def check_row(self, row: int, result: Sequence[Tensor]) -> float:
        expected = self._expected_of(row)
        # Allow one eps for rounding the output, and one for rounding the probabilities, as the vendor does.
        limits = 2 * self._limits.eps, STATISTICS_TOLERANCE, STATISTICS_TOLERANCE
        scales = self._scales(expected)
        errors = [
            self.judge(
                f"{self.outputs[output].name}[row {row}]",
                tensor[row],
                expected[output].view(self._call.heads, -1),
                scales[output],
                limits[output],
                partial(self._twice_plain_error, row, output),
            )
            for output, tensor in enumerate(result)
        ]
        return errors[0]

    def _expected_of(self, row: int) -> Attended:
        if row in self._expected:
            return self._expected[row]
        expected = self._call.attend(self._request_of[row], row)
        if row in self.sample:
            self._expected[row] = expected
        return expected

    def _scales(self, expected: Attended) -> list[Tensor]:
        """Return the divisors for the errors of the output, the max and the sum, as columns."""
        peak = expected.out.abs().nan_to_num_(0, 0, 0).amax(1).clamp(min=self._limits.tiny)
        # A logit's rounding error grows with its size, and passes through exp into the sum.
        logit_scale = expected.max.abs().clamp(min=1)
        sum_scale = expected.sum.clamp(min=1) * (logit_scale / 10).clamp(min=1)
        return [peak[:, None], logit_scale[:, None], sum_scale[:, None]]

    def _twice_plain_error(self, row: int, output: int) -> Tensor:
        """Return a limit for each head of a row: twice the largest plain error among similar heads."""
        errors = torch.cat([self._plain_errors_of(other) for other in self.sample | {row}], 1)
        sizes, order = errors[-1].sort()
        largest_so_far = errors[output, order].cummax(0).values
        similar = torch.searchsorted(sizes, SIMILAR_LOGITS * self._plain_errors_of(row)[-1], right=True)
        return 2 * largest_so_far[similar - 1, None]

    def _plain_errors_of(self, row: int) -> Tensor:
        """Return four values by head: a plain implementation's error in each output, and the logits' size."""
        if row not in self._plain_errors:
            expected = self._expected_of(row)
            scales = self._scales(expected)
            errors = torch.zeros(4, self._call.heads, dtype=torch.float32)
            errors[-1] = scales[1][:, 0].nan_to_num(1)
            for plain in self._plain_results(row):
                for output, scale in enumerate(scales):
                    error = (plain[output] - expected[output]).view(len(scale), -1).abs() / scale
                    # An overflow in the plain implementation must not widen the limit.
                    errors[output] = errors[output].maximum(error.nan_to_num(0, 0, 0).amax(1))
            self._plain_errors[row] = errors
        return self._plain_errors[row]

    def _plain_results(self, row: int) -> list[Attended]:
        """Attend as plain PyTorch does, rounding each step to the query's dtype.

        It scales the logits in one trial and the query in the next. With few heads there are more trials.
        They multiply the values by `shift` before rounding, which gives other rounding errors.
        """
        call = self._call
        request = self._request_of[row]
        query, keys = call.queries(row), call.keys(request, call.selected(request, row))
        trials = max(2, ceil_div(PLAIN_HEADS, len(self.sample) * call.heads))
        results = []
        for trial in range(trials):
            rounded = partial(_rounded, dtype=call.query.dtype, shift=2 ** (-(trial // 2) * 2 / trials))
            scales_query = trial % 2 == 1
            left = rounded(call.scale * query) if scales_query else query
            latent = rounded(left[:, :LATENT_DIM] @ keys[:, :LATENT_DIM].T)
            dots = rounded(latent + rounded(left[:, LATENT_DIM:] @ keys[:, LATENT_DIM:].T))
            logits = dots if scales_query else rounded(call.scale * dots)
            results.append(Attended(*map(rounded, call.weigh(logits, keys))))
        return results


def _rounded(values: Tensor, dtype: torch.dtype, shift: float) -> Tensor:
    return (values * shift).to(dtype).float() / shift


def _magnitudes(tensor: Tensor, rows_at_once: int) -> tuple[Tensor, Tensor]:
    """Return the smallest and the largest magnitude in each row. A NaN makes both NaN."""
    parts = (part.flatten(1).abs() for part in tensor.split(rows_at_once))
    smallest, largest = zip(*((part.amin(1), part.amax(1)) for part in parts), strict=True)
    return torch.cat(smallest).float(), torch.cat(largest).float()
