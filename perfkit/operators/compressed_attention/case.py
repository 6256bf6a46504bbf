"""The compressed attention case."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from perfkit.core.case import Automatic
from perfkit.core.checker import Checker
from perfkit.core.rules import UNLIMITED, Arguments
from perfkit.core.sizes import ceil_div
from perfkit.errors import ContractError, is_among
from perfkit.operators.attention.selection import SELECTIONS, selected_indices
from perfkit.operators.batch.case import BatchCase, fields_of_batch
from perfkit.operators.batch.layout import CAUSAL, UNMASKED
from perfkit.operators.batch.quant import LATENT_DIM
from perfkit.operators.compressed_attention.checker import CompressedChecker
from perfkit.operators.compressed_attention.contract import COMPRESSED_ATTENTION
from perfkit.operators.compressed_attention.hard import (
    hard_compressed_values,
    more_compressed_values,
    random_keys,
)
from perfkit.operators.compressed_attention.layout import (
    COMPRESSED,
    ORIGINAL,
    PAGED,
    QUERIES,
    WINDOW_TOKENS,
    WINDOWED,
    Side,
    batches_of,
    reach_of,
)
from perfkit.operators.compressed_attention.reference import CompressedCall

DEFAULT_RATIOS = {"csa": 4, "hca": 128, "swa": 1}
DEFAULT_TOPK = 512
MAX_LENGTH = 2**31 - 1
KEY_BYTES = 2 * LATENT_DIM
FLOPS_PER_HEAD_AND_KEY = 4 * LATENT_DIM


class KeyCounts(NamedTuple):
    """One request's (query, key) pairs and distinct keys. `requests` is how many have these counts."""

    window_pairs: int
    compressed_pairs: int
    window_keys: int
    compressed_keys: int
    requests: int


@dataclass(frozen=True, kw_only=True, repr=False)
class CompressedAttention(BatchCase):
    """A case of DeepSeek-V4's attention, SparseFlashMla. It does not include the compressor's work.

    Args:
        kv_len: The tokens of each request before compression, its queries included. A tuple gives one length
            for each request.
        q_len: The query tokens of each request, in the same way.
        batch: The number of requests. A tuple of lengths also sets it.
        heads: The number of query heads.
        mode: What a query attends to besides its window: `topk` compressed keys with `"csa"`, all of them
            with `"hca"`, and none with `"swa"`.
        ratio: The tokens in one compressed key. Unset, it is 4 for CSA and 128 for HCA. SWA always has 1.
        topk: The entries in a row of `cmp_sparse_indices`. Unset, it is 512. HCA and SWA always have 0.
        selection: CSA's keys are `"random"`, the most `"recent"`, or a set `"shared"` by a request's queries.
        window: The recent tokens that a query sees, its own included. None is all earlier tokens.
        causal: False removes both masks, and so the window too.
        return_lse: Whether the call also returns the log-sum-exp.
        dtype: `"bfloat16"` or `"float16"`.
        layout_query, layout_kv: `"TND"` or `"BSND"`. Caches have the query's layout, or are paged:
            `"PA_BSND"`, which this operator calls `"PA_BBND"`.
        page_size: The keys in one page of either cache.
        name: The case's name in tables.
        given: Your tensors. Only `Case.from_inputs` sets it.
    """

    operators = (COMPRESSED_ATTENTION,)

    heads: int = 64
    mode: str = "csa"
    # None stands for the mode's default, and `__post_init__` replaces it.
    ratio: int = None  # type: ignore[assignment]
    topk: int = None  # type: ignore[assignment]
    selection: str = "random"
    window: int | None = WINDOW_TOKENS
    return_lse: bool = False
    quant: ClassVar[None] = None  # type: ignore[misc]

    def __post_init__(self) -> None:
        self._among("mode", tuple(DEFAULT_RATIOS))
        for name, default in (("ratio", DEFAULT_RATIOS[self.mode]), ("topk", DEFAULT_TOPK)):
            if isinstance(getattr(self, name), Automatic | None):
                self._set(name, default)
        self._integer("ratio", 1)
        if self.mode != "csa":
            self._integer("topk", 0)
            # `BatchCase` refuses 0.
            self._set("topk", DEFAULT_TOPK)
        if is_among(self.layout_kv, (PAGED,)):
            self._set("layout_kv", "PA_BSND")
        super().__post_init__()
        self._among("selection", SELECTIONS)
        self._among("return_lse", (False, True))
        if self.window is not None:
            self._integer("window", 1)
        # A field that has no effect gets one value, so that equal work makes equal cases.
        if self.mode == "swa":
            self._set("ratio", 1)
        if self.mode != "csa":
            self._set("topk", 0)
            self._set("selection", "random")
        if not self.causal:
            self._set("window", None)
        # These follow the mode, if `dataclasses.replace` changes it.
        if self.ratio == DEFAULT_RATIOS[self.mode]:
            self._set("ratio", Automatic(self.ratio))
        if self.topk in (0, DEFAULT_TOPK):
            self._set("topk", Automatic(self.topk))

    @classmethod
    def describing(cls, arguments: Arguments) -> Self:
        call = CompressedCall(arguments)
        left, right = reach_of(arguments)
        return cls(
            **fields_of_batch(call.batch),
            heads=call.heads,
            mode=call.mode,
            ratio=arguments["cmp_ratio"] if call.compressed else 1,
            topk=call.indices.shape[1] if call.mode == "csa" else 0,
            window=None if left == UNLIMITED else left + 1,
            causal=right != UNLIMITED,
            return_lse=call.returns_statistics,
            dtype=arguments["q"].dtype,
        )

    def columns(self) -> dict[str, Any]:
        return super().columns() | ({"selection": "given"} if self.given and self.mode == "csa" else {})

    def inputs(self, device: str | torch.device = "cpu", seed: int = 0) -> dict[str, Any]:
        """Return the keyword arguments of one call.

        Args:
            device: Where the tensors go.
            seed: The same seed gives the same values on every device.
        """
        inputs = super().inputs(device, seed)
        # A user's metadata may have been made for another chip, or for another number of cores.
        inputs.pop("metadata", None)
        return inputs

    @cached_property
    def key_counts(self) -> list[KeyCounts]:
        """What the requests attend to: exact for given tensors, else with the least overlap of selections."""
        if self.given:
            return _counts_in(CompressedCall(self.given.arguments))
        groups = []
        for (q_len, kv_len), count in self.length_pairs.items():
            window_pairs = self.seen_pairs(q_len, kv_len, self.window or kv_len)
            most = {"csa": self.topk, "hca": kv_len, "swa": 0}[self.mode]
            pairs = self.seen_pairs(q_len, kv_len, most, self.ratio)
            distinct = min(pairs, kv_len // self.ratio)
            if self.selection != "random":
                # The queries select the same keys, but with a mask the later ones see some new keys.
                new_keys = kv_len // self.ratio - max(0, kv_len - q_len + 1) // self.ratio
                distinct = min(distinct, most + (max(0, new_keys) if self.causal else 0))
            window_keys = len(self._used_positions(ORIGINAL, q_len, kv_len))
            groups.append(KeyCounts(window_pairs, pairs, window_keys, distinct, count))
        return groups

    @property
    def flops(self) -> int:
        """The FLOPs of both matrix products, over the window and the attended compressed keys."""
        pairs = sum(
            (group.window_pairs + group.compressed_pairs) * group.requests for group in self.key_counts
        )
        return self.heads * FLOPS_PER_HEAD_AND_KEY * pairs

    @property
    def bytes(self) -> int:
        """The bytes read and written. A key counts once, even if several queries attend to it."""
        keys = sum((group.window_keys + group.compressed_keys) * group.requests for group in self.key_counts)
        per_query = self.heads * (2 * KEY_BYTES + (4 if self.return_lse else 0)) + 4 * self.topk
        return self.query_tokens * per_query + keys * KEY_BYTES

    @property
    def memory_bytes(self) -> int:
        rows, row_bytes = math.prod(self.query_dims), self.heads * KEY_BYTES
        input_bytes = rows * (row_bytes + 4 * self.topk)
        for cache in self._caches:
            input_bytes += math.prod(self._cache_dims(cache)) * KEY_BYTES
            input_bytes += 4 * math.prod(self._table_shape(cache))
        longest = self.longest_kv_len
        compressed = {"csa": self.topk, "hca": longest, "swa": 0}[self.mode]
        attended = min(self.window or longest, longest) + min(compressed, longest // self.ratio)
        reference = 16 * attended * (LATENT_DIM + 2 * self.heads) + 4 * self._checked_rows() * row_bytes
        # Each of up to five sets of hard inputs has its queries, its reference and an earlier result.
        more_sets = (2 if self.heads < 3 else 0) + (2 if self.causal and self.ratio > 1 else 0)
        for_each_set = reference + rows * (2 * row_bytes + 4 * self.topk)
        results = rows * (3 * row_bytes + 64 * LATENT_DIM)
        return self._stored_bytes(input_bytes) + (1 + more_sets) * for_each_set + results

    @property
    def _caches(self) -> list[Side]:
        return [ORIGINAL] if self.mode == "swa" else [ORIGINAL, COMPRESSED]

    def _cache_length(self, cache: Side, kv_len: int) -> int:
        return kv_len if cache is ORIGINAL else kv_len // self.ratio

    def _used_positions(self, cache: Side, q_len: int, kv_len: int) -> range:
        """Return the positions of a request that need a page."""
        if cache is COMPRESSED:
            return range(kv_len // self.ratio)
        start = max(0, kv_len - q_len + 1 - self.window) if self.window else 0
        return range(start, kv_len) if q_len else range(0)

    def _used_pages(self, cache: Side, q_len: int, kv_len: int) -> range:
        positions = self._used_positions(cache, q_len, kv_len)
        return range(positions.start // self.page_size, ceil_div(positions.stop, self.page_size))

    def _cache_dims(self, cache: Side) -> tuple[int, ...]:
        pairs = self.length_pairs.items()
        if self.layout_kv == "BSND":
            return self.batch, max(1, self._cache_length(cache, self.longest_kv_len))
        if self.layout_kv == "TND":
            return (max(1, sum(self._cache_length(cache, kv_len) * count for (_, kv_len), count in pairs)),)
        # The table's unused entries point at one more page.
        return 1 + sum(len(self._used_pages(cache, *pair)) * count for pair, count in pairs), self.page_size

    def _table_shape(self, cache: Side) -> tuple[int, int]:
        return self.batch, max(1, ceil_div(self._cache_length(cache, self.longest_kv_len), self.page_size))

    def _outline(self) -> dict[str, Any]:
        # Other cases are too large for memory first, but a window is small at any length.
        if self.longest_kv_len > MAX_LENGTH:
            reason = f"expected at most {MAX_LENGTH} tokens, since the lengths are int32"
            raise ContractError(self.op, "kv_len", self.longest_kv_len, reason)
        dtype = getattr(torch, self.dtype)
        masks = (WINDOWED if self.window else CAUSAL, CAUSAL) if self.causal else (UNMASKED, UNMASKED)
        arguments: dict[str, Any] = {
            "q": self._blank(dtype, *self.query_dims, self.heads, LATENT_DIM),
            "sinks": self._blank(torch.float32, self.heads),
            "softmax_scale": LATENT_DIM**-0.5,
            "cmp_ratio": int(self.ratio),
            "ori_mask_mode": masks[0],
            "cmp_mask_mode": masks[1],
            "ori_win_left": self.window - 1 if self.window else -1,
            "ori_win_right": 0 if self.window else -1,
            "layout_q": self.layout_query,
            "layout_kv": PAGED if self.layout_kv == "PA_BSND" else self.layout_kv,
        }
        for side in (QUERIES, *self._caches):
            if arguments[side.layout] == "TND":
                arguments[side.prefix_sums] = self._blank(torch.int32, self.batch + 1)
            else:
                arguments[side.lengths] = self._blank(torch.int32, self.batch)
        for cache in self._caches:
            arguments[cache.tensor] = self._blank(dtype, *self._cache_dims(cache), 1, LATENT_DIM)
            if self.layout_kv == "PA_BSND":
                arguments[cache.table] = self._blank(torch.int32, *self._table_shape(cache))
        if self.causal and self.ratio > 1:
            arguments["cmp_residual_kv"] = self._blank(torch.int32, self.batch)
        if self.mode == "csa":
            arguments["cmp_sparse_indices"] = self._blank(torch.int32, *self.query_dims, 1, self.topk)
        return arguments | ({"return_softmax_lse": True} if self.return_lse else {})

    def make_inputs(self, generator: torch.Generator) -> dict[str, Any]:
        arguments = self._outline()
        arguments["q"] = self._random(generator, *arguments["q"].shape)
        arguments["sinks"] = torch.randn(self.heads, generator=generator, dtype=torch.float32)
        kv_lens = self._per_request(self.kv_len)
        lengths: dict[Side, Sequence[int]] = {QUERIES: self._per_request(self.q_len)}
        for cache in self._caches:
            arguments[cache.tensor] = random_keys(arguments[cache.tensor], generator)
            lengths[cache] = [self._cache_length(cache, kv_len) for kv_len in kv_lens]
            if cache.table in arguments:
                arguments[cache.table] = self._table(cache, generator)
        entries = {"cmp_residual_kv": [kv_len % self.ratio for kv_len in kv_lens]}
        for side, values in lengths.items():
            entries |= {side.lengths: list(values), side.prefix_sums: [0, *accumulate(values)]}
        for name in entries.keys() & arguments.keys():
            arguments[name] = torch.tensor(entries[name], dtype=torch.int32)
        _, compressed = batches_of(arguments)
        if compressed and self.mode == "csa":
            seed = generator.initial_seed()
            arguments["cmp_sparse_indices"] = selected_indices(compressed, self.topk, self.selection, seed)
        return arguments

    def _table(self, cache: Side, generator: torch.Generator) -> Tensor:
        """Return a block table with shuffled pages. Entries that no query needs point at page 0."""
        is_used = torch.zeros(self._table_shape(cache), dtype=torch.bool)
        pairs = zip(self._per_request(self.q_len), self._per_request(self.kv_len), strict=True)
        for row, pair in zip(is_used, pairs, strict=True):
            columns = self._used_pages(cache, *pair)
            row[columns.start : columns.stop] = True
        pages = 1 + torch.randperm(int(is_used.sum()), generator=generator, dtype=torch.int32)
        return torch.zeros(is_used.shape, dtype=torch.int32).masked_scatter(is_used, pages)

    def hard_values(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
        return hard_compressed_values(inputs, generator)

    def more_hard_values(self, hard: Arguments, generator: torch.Generator) -> dict[str, dict[str, Any]]:
        return more_compressed_values(hard, generator)

    def checker(self, inputs: Arguments) -> Checker:
        return CompressedChecker(CompressedCall(inputs), self._sample_size())


def _counts_in(call: CompressedCall) -> list[KeyCounts]:
    groups = []
    for request in call.requests:
        window_pairs = pairs = 0
        is_listed = np.zeros(request.compressed.kv_len if request.compressed else 0, bool)
        for row in request.seeing_rows:
            positions = call.listed(request, row).numpy()
            is_listed[positions] = True
            pairs += len(positions)
            window_pairs += len(request.window(row))
        groups.append(KeyCounts(window_pairs, pairs, len(request.all_windows), int(is_listed.sum()), 1))
    return groups
