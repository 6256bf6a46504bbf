"""Where each request's queries and keys lie in BSND, TND and paged tensors, and which keys a query sees."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from perfkit.core.rules import UNLIMITED, Arguments
from perfkit.core.sizes import ceil_div

QUERY_LAYOUTS = ("BSND", "TND")
KEY_LAYOUTS = ("BSND", "TND", "PA_BSND")
QUERY_LENGTHS = "actual_seq_lengths_query"
CAUSAL, UNMASKED = 3, 0
# The contract allows only their defaults, so no kernel needs them.
WINDOW_ARGUMENTS = ("pre_tokens", "next_tokens")


class KeyNames(NamedTuple):
    """The indexers and the attention operators name the key side's arguments differently.

    Only an operator whose keys may be compressed has the last two.
    """

    layout: str
    lengths: str
    ratio: str = ""
    residuals: str = ""

    @property
    def defaults(self) -> Arguments:
        return {
            QUERY_LENGTHS: None,
            self.lengths: None,
            "block_table": None,
            "layout_query": "BSND",
            self.layout: "BSND",
            "sparse_mode": CAUSAL,
            "pre_tokens": UNLIMITED,
            "next_tokens": UNLIMITED,
        }


@dataclass(frozen=True)
class Request:
    """One sequence. `rows` are the positions of its query tokens among all rows, padding included.

    A compressed key stands for `ratio` tokens. The last `residual` tokens have no key yet.
    """

    number: int
    rows: range
    first_key: int
    kv_len: int
    causal: bool
    ratio: int = 1
    residual: int = 0

    @property
    def tokens(self) -> int:
        """The length before compression."""
        return self.kv_len * self.ratio + self.residual

    def with_tokens(self, tokens: int) -> "Request":
        return replace(self, kv_len=tokens // self.ratio, residual=tokens % self.ratio)

    def visible(self, row: int) -> int:
        """Return how many keys the query at `row` sees. With a causal mask, the last query sees all."""
        later_rows = self.rows.stop - 1 - row
        return max(0, (self.tokens - later_rows) // self.ratio) if self.causal else self.kv_len

    @property
    def seeing_rows(self) -> range:
        """The rows that see at least one key."""
        if self.kv_len == 0:
            return range(0)
        return self.rows[-(self.tokens - self.ratio + 1) :] if self.causal else self.rows


class Batch:
    """The requests of one call. Every key layout is addressed as pages and slots."""

    def __init__(self, arguments: Arguments, names: KeyNames) -> None:
        query, key = arguments["query"], arguments["key"]
        self.layout_query, self.layout_key = arguments["layout_query"], arguments[names.layout]
        self.causal = arguments["sparse_mode"] == CAUSAL
        self.query_dims = tuple(query.shape[:-2])
        self.row_count = math.prod(self.query_dims)
        self.page_size = key.shape[1] if self.layout_key == "PA_BSND" else 0
        self._slots = key.shape[0 if self.layout_key == "TND" else 1]
        self._block_table = arguments.get("block_table")

        if self.layout_query == "TND":
            rows = _ranges_of(arguments[QUERY_LENGTHS])
        else:
            count, padded = self.query_dims
            lengths = _lengths(arguments.get(QUERY_LENGTHS), count, padded)
            rows = [range(number * padded, number * padded + length) for number, length in enumerate(lengths)]
        if self.layout_key == "TND":
            keys = _ranges_of(arguments[names.lengths])
        else:
            lengths = _lengths(arguments.get(names.lengths), len(rows), key.shape[1])
            keys = [range(length) for length in lengths]
        self.ratio = int(arguments.get(names.ratio) or 1)
        residuals = _lengths(arguments.get(names.residuals), len(rows), 0)
        self.requests = [
            Request(number, row_range, key_range.start, len(key_range), self.causal, self.ratio, residual)
            for number, (row_range, key_range, residual) in enumerate(zip(rows, keys, residuals, strict=True))
        ]

    def seeing_rows(self) -> Iterator[tuple[Request, int]]:
        return ((request, row) for request in self.requests for row in request.seeing_rows)

    def by_row(self, tensor: Tensor) -> Tensor:
        """Return a query-side tensor with one leading axis of rows."""
        return tensor.flatten(0, len(self.query_dims) - 1)

    def by_page(self, tensor: Tensor) -> Tensor:
        """Return a view of a key-side tensor as `[pages, slots, ...]`, without its single head's axis."""
        return (tensor[None] if self.layout_key == "TND" else tensor).squeeze(2)

    def capacity(self, request: Request) -> int:
        """Return how many key positions of a request have memory. Only the first `kv_len` are its keys."""
        if self.page_size:
            return int(ceil_div(request.kv_len, self.page_size) * self.page_size)
        return int(self._slots - request.first_key)

    def pages_of(self, request: Request) -> Tensor:
        """Return a request's pages in order. BSND has a page for each request, and TND one for all."""
        if self._block_table is not None:
            return self._block_table[request.number]
        return torch.tensor(
            [0 if self.layout_key == "TND" else request.number], dtype=torch.int32, device="cpu"
        )

    def locate(self, request: Request, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the page and the slot of each of these key positions."""
        if self._block_table is not None:
            columns = positions // self.page_size
            return self._block_table[request.number][columns].long(), positions - columns * self.page_size
        page = 0 if self.layout_key == "TND" else request.number
        return positions.new_full(positions.shape, page), positions + request.first_key

    def shortened_to_edges(self) -> dict[str, list[Request]]:
        """Return the requests cut to end where a compressed key ends, and cut to end one token earlier.

        Only there does a mask that is off by one token, or that ignores the residual, change a decode step.
        Packed keys cannot be shortened, since the next request's keys follow them.
        """
        first = self.requests[0]
        if first.ratio == 1 or not first.causal or self.layout_key == "TND":
            return {}
        shortened = {
            f"a residual of {residual}": [self._shortened(request, residual) for request in self.requests]
            for residual in (0, first.ratio - 1)
        }
        return {name: requests for name, requests in shortened.items() if requests != self.requests}

    def _shortened(self, request: Request, residual: int) -> Request:
        shorter = request.with_tokens(request.tokens - (request.tokens - residual) % request.ratio)
        # The first hidden key must have memory, so that it can get a large score.
        if residual and shorter.kv_len and self.capacity(shorter) == shorter.kv_len:
            shorter = shorter.with_tokens(shorter.tokens - request.ratio)
        return shorter if shorter.tokens >= len(request.rows) > 0 else request


def _ranges_of(prefix_sums: Tensor) -> list[range]:
    return [range(start, stop) for start, stop in pairwise([0, *prefix_sums.tolist()])]


def _lengths(lengths: Tensor | None, count: int, default: int) -> list[int]:
    return [default] * count if lengths is None else lengths.tolist()
