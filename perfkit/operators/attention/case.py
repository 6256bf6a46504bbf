"""The sparse attention case."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from perfkit.core.checker import Checker
from perfkit.core.rules import Arguments
from perfkit.operators.attention.checker import AttentionChecker
from perfkit.operators.attention.contract import ABSORBED_MLA, ATTENTION, QUANT_ATTENTION, QUANT_ATTRIBUTES
from perfkit.operators.attention.hard import hard_values
from perfkit.operators.attention.reference import NAMES, AttentionCall
from perfkit.operators.batch.case import BatchCase
from perfkit.operators.batch.layout import Batch
from perfkit.operators.batch.quant import LATENT_DIM, PACKED_BYTES, ROPE_DIM, STORAGE, pack_kv

KEY_DIM = LATENT_DIM + ROPE_DIM
FLOPS_PER_HEAD_AND_KEY = 2 * (KEY_DIM + LATENT_DIM)
# DeepSeek-V3.2's, before its YaRN correction. The value has no effect on speed.
SCALE = 192**-0.5


class Selected(NamedTuple):
    """What the queries of `requests` alike requests select, for each of them."""

    pairs: int
    distinct_keys: int
    requests: int


@dataclass(frozen=True, kw_only=True, repr=False)
class SparseAttention(BatchCase):
    """SparseFlashAttention, or its quantised form.

    `selection` sets the locality of the indices: `random`, the most `recent` keys, or one random choice
    `shared` by a request's queries. Each of the `topk` entries stands for `block_size` keys.
    """

    operators = (ATTENTION, QUANT_ATTENTION)

    heads: int = 128
    selection: str = "random"
    block_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._among("selection", ("random", "recent", "shared"))
        self._integer("block_size", 1)

    @classmethod
    def describing(cls, arguments: Arguments) -> Self:
        return cls(
            **cls._fields_of(arguments, NAMES),
            topk=arguments["sparse_indices"].shape[-1],
            dtype=arguments["query"].dtype,
            block_size=arguments["sparse_block_size"],
        )

    def columns(self) -> dict[str, Any]:
        return super().columns() | ({"selection": "given"} if self.given else {})

    @property
    def cache_bytes_per_token(self) -> int:
        return PACKED_BYTES if self.quant else 2 * KEY_DIM

    @property
    def flops(self) -> int:
        """Both products, over the selected keys."""
        return self.heads * FLOPS_PER_HEAD_AND_KEY * sum(own.pairs * own.requests for own in self.selected)

    @property
    def bytes(self) -> int:
        """A key counts once, however many queries select it."""
        keys = sum(own.distinct_keys * own.requests for own in self.selected)
        per_query = 2 * self.heads * (KEY_DIM + LATENT_DIM) + 4 * self.topk
        return self.query_tokens * per_query + keys * self.cache_bytes_per_token

    @property
    def memory_bytes(self) -> int:
        rows, slots = math.prod(self.query_dims), math.prod(self.key_dims)
        row_bytes = 2 * self.heads * KEY_DIM
        stored = self._stored_bytes(slots * self.cache_bytes_per_token + rows * (row_bytes + 4 * self.topk))
        making = slots * (2 * KEY_DIM if self.quant else 0) + rows * (row_bytes + 64 * KEY_DIM)
        selected = min(self.topk * self.block_size, self.longest_kv_len)
        reference = 16 * selected * (KEY_DIM + 2 * self.heads) + 4 * self._checked_rows() * row_bytes
        # A result, its copy on the host, and an earlier result for each set of inputs.
        return stored + making + reference + 4 * rows * row_bytes

    @property
    def selected(self) -> list[Selected]:
        """Given indices are counted. Generated ones are taken to overlap as little as `selection` allows."""
        if self.given:
            return [Selected(sum(counts), distinct, 1) for counts, distinct in self.given_counts]
        most, kinds = self.topk * self.block_size, []
        for (q_len, kv_len), count in self.length_pairs.items():
            pairs = self.seen_pairs(q_len, kv_len, most)
            # Queries that choose alike differ only by the keys that the mask uncovers.
            reach = kv_len if self.selection == "random" else most + self.causal * max(0, q_len - 1)
            kinds.append(Selected(pairs, min(pairs, kv_len, reach), count))
        return kinds

    @cached_property
    def given_counts(self) -> list[tuple[list[int], int]]:
        """For each request of `from_inputs`: how many keys each query selects, and how many are distinct."""
        assert self.given
        call, found = AttentionCall(self.given.arguments), []
        for request in call.batch.requests:
            counts, is_selected = [], np.zeros(request.kv_len, bool)
            for row in request.rows:
                positions = call.selected(request, row).numpy()
                is_selected[positions] = True
                counts.append(len(positions))
            found.append((counts, int(is_selected.sum())))
        return found

    def _outline(self) -> dict[str, Any]:
        dtype, queries, keys = getattr(torch, self.dtype), (*self.query_dims, self.heads), (*self.key_dims, 1)
        arguments = self._layout_outline(NAMES) | self._attributes()
        arguments["query"] = self._blank(dtype, *queries, KEY_DIM if self.quant else LATENT_DIM)
        if self.quant:
            key = self._blank(STORAGE[self.quant], *keys, PACKED_BYTES)
        else:
            key, arguments["key_rope"] = (
                self._blank(dtype, *keys, width) for width in (LATENT_DIM, ROPE_DIM)
            )
            arguments["query_rope"] = self._blank(dtype, *queries, ROPE_DIM)
        indices = self._blank(torch.int32, *self.query_dims, 1, self.topk)
        return arguments | {"key": key, "value": key, "sparse_indices": indices}

    def _attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {"scale_value": SCALE, "attention_mode": ABSORBED_MLA}
        attributes |= {"sparse_block_size": self.block_size} | (QUANT_ATTRIBUTES if self.quant else {})
        declared = dict.fromkeys(("key_dtype", "value_dtype"), self.quant)
        return attributes | (declared if self.quant == "hifloat8" else {})

    def make_inputs(self, generator: torch.Generator) -> dict[str, Any]:
        query, query_rope, key, key_rope = (
            self._random(generator, *dims, width)
            for dims in ((*self.query_dims, self.heads), (*self.key_dims, 1))
            for width in (LATENT_DIM, ROPE_DIM)
        )
        arguments: dict[str, Any]
        if self.quant:
            key = pack_kv(key, key_rope, self.quant)
            arguments = {"query": torch.cat([query, query_rope], -1)}
        else:
            arguments = {"query": query, "query_rope": query_rope, "key_rope": key_rope}
        arguments |= {
            "key": key,
            "value": key,
            **self._attributes(),
            **self._layout_arguments(NAMES, generator),
        }
        rng = np.random.default_rng(generator.initial_seed())
        return arguments | {"sparse_indices": self._indices(Batch(arguments, NAMES), rng)}

    def _indices(self, batch: Batch, rng: np.random.Generator) -> Tensor:
        indices = np.full((batch.row_count, self.topk), -1, np.int32)
        for request in batch.requests:
            favourites = rng.permutation(-(-request.kv_len // self.block_size) * (self.selection == "shared"))
            for row in request.seeing_rows:
                blocks = -(-request.visible(row) // self.block_size)
                count = min(self.topk, blocks)
                if self.selection == "random":
                    indices[row, :count] = rng.choice(blocks, count, replace=False)
                elif self.selection == "recent":
                    indices[row, :count] = np.arange(blocks - count, blocks)
                else:
                    indices[row, :count] = favourites[favourites < blocks][:count]
        return torch.from_numpy(indices).view(*batch.query_dims, 1, self.topk)

    def hard_values(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
        pages = self._hard_pages(inputs, NAMES, generator)
        return pages | hard_values({**inputs, **pages}, generator)

    def checker(self, inputs: Arguments) -> Checker:
        return AttentionChecker(AttentionCall(inputs), self._sample_size())
