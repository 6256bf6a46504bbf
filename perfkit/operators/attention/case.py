"""The sparse attention case."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from typing_extensions import Self

from perfkit.core.checker import Checker
from perfkit.core.rules import Arguments
from perfkit.errors import ContractError
from perfkit.operators.attention.checker import AttentionChecker
from perfkit.operators.attention.contract import ABSORBED_MLA, ATTENTION, QUANT_ATTENTION, QUANT_ATTRIBUTES
from perfkit.operators.attention.hard import hard_attention_values
from perfkit.operators.attention.reference import NAMES, AttentionCall, has_rope
from perfkit.operators.attention.selection import SELECTIONS, selected_indices
from perfkit.operators.batch.case import BatchCase
from perfkit.operators.batch.layout import Batch
from perfkit.operators.batch.quant import LATENT_DIM, PACKED_BYTES, ROPE_DIM, STORAGE, pack_kv

KEY_DIM = LATENT_DIM + ROPE_DIM
FLOPS_PER_HEAD_AND_KEY = 2 * (KEY_DIM + LATENT_DIM)
# DeepSeek-V3.2's softmax scale, before its YaRN correction. The value has no effect on speed.
SCALE = 192**-0.5


class Selected(NamedTuple):
    """Selected-key counts for one request. `requests` is how many requests have these counts."""

    pairs: int
    distinct_keys: int
    requests: int


@dataclass(frozen=True, kw_only=True, repr=False)
class SparseAttention(BatchCase):
    """A case of SparseFlashAttention, or of its quantised form.

    Args:
        kv_len: The keys of each request, its queries included. A tuple gives one length for each request.
        q_len: The query tokens of each request, in the same way.
        batch: The number of requests. A tuple of lengths also sets it.
        heads: The number of query heads.
        topk, block_size: The entries in a row of `sparse_indices`, and the keys that one entry selects.
        selection: `"random"` keys, the most `"recent"`, or a random set `"shared"` by a request's queries.
        rope: Whether queries and keys have a rope part. False is only for a 16-bit cache.
        dtype: `"bfloat16"` or `"float16"`.
        quant: `"int8"`, `"fp8"` or `"hifloat8"` selects the quantised operator.
        causal: True is `sparse_mode=3`, and False is `sparse_mode=0`.
        layout_query, layout_kv: `"TND"` or `"BSND"`. Keys have the query's layout, or are paged: `"PA_BSND"`.
        page_size: The keys in one page.
        name: The case's name in tables.
        given: Your tensors. Only `Case.from_inputs` sets it.
    """

    operators = (ATTENTION, QUANT_ATTENTION)

    heads: int = 128
    selection: str = "random"
    block_size: int = 1
    rope: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._among("selection", SELECTIONS)
        self._integer("block_size", 1)
        self._among("rope", (True, False))
        if self.quant and not self.rope:
            reason = "expected True with quant, since the rows of an 8-bit cache have a rope part"
            raise ContractError(type(self).__name__, "rope", self.rope, reason)

    @classmethod
    def describing(cls, arguments: Arguments) -> Self:
        return cls(
            **cls._fields_of(arguments, NAMES),
            topk=arguments["sparse_indices"].shape[-1],
            dtype=arguments["query"].dtype,
            block_size=arguments["sparse_block_size"],
            rope=has_rope(arguments),
        )

    def columns(self) -> dict[str, Any]:
        return super().columns() | ({"selection": "given"} if self.given else {})

    @property
    def key_dim(self) -> int:
        return KEY_DIM if self.rope else LATENT_DIM

    @property
    def flops_per_head_and_key(self) -> int:
        return 2 * (self.key_dim + LATENT_DIM)

    @property
    def cache_bytes_per_token(self) -> int:
        return PACKED_BYTES if self.quant else 2 * self.key_dim

    @property
    def flops(self) -> int:
        """The FLOPs of both matrix products, over the selected keys."""
        pairs = sum(group.pairs * group.requests for group in self.selected)
        return self.heads * self.flops_per_head_and_key * pairs

    @property
    def bytes(self) -> int:
        """The bytes read and written. A key counts once, even if several queries select it."""
        keys = sum(group.distinct_keys * group.requests for group in self.selected)
        per_query = 2 * self.heads * (self.key_dim + LATENT_DIM) + 4 * self.topk
        return self.query_tokens * per_query + keys * self.cache_bytes_per_token

    @property
    def memory_bytes(self) -> int:
        rows, slots = math.prod(self.query_dims), math.prod(self.key_dims)
        row_bytes = 2 * self.heads * KEY_DIM
        stored = self._stored_bytes(slots * self.cache_bytes_per_token + rows * (row_bytes + 4 * self.topk))
        temporary = slots * (2 * KEY_DIM if self.quant else 0) + rows * (row_bytes + 64 * KEY_DIM)
        selected = min(self.topk * self.block_size, self.longest_kv_len)
        reference = 16 * selected * (KEY_DIM + 2 * self.heads) + 4 * self._checked_rows() * row_bytes
        # A result, its copy on the host, and an earlier result for each set of inputs.
        return stored + temporary + reference + 4 * rows * row_bytes

    @property
    def selected(self) -> list[Selected]:
        """The selected-key counts: exact for given indices, else with the least possible overlap."""
        if self.given:
            return [Selected(sum(counts), distinct, 1) for counts, distinct in self.given_counts]
        max_keys = self.topk * self.block_size
        groups = []
        for (q_len, kv_len), count in self.length_pairs.items():
            pairs = self.seen_pairs(q_len, kv_len, max_keys)
            distinct = min(pairs, kv_len)
            if self.selection != "random":
                # The queries select the same keys, but with a mask each later query sees one new key.
                new_keys = max(0, q_len - 1) if self.causal else 0
                distinct = min(distinct, max_keys + new_keys)
            groups.append(Selected(pairs, distinct, count))
        return groups

    @cached_property
    def given_counts(self) -> list[tuple[list[int], int]]:
        """For each request of `from_inputs`: how many keys each query selects, and how many are distinct."""
        assert self.given
        call = AttentionCall(self.given.arguments)
        by_request = []
        for request in call.batch.requests:
            counts = []
            is_selected = np.zeros(request.kv_len, bool)
            for row in request.rows:
                positions = call.selected(request, row).numpy()
                is_selected[positions] = True
                counts.append(len(positions))
            by_request.append((counts, int(is_selected.sum())))
        return by_request

    def _outline(self) -> dict[str, Any]:
        dtype = getattr(torch, self.dtype)
        queries, keys = (*self.query_dims, self.heads), (*self.key_dims, 1)
        arguments = self._layout_outline(NAMES) | self._attributes()
        arguments["query"] = self._blank(dtype, *queries, KEY_DIM if self.quant else LATENT_DIM)
        if self.quant:
            key = self._blank(STORAGE[self.quant], *keys, PACKED_BYTES)
        else:
            key = self._blank(dtype, *keys, LATENT_DIM)
        if self.rope and not self.quant:
            arguments["key_rope"] = self._blank(dtype, *keys, ROPE_DIM)
            arguments["query_rope"] = self._blank(dtype, *queries, ROPE_DIM)
        indices = self._blank(torch.int32, *self.query_dims, 1, self.topk)
        return arguments | {"key": key, "value": key, "sparse_indices": indices}

    def _attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {"scale_value": SCALE, "attention_mode": ABSORBED_MLA}
        attributes["sparse_block_size"] = self.block_size
        if self.quant:
            attributes |= QUANT_ATTRIBUTES
        if self.quant == "hifloat8":
            attributes |= {"key_dtype": "hifloat8", "value_dtype": "hifloat8"}
        return attributes

    def make_inputs(self, generator: torch.Generator) -> dict[str, Any]:
        query = self._random(generator, *self.query_dims, self.heads, LATENT_DIM)
        query_rope = self._random(generator, *self.query_dims, self.heads, ROPE_DIM)
        key = self._random(generator, *self.key_dims, 1, LATENT_DIM)
        key_rope = self._random(generator, *self.key_dims, 1, ROPE_DIM)
        arguments: dict[str, Any]
        if self.quant:
            key = pack_kv(key, key_rope, self.quant)
            arguments = {"query": torch.cat([query, query_rope], -1)}
        elif self.rope:
            arguments = {"query": query, "query_rope": query_rope, "key_rope": key_rope}
        else:
            arguments = {"query": query}
        arguments |= {"key": key, "value": key} | self._attributes()
        arguments |= self._layout_arguments(NAMES, generator)
        batch, seed = Batch(arguments, NAMES), generator.initial_seed()
        indices = selected_indices(batch, self.topk, self.selection, seed, self.block_size)
        return arguments | {"sparse_indices": indices}

    def hard_values(self, inputs: Arguments, generator: torch.Generator) -> dict[str, Any]:
        pages = self._hard_pages(inputs, NAMES, generator)
        return pages | hard_attention_values({**inputs, **pages}, generator)

    def checker(self, inputs: Arguments) -> Checker:
        return AttentionChecker(AttentionCall(inputs), self._sample_size())
