"""What the indexer and attention cases share: a batch of requests, and its tensors' layout."""

from collections import Counter
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from perfkit.core.case import Case
from perfkit.core.rules import Arguments, Operator
from perfkit.core.sizes import ceil_div
from perfkit.errors import ContractError
from perfkit.operators.batch.layout import (
    CAUSAL,
    KEY_LAYOUTS,
    QUERY_LAYOUTS,
    QUERY_LENGTHS,
    UNMASKED,
    Batch,
    KeyNames,
)
from perfkit.operators.batch.quant import QUANT_OF, STORAGE

Lengths = int | tuple[int, ...]

# A result check computes the reference for about this many FLOPs, and for a number of rows in this range.
CHECK_FLOPS = 8e9
CHECKED_ROWS = range(16, 1025)


@dataclass(frozen=True, kw_only=True, repr=False)
class BatchCase(Case):
    """The shared fields. A length is one number for all requests, or a tuple that also sets `batch`."""

    batch: int = 1
    q_len: Lengths = 1
    kv_len: Lengths
    heads: int
    topk: int = 2048
    dtype: str = "bfloat16"
    quant: str | None = None
    causal: bool = True
    layout_query: str = "TND"
    layout_kv: str = "PA_BSND"
    page_size: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("batch", "heads", "topk", "page_size"):
            self._integer(name, 1)
        if isinstance(self.dtype, torch.dtype):
            self._set("dtype", str(self.dtype).removeprefix("torch."))
        self._among("dtype", ("bfloat16", "float16"))
        self._among("quant", (None, *STORAGE))
        self._among("causal", (True, False))
        self._among("layout_query", QUERY_LAYOUTS)
        self._among("layout_kv", KEY_LAYOUTS)
        length_fields = {"q_len": self.q_len, "kv_len": self.kv_len}
        ragged = {name: value for name, value in length_fields.items() if isinstance(value, tuple | list)}
        if self.batch == 1:
            self._set("batch", max([1, *map(len, ragged.values())]))
        for name, lengths in ragged.items():
            if len(lengths) != self.batch:
                reason = f"expected {self.batch} lengths, one for each request, got {len(lengths)}"
                raise ContractError(type(self).__name__, name, lengths, reason)
        self._integers("q_len", 0)
        self._integers("kv_len", 0)

    def __getstate__(self) -> dict[str, Any]:
        # A store knows a case by its state, which must not change when a cached property is first read.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def operator(self) -> Operator:
        return self.operators[1 if self.quant else 0]

    @property
    def key_lengths(self) -> Lengths:
        """The keys that the cache holds for each request. The sizes below count these."""
        return self.kv_len

    @property
    def length_pairs(self) -> Counter[tuple[int, int]]:
        """How many requests have each pair of query and key lengths."""
        return self._paired_with_q_len(self.key_lengths)

    def _paired_with_q_len(self, lengths: Lengths) -> Counter[tuple[int, int]]:
        # This stays small for a huge, uniform batch.
        if isinstance(self.q_len, int) and isinstance(lengths, int):
            return Counter({(self.q_len, lengths): self.batch})
        return Counter(zip(self._per_request(self.q_len), self._per_request(lengths), strict=True))

    @property
    def query_tokens(self) -> int:
        return sum(q_len * count for (q_len, _), count in self.length_pairs.items())

    @property
    def key_tokens(self) -> int:
        """The number of keys in the requests that have a query."""
        return sum(kv_len * count for (q_len, kv_len), count in self.length_pairs.items() if q_len)

    @property
    def longest_kv_len(self) -> int:
        return max(kv_len for _, kv_len in self.length_pairs)

    @property
    def visible_pairs(self) -> int:
        """The number of (query, key) pairs that are not masked."""
        pairs = self.length_pairs.items()
        return sum(self.seen_pairs(q_len, kv_len, kv_len) * count for (q_len, kv_len), count in pairs)

    def seen_pairs(self, q_len: int, tokens: int, most: int, ratio: int = 1) -> int:
        """Return one request's unmasked (query, key) pairs, counting at most `most` keys for a query.

        The cache has one key for each `ratio` tokens.
        """
        if not self.causal:
            return q_len * min(tokens // ratio, most)

        def pairs_of_first(count: int) -> int:
            uncapped = min(count, most * ratio)
            keys, residual = divmod(uncapped, ratio)
            return ratio * keys * (keys - 1) // 2 + keys * (residual + 1) + (count - uncapped) * most

        return pairs_of_first(tokens) - pairs_of_first(max(0, tokens - q_len))

    # The vendor refuses a dimension of size 0, so even a batch of empty requests has one row and one key.
    @property
    def query_dims(self) -> tuple[int, ...]:
        if self.layout_query == "TND":
            return (max(1, self.query_tokens),)
        return self.batch, max(1, *(q_len for q_len, _ in self.length_pairs))

    @property
    def key_dims(self) -> tuple[int, ...]:
        if self.layout_kv == "BSND":
            return self.batch, max(1, self.longest_kv_len)
        pairs = self.length_pairs.items()
        if self.layout_kv == "TND":
            return (max(1, sum(kv_len * count for (_, kv_len), count in pairs)),)
        pages = sum(ceil_div(kv_len, self.page_size) * count for (_, kv_len), count in pairs)
        return max(1, pages), self.page_size

    def _per_request(self, lengths: Lengths) -> tuple[int, ...]:
        return (lengths,) * self.batch if isinstance(lengths, int) else lengths

    def _random(self, generator: torch.Generator, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=getattr(torch, self.dtype))

    def _layout_outline(self, names: KeyNames) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            QUERY_LENGTHS: self._blank(torch.int32, self.batch),
            names.lengths: self._blank(torch.int32, self.batch),
            "layout_query": self.layout_query,
            names.layout: self.layout_kv,
            "sparse_mode": CAUSAL if self.causal else UNMASKED,
        }
        if self.layout_kv == "PA_BSND":
            width = max(1, ceil_div(self.longest_kv_len, self.page_size))
            arguments["block_table"] = self._blank(torch.int32, self.batch, width)
        return arguments

    def _layout_arguments(self, names: KeyNames, generator: torch.Generator) -> dict[str, Any]:
        def length_tensor(lengths: Lengths, layout: str) -> Tensor:
            entries = self._per_request(lengths)
            return torch.tensor(list(accumulate(entries)) if layout == "TND" else entries, dtype=torch.int32)

        arguments = self._layout_outline(names)
        arguments[QUERY_LENGTHS] = length_tensor(self.q_len, self.layout_query)
        arguments[names.lengths] = length_tensor(self.key_lengths, self.layout_kv)
        if self.layout_kv == "PA_BSND":
            page_starts = torch.arange(arguments["block_table"].shape[1]) * self.page_size
            used = page_starts < torch.tensor(self._per_request(self.key_lengths))[:, None]
            pages = torch.randperm(self.key_dims[0], generator=generator, dtype=torch.int32)
            arguments["block_table"] = torch.zeros(used.shape, dtype=torch.int32).masked_scatter(used, pages)
        return arguments

    def _sample_size(self) -> int:
        """Return how many rows a result check compares with the reference, if there are fewer requests."""
        rows = int(CHECK_FLOPS * self.query_tokens / max(1, self.flops))
        return min(max(rows, CHECKED_ROWS[0]), CHECKED_ROWS[-1])

    def _checked_rows(self) -> int:
        """Return the most rows whose reference values a result check keeps."""
        return min(self.query_tokens, self._sample_size() + self.batch)

    @staticmethod
    def _hard_pages(inputs: Arguments, names: KeyNames, generator: torch.Generator) -> dict[str, Any]:
        """Return a block table whose pages are in another order, if the keys are paged."""
        if inputs[names.layout] != "PA_BSND":
            return {}
        table = inputs["block_table"].clone()
        page_size = inputs["key"].shape[1]
        used = torch.arange(table.shape[1]) * page_size < inputs[names.lengths][:, None]
        # Move the used entries in one cycle, so that every one of them changes.
        pages = table[used]
        order = torch.randperm(len(pages), generator=generator)
        pages[order] = pages[order.roll(1)]
        table[used] = pages
        return {"block_table": table}

    @staticmethod
    def _fields_of(arguments: Arguments, names: KeyNames) -> dict[str, Any]:
        batch = Batch(arguments, names)
        return fields_of_batch(batch) | {
            "heads": arguments["query"].shape[-2],
            "quant": QUANT_OF.get(arguments["key"].dtype),
            "causal": batch.causal,
        }


def fields_of_batch(batch: Batch) -> dict[str, Any]:
    """Return the fields of a case that give its lengths and layouts."""

    def compact(lengths: list[int]) -> Lengths:
        return lengths[0] if len(set(lengths)) == 1 else tuple(lengths)

    return {
        "batch": len(batch.requests),
        "q_len": compact([len(request.rows) for request in batch.requests]),
        "kv_len": compact([request.tokens for request in batch.requests]),
        "layout_query": batch.layout_query,
        "layout_kv": batch.layout_key,
        "page_size": batch.page_size or BatchCase.page_size,
    }


def length_values(inputs: Arguments, lengths: dict[str, list[int]]) -> dict[str, Tensor]:
    """Return new values for length tensors, or none if the call lacks one or has it as a broadcast view."""
    if not all(name in inputs and 0 not in inputs[name].stride() for name in lengths):
        return {}
    return {name: inputs[name].new_tensor(values) for name, values in lengths.items()}
