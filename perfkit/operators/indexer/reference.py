"""The indexers' mathematics in plain PyTorch, one query at a time."""

from typing import Any

import torch
from torch import Tensor

from perfkit.core.checker import Output
from perfkit.core.rules import Arguments
from perfkit.operators.batch.layout import Batch, Request
from perfkit.operators.batch.quant import QUANT_OF, decode
from perfkit.operators.indexer.contract import NAMES

# int8 dot products are divided by this to fit in float16. The vendor does not undo the division.
INT8_SHRINK = 1024


class IndexerCall:
    """One call's arguments by row and by page, whatever their layout."""

    def __init__(self, arguments: Arguments) -> None:
        batch = self.batch = Batch(arguments, NAMES)
        self.query, self.key = batch.by_row(arguments["query"]), batch.by_page(arguments["key"])
        self.topk = arguments["sparse_count"]
        self.quant = QUANT_OF.get(self.key.dtype)
        self.returns_values = arguments.get("return_value", False)
        self.weights = batch.by_row(arguments["weights"]).float()
        if self.quant:
            self.key_scale = batch.by_page(arguments["key_dequant_scale"])
            self.weights = self.weights * batch.by_row(arguments["query_dequant_scale"]).float()
        if self.quant == "int8":
            self.weights = self.weights.half().float() / INT8_SHRINK

    def queries(self, rows: int | slice) -> Tensor:
        query = self.query[rows]
        return decode(query.view(torch.uint8), query.dtype) if self.quant else query.float()

    def keys(self, request: Request) -> tuple[Tensor, Tensor | None]:
        """Return all of a request's keys as float32, and their scales."""
        locations = self.batch.locate(request, torch.arange(request.kv_len, device=self.key.device))
        if not self.quant:
            return self.key[locations].float(), None
        return decode(self.key.view(torch.uint8)[locations], self.key.dtype), self.key_scale[
            locations
        ].float()

    def scores(self, row: int, visible: int, keys: Tensor, key_scales: Tensor | None) -> Tensor:
        dots = (self.queries(row) @ keys[:visible].T).relu_()
        if key_scales is None:
            return self.weights[row] @ dots
        if self.quant == "int8":
            dots = (dots / INT8_SHRINK).half().float() * INT8_SHRINK
        scores = (self.weights[row] @ dots) * key_scales[:visible]
        return scores if self.quant == "int8" else scores.bfloat16().float()

    def plain_scores(self, row: int, visible: int, keys: Tensor, key_scales: Tensor | None) -> Tensor:
        """Return the scores of a plain implementation, which rounds each product to 16 bits."""
        dtype = torch.bfloat16 if self.quant else self.query.dtype
        dots = (self.queries(row) @ keys[:visible].T).relu_().to(dtype)
        scores = (self.weights[row, :, None] * dots).to(dtype).sum(0, dtype=torch.float32)
        return scores if key_scales is None else scores * key_scales[:visible]

    @property
    def outputs(self) -> list[Output]:
        indices = Output("sparse_indices", (*self.batch.query_dims, 1, self.topk), torch.int32)
        values = Output("sparse_values", indices.shape if self.returns_values else (0,), self.query.dtype)
        return [indices] if self.quant else [indices, values]

    def blank(self) -> tuple[Tensor, Tensor]:
        """Return indices of -1 and float32 scores of -inf, by row. A row that sees no key keeps them."""
        rows, device = self.batch.row_count, self.query.device
        indices = torch.full((rows, self.topk), -1, dtype=torch.int32, device=device)
        shape = rows if self.returns_values else 0, self.topk
        return indices, torch.full(shape, -torch.inf, dtype=torch.float32, device=device)

    def result(self, indices: Tensor, values: Tensor) -> Tensor | tuple[Tensor, ...]:
        shaped = [
            tensor.view(output.shape).to(output.dtype)
            for tensor, output in zip((indices, values), self.outputs, strict=False)
        ]
        return shaped[0] if self.quant else tuple(shaped)


def reference(**arguments: Any) -> Tensor | tuple[Tensor, ...]:
    call = IndexerCall(arguments)
    indices, values = call.blank()
    for request in call.batch.requests:
        keys = call.keys(request)
        for row in request.seeing_rows:
            scores = call.scores(row, request.visible(row), *keys)
            best = _best(scores, call.topk)
            indices[row, : len(best)] = best
            if call.returns_values:
                values[row, : len(best)] = scores[best]
    return call.result(indices, values)


def _best(scores: Tensor, count: int) -> Tensor:
    """Return the best `count` positions by falling score. In a tie the lower position comes first."""
    # `topk` breaks ties in no fixed order, so it only finds the lowest score to keep.
    cut = scores.topk(min(count, len(scores)), sorted=False).values.min()
    candidates = (~(scores < cut)).nonzero().flatten()
    return candidates[scores[candidates].argsort(descending=True, stable=True)[:count]]
