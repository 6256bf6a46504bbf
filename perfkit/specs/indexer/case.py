"""The indexer case, and the check of a top-k result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor

from perfkit.specs.accuracy import Checker, Mismatch, scaled_error
from perfkit.specs.batch_case import CHECKED_ROWS, BatchCase
from perfkit.specs.indexer.contract import HEAD_DIM, INDEXER, NAMES, QUANT_INDEXER
from perfkit.specs.indexer.reference import IndexerCall
from perfkit.specs.layout import Request
from perfkit.specs.quant import STORAGE, quantise
from perfkit.specs.rules import Arguments

# Two keys may swap at the cut if their scores are this close, as a fraction of the row's largest score.
# int8 leaves room for skipping the float16 roundings, and the float8 formats for one bfloat16 step.
TIE_BANDS = {None: 1e-5, "int8": 2e-3, "fp8": 2**-7, "hifloat8": 2**-7}


@dataclass(frozen=True, kw_only=True, repr=False)
class Indexer(BatchCase):
    """LightningIndexer, or its quantised form. With `quant`, `dtype` is the values' before quantising."""

    operators = (INDEXER, QUANT_INDEXER)

    heads: int = 64

    @classmethod
    def describing(cls, arguments: Arguments) -> Self:
        fields = cls._fields_of(arguments, NAMES)
        dtype = arguments["weights" if fields["quant"] else "query"].dtype
        return cls(**fields, topk=arguments["sparse_count"], dtype=dtype)

    @property
    def cache_bytes_per_token(self) -> int:
        if self.quant is None:
            return 2 * HEAD_DIM
        return HEAD_DIM + (2 if self.quant == "int8" else 4)

    @property
    def flops(self) -> int:
        """The dot products of every head with every visible key."""
        return 2 * self.heads * HEAD_DIM * self.visible_pairs

    @property
    def bytes(self) -> int:
        per_query = self.heads * (self.cache_bytes_per_token + 2) + 4 * self.topk
        return self.query_tokens * per_query + self.key_tokens * self.cache_bytes_per_token

    @property
    def memory_bytes(self) -> int:
        rows, slots = math.prod(self.query_dims), math.prod(self.key_dims)
        tensors = (rows * self.heads + slots) * HEAD_DIM * (3 if self.quant else 2)
        tensors += 4 * rows * self.heads * HEAD_DIM
        checked_scores = min(rows, CHECKED_ROWS[-1])
        reference = 4 * self.longest_kv_len * (2 * HEAD_DIM + 3 * self.heads + checked_scores)
        return tensors + 20 * rows * self.topk + reference

    def _outline(self) -> dict[str, Any]:
        dtype = getattr(torch, self.dtype)
        sides = {"query": (*self.query_dims, self.heads), "key": (*self.key_dims, 1)}
        arguments = self._layout_outline(NAMES) | self._attributes()
        for side, dims in sides.items():
            arguments[side] = self._blank(STORAGE[self.quant] if self.quant else dtype, *dims, HEAD_DIM)
            if self.quant:
                scale_dtype = torch.float16 if self.quant == "int8" else torch.float32
                arguments[f"{side}_dequant_scale"] = self._blank(scale_dtype, *dims)
        return arguments | {"weights": self._blank(self._weights_dtype, *sides["query"])}

    @property
    def _weights_dtype(self) -> torch.dtype:
        if self.quant is None:
            return getattr(torch, self.dtype)
        return torch.float16 if self.quant == "int8" else torch.bfloat16

    def _attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {"sparse_count": self.topk}
        attributes |= {"query_quant_mode": 0, "key_quant_mode": 0} if self.quant else {}
        declared = dict.fromkeys(("query_dtype", "key_dtype"), self.quant)
        return attributes | (declared if self.quant == "hifloat8" else {})

    def _generate(self, generator: torch.Generator) -> dict[str, Any]:
        query = self._random(generator, *self.query_dims, self.heads, HEAD_DIM)
        key = self._random(generator, *self.key_dims, 1, HEAD_DIM)
        weights = self._random(generator, *self.query_dims, self.heads)
        arguments = {"query": query, "key": key, "weights": weights, **self._attributes()}
        arguments |= self._layout_arguments(NAMES, generator)
        _favour_own_tokens(IndexerCall(arguments))
        if self.quant:
            arguments["weights"] = weights.to(self._weights_dtype)
            for side, values in (("query", query), ("key", key)):
                arguments[side], arguments[f"{side}_dequant_scale"] = quantise(values, self.quant)
        return arguments

    def checker(self, inputs: Arguments) -> Checker:
        call = IndexerCall(inputs)
        return _TopKChecker(call, self._rows_to_check(call.batch))


def _favour_own_tokens(call: IndexerCall) -> None:
    """Point each query token's own key at that query and at the one before.

    Among random keys, a kernel whose mask is off by one would nearly always pick the same set. Now it drops
    the newest key that a query sees, or picks the first one that it must not.
    """
    for request in call.batch.requests:
        count = min(len(request.rows), request.kv_len)
        rows = slice(request.rows.stop - count, request.rows.stop)
        liked = torch.einsum("rh,rhd->rd", call.weights[rows], call.queries(rows))
        liked[1:] += liked[:-1].clone()
        place = call.batch.locate(request, torch.arange(request.kv_len - count, request.kv_len))
        call.key[place] = (HEAD_DIM**0.5 * torch.nn.functional.normalize(liked)).to(call.key.dtype)


class _TopKChecker(Checker):
    """Checks every row's form, and sampled rows as sets. The error is a fraction of the largest score."""

    def __init__(self, call: IndexerCall, rows: Sequence[tuple[Request, int]]) -> None:
        self.outputs, self._call = call.outputs, call
        self._visible = torch.zeros(call.batch.row_count, 1, dtype=torch.int64)
        for request, row in call.batch.seeing_rows():
            self._visible[row] = request.visible(row)
        self._scores: dict[int, Tensor] = {}
        for request, own_rows in groupby(rows, lambda pair: pair[0]):
            keys = call.keys(request)
            self._scores |= {row: call.scores(row, request.visible(row), *keys) for _, row in own_rows}

    def compare(self, tensors: Sequence[Tensor]) -> float:
        indices = tensors[0].cpu().reshape(-1, self._call.topk)
        filled = torch.arange(self._call.topk) < self._visible
        self._check_form(indices, filled)
        errors = [self._check_set(row, indices[row, filled[row]]) for row in self._scores]
        if self._call.returns_values:
            self._check_values(tensors[1].cpu().reshape(indices.shape), indices, filled)
        return max(errors, default=0.0)

    def _check_form(self, indices: Tensor, filled: Tensor) -> None:
        fits = torch.where(filled, (indices >= 0) & (indices < self._visible), indices == -1)
        for row, column in (~fits).nonzero()[:1].tolist():
            expected = f"a position below {int(self._visible[row])}" if filled[row, column] else "-1"
            raise Mismatch(
                f"sparse_indices[row {row}, {column}]: expected {expected}, got {indices[row, column]}"
            )
        ordered = indices.sort().values
        for row, column in ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).nonzero()[:1].tolist():
            raise Mismatch(f"sparse_indices[row {row}]: position {ordered[row, column]} is listed twice")

    def _check_set(self, row: int, chosen: Tensor) -> float:
        scores = self._scores[row]
        best = scores.topk(len(chosen))
        swapped = torch.cat(
            [chosen[~torch.isin(chosen, best.indices)], best.indices[~torch.isin(best.indices, chosen)]]
        )
        # The rank of a NaN is undefined, so a row that has one has no wrong answer.
        if len(swapped) == 0 or scores.isnan().any():
            return 0.0
        name = f"sparse_indices[row {row}], score of a key swapped at the cut"
        cut = best.values[-1].expand(len(swapped))
        return scaled_error(name, scores[swapped], cut, _largest(scores), TIE_BANDS[self._call.quant])

    def _check_values(self, values: Tensor, indices: Tensor, filled: Tensor) -> None:
        if (values[~filled] != -torch.inf).any():
            raise Mismatch("sparse_values: expected -inf wherever sparse_indices is -1")
        for row, scores in self._scores.items():
            expected = scores[indices[row, filled[row]]].to(values.dtype)
            limits = torch.finfo(values.dtype)
            scale = _largest(scores).clamp(min=limits.tiny)
            scaled_error(f"sparse_values[row {row}]", values[row, filled[row]], expected, scale, limits.eps)


def _largest(scores: Tensor) -> Tensor:
    return scores.nan_to_num(0, 0, 0).abs().max()
