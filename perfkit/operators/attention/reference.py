"""Sparse attention's mathematics in plain PyTorch, one query at a time."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit.core.checker import Output
from perfkit.core.rules import Arguments
from perfkit.core.sizes import ceil_div
from perfkit.operators.batch.layout import Batch, KeyNames, Request
from perfkit.operators.batch.quant import LATENT_DIM, QUANT_OF, ROPE_DIM, unpack_kv

NAMES = KeyNames("layout_kv", "actual_seq_lengths_kv")


class Attended(NamedTuple):
    """The output and the softmax statistics, by head. The log-sum-exp is `max + log(sum)`."""

    out: Tensor
    max: Tensor
    sum: Tensor


def has_rope(arguments: Arguments) -> bool:
    """Return whether the keys have a rope part. An 8-bit cache has it within its rows."""
    return arguments.get("key_rope") is not None or arguments["key"].dtype in QUANT_OF


class AttentionCall:
    """One call's arguments by row and by page, whatever their layout."""

    query_rope: Tensor | None = None
    key_rope: Tensor | None = None

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        batch = self.batch = Batch(arguments, NAMES)
        self.query, self.key = batch.by_row(arguments["query"]), batch.by_page(arguments["key"])
        self.heads = self.query.shape[1]
        self.block_size = arguments.get("sparse_block_size", 1)
        self.scale = float(arguments["scale_value"])
        self.sinks: Tensor | None = arguments.get("sinks")
        self.returns_statistics = arguments.get("return_softmax_lse", False)
        self.quant = QUANT_OF.get(self.key.dtype)
        self.key_dim = LATENT_DIM + ROPE_DIM if has_rope(arguments) else LATENT_DIM
        if arguments.get("key_rope") is not None:
            self.query_rope = batch.by_row(arguments["query_rope"])
            self.key_rope = batch.by_page(arguments["key_rope"])

    @cached_property
    def indices(self) -> Tensor:
        return self.batch.by_row(self.arguments["sparse_indices"])[:, 0]

    def entries(self, request: Request, row: int) -> Tensor:
        """Return the part of a row of `sparse_indices` that may be read: one entry for each visible block."""
        return self.indices[row, : ceil_div(request.visible(row), self.block_size)]

    def selected(self, request: Request, row: int) -> Tensor:
        """Return the key positions that a query attends to. A repeated entry counts twice."""
        positions = self.entries(request, row).long()
        end_marks = (positions < 0).nonzero()
        if len(end_marks):
            positions = positions[: int(end_marks[0])]
        if self.block_size > 1:
            offsets = torch.arange(self.block_size, device=positions.device)
            positions = (positions[:, None] * self.block_size + offsets).flatten()
        return positions[positions < request.visible(row)]

    def queries(self, rows: int | slice) -> Tensor:
        """Return the queries' latent and rope parts side by side, as float32."""
        return self.stored_queries(rows).float()

    def stored_queries(self, rows: int | slice) -> Tensor:
        query = self.query[rows]
        return query if self.query_rope is None else torch.cat([query, self.query_rope[rows]], -1)

    def keys(self, request: Request, positions: Tensor) -> Tensor:
        """Return the keys' latent and rope parts side by side, as float32. The latent part is the value."""
        locations = self.batch.locate(request, positions)
        if self.key_rope is not None:
            return torch.cat([self.key[locations], self.key_rope[locations]], -1).float()
        if not self.quant:
            return self.key[locations].float()
        # Copied as bytes, because rope and scale bytes can look like float8 NaNs.
        packed = self.key.view(torch.uint8)[locations].view(self.key.dtype)
        return torch.cat(unpack_kv(packed, self.query.dtype), -1).float()

    def attend(self, request: Request, row: int) -> Attended:
        keys = self.keys(request, self.selected(request, row))
        return self.weigh(self.scale * (self.queries(row) @ keys.T), keys)

    def weigh(self, logits: Tensor, keys: Tensor) -> Attended:
        """Apply the softmax of one query's logits to its keys. Overwrites `logits`."""
        if self.sinks is not None:
            logits = torch.cat([logits, self.sinks[:, None]], 1)
        if logits.shape[1] == 0:
            return Attended(*(part[0] for part in self.blank(1)))
        largest = logits.amax(1)
        weights = logits.sub_(largest[:, None]).exp_()
        total = weights.sum(1)
        return Attended(weights[:, : len(keys)] @ keys[:, :LATENT_DIM] / total[:, None], largest, total)

    @property
    def outputs(self) -> list[Output]:
        *requests, tokens = dims = self.batch.query_dims
        out = Output("attention_out", (*dims, self.heads, LATENT_DIM), self.query.dtype)
        shape = (*requests, 1, tokens, self.heads) if self.returns_statistics else (0,)
        statistics = [Output(name, shape, torch.float32) for name in ("softmax_max", "softmax_sum")]
        return [out] if self.quant and not self.returns_statistics else [out, *statistics]

    def blank(self, rows: int) -> Attended:
        """Return results of zeros, by row. A row with no key keeps them."""
        statistic = self.query.new_zeros((rows, self.heads), dtype=torch.float32)
        return Attended(self.query.new_zeros((rows, self.heads, LATENT_DIM)), statistic, statistic.clone())

    def result(self, attended: Attended) -> Tensor | tuple[Tensor, ...]:
        shaped = [
            tensor.new_empty(0) if output.shape == (0,) else tensor.view(output.shape)
            for tensor, output in zip(attended, self.outputs, strict=False)
        ]
        return shaped[0] if len(shaped) == 1 else tuple(shaped)

    def reference(self) -> Tensor | tuple[Tensor, ...]:
        result = self.blank(self.batch.row_count)
        for request, row in self.batch.seeing_rows():
            result.out[row], result.max[row], result.sum[row] = self.attend(request, row)
        return self.result(result)


def reference(**arguments: Any) -> Tensor | tuple[Tensor, ...]:
    return AttentionCall(arguments).reference()
