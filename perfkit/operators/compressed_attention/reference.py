"""Compressed attention's mathematics in plain PyTorch, one query at a time."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from perfkit.core.checker import Output
from perfkit.core.rules import Arguments
from perfkit.operators.attention.reference import Attended, AttentionCall
from perfkit.operators.batch.layout import Batch, Request
from perfkit.operators.batch.quant import LATENT_DIM
from perfkit.operators.compressed_attention.layout import WindowRequest, batches_of, mode_of


class Cache(NamedTuple):
    """`ori_kv` or `cmp_kv` as `[pages, slots, 512]`, and where each request's keys lie in it."""

    key: Tensor
    batch: Batch

    def locate(self, request: Request, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the page and the slot of each position. `request` may come from either cache's batch."""
        return self.batch.locate(self.batch.requests[request.number], positions)

    def keys(self, request: Request, positions: Tensor) -> Tensor:
        return self.key[self.locate(request, positions)].float()


class CompressedCall(AttentionCall):
    """One call's arguments by row and by page, whatever their layout.

    A query reads `window(request, row)` of the cache `original`, and `listed(request, row)` of `compressed`.
    For code that expects one cache, `selected` and `keys` number the compressed keys from `request.kv_len`.
    """

    key_dim, block_size, quant = LATENT_DIM, 1, None

    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self.mode = arguments, mode_of(arguments)
        self.batch, compressed = batches_of(arguments)
        self.query, self.key = self.batch.by_row(arguments["q"]), self.batch.by_page(arguments["ori_kv"])
        self.original = Cache(self.key, self.batch)
        self.compressed = Cache(compressed.by_page(arguments["cmp_kv"]), compressed) if compressed else None
        self.requests = cast(list[WindowRequest], self.batch.requests)
        if self.mode == "csa":
            self.indices = self.batch.by_row(arguments["cmp_sparse_indices"])[:, 0]
        self.heads = self.query.shape[1]
        self.scale, self.sinks = float(arguments["softmax_scale"]), arguments["sinks"]
        self.returns_statistics = arguments.get("return_softmax_lse", False)

    def window(self, request: Request, row: int) -> range:
        """Return the positions in `ori_kv` that a query attends to."""
        return self.requests[request.number].window(row)

    def listed(self, request: Request, row: int) -> Tensor:
        """Return the positions in `cmp_kv` that a query attends to. A repeated entry counts twice."""
        part = self.requests[request.number].compressed
        if part and self.mode == "csa":
            return super().selected(part, row)
        return torch.arange(part.visible(row) if part else 0, device=self.key.device)

    def selected(self, request: Request, row: int) -> Tensor:
        window = self.window(request, row)
        recent = torch.arange(window.start, window.stop, device=self.key.device)
        return torch.cat([recent, request.kv_len + self.listed(request, row)])

    def keys(self, request: Request, positions: Tensor) -> Tensor:
        """Return the keys at these positions from `selected`, as float32. A key is also its value."""
        recent = self.original.keys(request, positions[positions < request.kv_len])
        if not self.compressed:
            return recent
        older = self.compressed.keys(request, positions[positions >= request.kv_len] - request.kv_len)
        return torch.cat([recent, older])

    def weigh(self, logits: Tensor, keys: Tensor) -> Attended:
        """Apply the softmax. `max` is the whole log-sum-exp, as in the result, and so `sum` is 1."""
        if len(keys) == 0:
            # The sink alone does not count.
            return Attended(*(part[0].float() for part in self.blank(1)))
        out, largest, total = super().weigh(logits, keys)
        return Attended(out, largest + total.log(), torch.ones_like(total))

    @property
    def outputs(self) -> list[Output]:
        *requests, tokens = dims = self.batch.query_dims
        lse_shape = (*requests, 1, tokens, self.heads) if self.returns_statistics else (0,)
        return [
            Output("attention_out", (*dims, self.heads, LATENT_DIM), self.query.dtype),
            Output("softmax_lse", lse_shape, torch.float32),
        ]

    def result(self, attended: Attended) -> tuple[Tensor, Tensor]:
        """Return the operator's results from those by row. A row whose `sum` is 0 has no key."""
        out, lse = self.outputs
        if not self.returns_statistics:
            return attended.out.view(out.shape), attended.max.new_empty(0)
        values = torch.where(attended.sum == 0, 0, attended.max + attended.sum.log())
        return attended.out.view(out.shape), values.view(lse.shape)


def reference(**arguments: Any) -> Tensor | tuple[Tensor, ...]:
    return CompressedCall(arguments).reference()
