"""The indexer case."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from perfkit.core.checker import Checker
from perfkit.core.rules import Arguments
from perfkit.core.tensors import POOL_SIZE, repeated
from perfkit.operators.batch.case import BatchCase, Lengths, length_values
from perfkit.operators.batch.layout import Batch
from perfkit.operators.batch.quant import STORAGE, quantise
from perfkit.operators.indexer.checker import TopKChecker
from perfkit.operators.indexer.contract import HEAD_DIM, INDEXER, NAMES, QUANT_INDEXER
from perfkit.operators.indexer.reference import IndexerCall


@dataclass(frozen=True, kw_only=True, repr=False)
class Indexer(BatchCase):
    """A case of LightningIndexer, or of its quantised form.

    Args:
        kv_len: The tokens of each request, its queries included. A tuple gives one length for each request.
        ratio: The tokens that one compressed key stands for. A request has `kv_len // ratio` keys.
        q_len: The query tokens of each request, in the same way.
        batch: The number of requests. A tuple of lengths also sets it.
        heads: The number of query heads.
        topk: The keys to select for each query.
        dtype: `"bfloat16"` or `"float16"`. With `quant`, it is the dtype before quantising.
        quant: `"int8"`, `"fp8"` or `"hifloat8"` selects the quantised operator.
        causal: True is `sparse_mode=3`, and False is `sparse_mode=0`.
        layout_query, layout_kv: `"TND"` or `"BSND"`. Keys have the query's layout, or are paged: `"PA_BSND"`.
        page_size: The keys in one page.
        name: The case's name in tables.
        given: Your tensors. Only `Case.from_inputs` sets it.
    """

    operators = (INDEXER, QUANT_INDEXER)

    heads: int = 64
    ratio: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._integer("ratio", 1)

    @classmethod
    def describing(cls, arguments: Arguments) -> Self:
        fields = cls._fields_of(arguments, NAMES)
        dtype = arguments["weights" if fields["quant"] else "query"].dtype
        # Quantised inputs with float32 weights have no 16-bit tensor.
        dtype = cls.dtype if dtype == torch.float32 else dtype
        return cls(**fields, topk=arguments["sparse_count"], dtype=dtype, ratio=arguments.get(NAMES.ratio, 1))

    @property
    def key_lengths(self) -> Lengths:
        if isinstance(self.kv_len, int):
            return self.kv_len // self.ratio
        return tuple(length // self.ratio for length in self.kv_len)

    @property
    def visible_pairs(self) -> int:
        return sum(
            self.seen_pairs(q_len, tokens, tokens, self.ratio) * count
            for (q_len, tokens), count in self._paired_with_q_len(self.kv_len).items()
        )

    @property
    def cache_bytes_per_token(self) -> int:
        if self.quant is None:
            return 2 * HEAD_DIM
        return HEAD_DIM + (2 if self.quant == "int8" else 4)

    @property
    def flops(self) -> int:
        """The FLOPs of the dot products of every head with every visible key."""
        return 2 * self.heads * HEAD_DIM * self.visible_pairs

    @property
    def bytes(self) -> int:
        per_query = self.heads * (self.cache_bytes_per_token + 2) + 4 * self.topk
        return self.query_tokens * per_query + self.key_tokens * self.cache_bytes_per_token

    @property
    def memory_bytes(self) -> int:
        rows, slots = math.prod(self.query_dims), math.prod(self.key_dims)
        elements = (rows * self.heads + slots) * HEAD_DIM
        stored = self._stored_bytes(elements * self.cache_bytes_per_token // HEAD_DIM)
        # There may be two more sets of hard inputs, each with keys and reference scores of its own.
        sets = 2 if self._has_residuals else 1
        temporary = 4 * rows * self.heads * HEAD_DIM + (2 * elements if self.quant else 0) + 24 * slots
        reference = 4 * self.longest_kv_len * (2 * HEAD_DIM + 4 * self.heads + 2 * self._checked_rows())
        return sets * (stored + 40 * rows * self.topk + reference) + temporary

    def _outline(self) -> dict[str, Any]:
        dtype = getattr(torch, self.dtype)
        sides = {"query": (*self.query_dims, self.heads), "key": (*self.key_dims, 1)}
        arguments = self._layout_outline(NAMES) | self._attributes()
        for side, dims in sides.items():
            arguments[side] = self._blank(STORAGE[self.quant] if self.quant else dtype, *dims, HEAD_DIM)
            if self.quant:
                scale_dtype = torch.float16 if self.quant == "int8" else torch.float32
                arguments[f"{side}_dequant_scale"] = self._blank(scale_dtype, *dims)
        if self._has_residuals:
            arguments[NAMES.residuals] = self._blank(torch.int32, self.batch)
        return arguments | {"weights": self._blank(self._weights_dtype, *sides["query"])}

    @property
    def _has_residuals(self) -> bool:
        return self.ratio > 1 and self.causal

    @property
    def _weights_dtype(self) -> torch.dtype:
        if self.quant is None:
            return getattr(torch, self.dtype)
        if self.quant == "int8":
            return torch.float16
        return torch.float32 if self.ratio > 1 else torch.bfloat16

    def _attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {"sparse_count": self.topk}
        if self.ratio > 1:
            attributes[NAMES.ratio] = self.ratio
        if self.quant:
            attributes |= {"query_quant_mode": 0, "key_quant_mode": 0}
        if self.quant == "hifloat8":
            attributes |= {"query_dtype": "hifloat8", "key_dtype": "hifloat8"}
        return attributes

    def make_inputs(self, generator: torch.Generator) -> dict[str, Any]:
        query = self._random(generator, *self.query_dims, self.heads, HEAD_DIM)
        key = self._random(generator, *self.key_dims, 1, HEAD_DIM)
        weights = self._random(generator, *self.query_dims, self.heads)
        arguments = {"query": query, "key": key, "weights": weights, **self._attributes()}
        arguments |= self._layout_arguments(NAMES, generator)
        if self._has_residuals:
            residuals = [length % self.ratio for length in self._per_request(self.kv_len)]
            arguments[NAMES.residuals] = torch.tensor(residuals, dtype=torch.int32)
        _align_newest_keys(IndexerCall(arguments))
        return self._quantised(arguments)

    def hard_values(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
        query, key, weights = self._quick_draws(inputs, generator).values()
        # Large scores, which still fit in float16.
        values = {"query": query.mul_(8), "key": key, "weights": weights}
        values |= self._hard_pages(inputs, NAMES, generator)
        batch = Batch({**inputs, **values}, NAMES)
        # Rows with no positive score detect a kernel that masks with 0, or that ranks floats by their bits.
        for request in batch.requests:
            first = request.seeing_rows.start + request.number % 2
            batch.by_row(weights)[first : request.seeing_rows.stop : 2].abs_().neg_()
        _align_newest_keys(IndexerCall({**inputs, **values}))
        _shrink_later_keys(batch, key)
        return self._quantised(values)

    def more_hard_values(self, hard: Arguments, generator: torch.Generator) -> dict[str, dict[str, Any]]:
        sets = {}
        for name, requests in Batch(hard, NAMES).shortened_to_edges().items():
            lengths = {
                NAMES.lengths: [request.kv_len for request in requests],
                NAMES.residuals: [request.residual for request in requests],
            }
            if values := length_values(hard, lengths):
                values |= self._quick_draws(hard, generator)
                _align_newest_keys(IndexerCall({**hard, **values}))
                sets[name] = self._quantised(values)
        return sets

    def _quick_draws(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Tensor]:
        return {
            name: repeated(self._random(generator, POOL_SIZE), inputs[name].shape)
            for name in ("query", "key", "weights")
        }

    def _quantised(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return 16-bit arguments in the case's format."""
        if self.quant:
            arguments["weights"] = arguments["weights"].to(self._weights_dtype)
            for side in ("query", "key"):
                arguments[side], arguments[f"{side}_dequant_scale"] = quantise(arguments[side], self.quant)
        return arguments

    def checker(self, inputs: Arguments) -> Checker:
        return TopKChecker(IndexerCall(inputs), self._sample_size())


def _shrink_later_keys(batch: Batch, key: Tensor) -> None:
    """Make keys shrink with their position, so that a row's best keys lie in a few tiles.

    They are the newest keys in a row of negative scores, and the oldest in other rows.
    """
    pages = batch.by_page(key)
    gains = torch.ones(pages.shape[:2], dtype=torch.float32)
    for request in batch.requests:
        locations = batch.locate(request, torch.arange(request.kv_len))
        gains[locations] = torch.logspace(0, -1.2, request.kv_len, dtype=torch.float32)
    pages *= gains.to(key.dtype)[..., None]


def _align_newest_keys(call: IndexerCall) -> None:
    """Make each of the newest keys score high for the first query that sees it, and for the previous query.

    With random keys, a kernel whose mask is off by one would nearly always select the right set. With these,
    it either drops the newest visible key or selects the first masked key.
    """
    for request in call.batch.requests:
        masked = replace(request, causal=True)
        if not (seeing := masked.seeing_rows):
            continue
        rows = slice(seeing.start, seeing.stop)
        directions = torch.einsum("rh,rhd->rd", call.weights[rows], call.queries(rows))
        directions[1:] += directions[:-1].clone()
        visible = torch.tensor([masked.visible(row) for row in seeing])
        positions = visible.unique() - 1
        directions = directions[torch.searchsorted(visible, positions + 1)]
        if masked.residual and call.batch.capacity(request) > request.kv_len:
            # The key that the next tokens will complete is hidden from all queries.
            positions = torch.cat([positions, positions[-1:] + 1])
            directions = torch.cat(
                [directions, call.weights[rows.stop - 1, None] @ call.queries(rows.stop - 1)]
            )
        locations = call.batch.locate(request, positions)
        call.key[locations] = (HEAD_DIM**0.5 * torch.nn.functional.normalize(directions)).to(call.key.dtype)
